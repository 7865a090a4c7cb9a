//! The `git` states other than `git.latest`, and its arguments for tags and bare repositories.

use serde_json::json;

use super::{check_script, commit, latest, with_origin};

#[test]
fn a_clone_changes_branch_or_is_detached_and_keeps_local_work() {
    let Some(host) = with_origin() else { return };
    let id = |rev: &str| host.sh(&format!("git -C /tmp/origin rev-parse {rev}^0"));
    let state = |function: &str, arguments: &str| latest(arguments).replace("latest", function);
    let new = json!({"new": "file:///tmp/origin => /srv/app"});
    host.assert_converges(&state("cloned", ""), new, &check_script("2", "main"));
    let switched = json!({"branch": {"old": "main", "new": "next"}});
    host.assert_converges(
        &state("cloned", "branch: next"),
        switched,
        &check_script("next", "next"),
    );

    host.sh("rm -r /srv/app");
    let moved = json!({"HEAD": {"old": null, "new": id("main")}});
    host.assert_converges(&state("detached", "rev: main"), moved, &check_script("2", ""));
    let third = commit(&host, "echo 3 > file");
    host.assert_unchanged(&state("detached", "rev: main, fetch_remote: false"));
    host.assert_converges(
        &state("detached", "rev: main"),
        json!({"HEAD": {"new": third}}),
        &check_script("3", ""),
    );
    host.sh("cd /srv/app; echo mine > file");
    host.assert_fails(&state("detached", "rev: v1"), "would be overwritten");
    host.sh("cd /srv/app; git commit -qam Mine");
    host.assert_all_fail(&[(&state("detached", "rev: v1"), "commits on no branch")]);
    let forced = state("detached", "rev: v1, force_checkout: true");
    host.assert_converges(&forced, json!({"HEAD": {"new": id("v1")}}), &check_script("1", ""));
    host.sh("echo mine > /srv/app/file");
    host.assert_answers(&[
        ("git.status /srv/app", json!({"modified": ["file"]})),
        ("git.describe /srv/app ignore_retcode=True", json!("v1")),
        ("git.ls_remote /srv/app ref=next", json!({"refs/heads/next": id("next")})),
        ("git.rev_parse /srv/app HEAD git_opts=--no-pager", json!(id("v1"))),
    ]);
    let reset = state("detached", &format!("rev: '{}', hard_reset: true", id("v1")));
    host.assert_converges(&reset, json!({"forced update": true}), &check_script("1", ""));
}

#[test]
fn latest_keeps_a_mirror_and_obeys_its_arguments_for_refs() {
    let Some(host) = with_origin() else { return };
    let is_narrow = "cd /srv/app; [ \"$(git branch -r)$(git tag)\" = '  origin/main' ]";
    let narrow = latest("rev: main, refspec_branch: 'ma*', refspec_tag: 'release-*'");
    host.assert_converges(&narrow, json!({"revision": {"old": null}}), is_narrow);
    host.sh("git -C /srv/app tag mine");
    host.assert_converges(&latest("sync_tags: true"), json!({"deleted_tags": ["mine"]}), is_narrow);
    let new = commit(&host, "echo 3 > file");
    host.assert_unchanged(&latest("update_head: false"));
    host.sh(&format!("{}; git cat-file -e {new}", check_script("2", "main")));
    host.assert_all_fail(&[(&latest("bare: true, force_clone: true"), "cannot become bare")]);

    for kind in ["bare", "mirror"] {
        host.sh("rm -r /srv/app");
        let state = latest(&format!("{kind}: true"));
        let is_current = "[ \"$(git -C /srv/app show-ref)\" = \"$(git -C /tmp/origin show-ref)\" ]";
        host.assert_converges(&state, json!({"new": "file:///tmp/origin => /srv/app"}), is_current);
        let new = commit(&host, &format!("echo {kind} > file"));
        host.assert_converges(
            &state,
            json!({"revision": {"new": new}, "refs": ["refs/heads/main"]}),
            is_current,
        );
    }
}

#[test]
fn a_repository_is_created_and_configured() {
    let Some(host) = with_origin() else { return };
    host.sh("mkdir /srv/repo; touch /srv/repo/mine");
    host.assert_all_fail(&[("git.present name: /srv/repo", "`force: True`")]);
    let is = |key: &str, values: &str| {
        format!("[ \"$(git -C /srv/repo config --get-all {key} | xargs)\" = '{values}' ]")
    };
    let present = "git.present name: /srv/repo, force: true, shared: 0660";
    host.assert_converges(
        present,
        json!({"new": "/srv/repo", "forced init": true}),
        &is("core.sharedRepository", "0660"),
    );
    let set = "git.config_set name: a.b, repo: /srv/repo, multivar: [--x, z1, z2]";
    host.assert_converges(
        set,
        json!({"a.b": {"old": null, "new": ["--x", "z1", "z2"]}}),
        &is("a.b", "--x z1 z2"),
    );
    let unset =
        |arguments: &str| format!(r"git.config_unset name: 'a\..*', repo: /srv/repo, {arguments}");
    host.assert_all_fail(&[
        (&unset("value_regex: ^z"), "`all: True`"),
        ("git.config_set name: a.b, value: 1", "`global: True`"),
        ("git.present name: /srv/repo, bare: false, force: true", "is a repository"),
    ]);
    host.assert_converges(
        &unset("value_regex: ^z, all: true"),
        json!({"a.b": ["z1", "z2"]}),
        &is("a.b", "--x"),
    );
    let global = "git.config_set name: pull.rebase, value: true, global: true, user: dev";
    host.assert_converges(
        global,
        json!({"pull.rebase": {"new": ["True"]}}),
        "grep rebase /home/dev/.gitconfig",
    );
    host.assert_answers(&[
        ("git.config_set a.b 007 cwd=/srv/repo add=True", json!(["--x", "007"])),
        ("git.config_get a.b /srv/repo", json!("007")),
        ("git.config_unset a.b cwd=/srv/repo all=True", json!(true)),
        ("git.config_get a.b /srv/repo", json!(null)),
    ]);

    host.write(
        "/usr/local/bin/git",
        "#!/bin/sh\necho \"$@\" >> /tmp/words; exec /usr/bin/git \"$@\"\n",
    );
    host.sh("chmod +x /usr/local/bin/git; chmod 640 /srv/repo/config");
    let values = json!([" s3cret; #\"\\n\n\t$(x) %s\r ", "", "s3cret\\"]);
    host.assert_converges(
        &format!("git.config_set name: a.token, repo: /srv/repo, multivar: {values}"),
        json!({"a.token": {"new": values}}),
        "grep -q a.token /tmp/words && ! grep s3cret /tmp/words && stat -c %a /srv/repo/config | grep 640",
    );
    host.sh("touch /srv/repo/config.lock");
    host.assert_fails(set, "config.lock");
    host.sh("rm /srv/repo/config.lock");
}
