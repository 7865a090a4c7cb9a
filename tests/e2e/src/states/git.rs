//! `git.latest` and `git.*`, against real repositories.

mod other_states;
mod redirects;
mod renames;
mod submodules;

use brine_harness::Sandbox;
use serde_json::json;

use super::system::Host;

/// `/tmp/origin` has the branches `main` and `next`, and the tag `v1` one commit before `main`.
fn with_origin() -> Option<Host> {
    let host = Host::on(Sandbox::new())?;
    if let Ok(git) = std::env::var("BRINE_TEST_GIT") {
        host.sh(&format!("ln -s '{git}' /usr/local/sbin/git; /usr/local/sbin/git version"));
    }
    let settings = "[user]\nname = Test\nemail = test@example.invalid\n\
        [safe]\ndirectory = *\n[protocol \"file\"]\nallow = always\n";
    host.write("/tmp/gitconfig", settings);
    host.sh("rm -f /root/.gitconfig; useradd -m dev; cp /tmp/gitconfig /home/dev/.gitconfig
        cp /tmp/gitconfig /root/.gitconfig; git init -qb main /tmp/origin");
    commit(&host, "echo ignored > .gitignore; echo 1 > file");
    host.sh("git -C /tmp/origin tag -am One v1");
    commit(&host, "echo 2 > file");
    commit(&host, "git checkout -qb next; echo next > file");
    host.sh("git -C /tmp/origin checkout -q main");
    Some(host)
}

fn commit(host: &Host, change: &str) -> String {
    host.sh(&format!(
        "cd /tmp/origin; {change}; git add -Af; git commit -qm Change; git rev-parse @"
    ))
}

fn latest(arguments: &str) -> String {
    format!("git.latest name: 'file:///tmp/origin', target: /srv/app, {arguments}")
}

fn check_script(text: &str, branch: &str) -> String {
    format!(r#"cd /srv/app; [ "$(cat file) $(git branch --show-current)" = "{text} {branch}" ]"#)
}

#[test]
fn a_working_copy_follows_a_branch_a_tag_and_a_commit() {
    let Some(host) = with_origin() else { return };
    let id = |rev: &str| host.sh(&format!("git -C /tmp/origin rev-parse {rev}^0"));
    let to = |rev: &str| json!({"revision": {"new": id(rev)}});
    let cloned = json!({"new": "file:///tmp/origin => /srv/app", "revision": {"old": null}});
    host.assert_converges(&latest("rev: v1"), cloned, &check_script("1", "main"));
    host.assert_converges(&latest(""), to("main"), &check_script("2", "main"));
    commit(&host, "echo 3 > file");
    host.assert_converges(&latest("rev: main"), to("main"), &check_script("3", "main"));
    let tracks =
        check_script("next", "work") + "; [ $(git rev-parse --abbrev-ref @{u}) = origin/next ]";
    host.assert_converges(&latest("rev: next, branch: work"), to("next"), &tracks);
    let short = format!("rev: '{}', force_reset: true", &id("v1")[..10]);
    host.assert_converges(
        &latest(&short),
        json!({"forced update": true}),
        &check_script("1", "work"),
    );

    host.sh("rm -r /srv/app; install -d -o dev /srv/app");
    let shallow = latest("rev: main, depth: 1, user: dev");
    let is_shallow = "cd /srv/app; [ $(git rev-list --count @)$(find . ! -user dev) = 1 ]";
    host.assert_converges(&shallow, to("main"), is_shallow);
    commit(&host, "git clone -q . /tmp/part; git submodule add -q /tmp/part part");
    host.assert_converges(&shallow, to("main"), &check_script("3", "main"));
    let whole = format!("{shallow}, submodules: true");
    host.assert_converges(&whole, json!({"submodules": ["part"]}), "[ -e /srv/app/part/file ]");

    host.assert_all_fail(&[
        (&latest("rev: nothing"), "no branch or tag nothing"),
        (&latest("rev: --upload-pack=x"), "not a name in git"),
        (&latest("mirror: true, rev: main"), "`mirror`"),
        (&latest("https_user: me, https_pass: secret"), "need an https URL"),
        ("git.latest name: --upload-pack=x, target: /srv/other", "no `-` in front"),
        ("git.latest name: /tmp/nothing, target: /srv/other", "ls-remote failed"),
    ]);
}

#[test]
fn local_changes_are_discarded_only_by_force() {
    let Some(host) = with_origin() else { return };
    host.sh("mkdir -p /srv/app; echo mine > /srv/app/notes");
    host.assert_all_fail(&[(&latest(""), "force_clone")]);
    host.assert_converges(
        &latest("force_clone: true"),
        json!({"forced clone": true}),
        &check_script("2", "main"),
    );
    host.sh("echo mine > /srv/app/file");
    host.assert_unchanged(&latest("force_reset: remote-changes"));
    host.assert_all_fail(&[(&latest("rev: next, branch: next"), "force_checkout")]);
    host.assert_converges(
        &latest("force_reset: true"),
        json!({"forced update": true}),
        &check_script("2", "main"),
    );

    for (name, work, message) in [
        ("file", "true", "uncommitted changes"),
        ("file", "git commit -qam Mine", "not a fast-forward"),
        ("untracked", "true", "would be overwritten"),
        ("ignored", "true", "would be overwritten"),
    ] {
        host.sh(&format!("cd /srv/app; echo mine > {name}; {work}"));
        let new = commit(&host, &format!("echo theirs >> {name}"));
        host.assert_fails(&latest(""), message);
        assert_eq!(host.sh(&format!("cat /srv/app/{name}")), "mine");
        let forced = latest("force_reset: remote-changes");
        host.assert_converges(
            &forced,
            json!({"revision": {"new": new}}),
            &format!("grep theirs /srv/app/{name}"),
        );
    }
    host.sh("cd /srv/app; git checkout -q --detach; git commit -qm Mine --allow-empty");
    host.assert_all_fail(&[(&latest("branch: main"), "commits on no branch")]);
}

#[test]
fn a_changed_origin_is_reported_without_the_old_token() {
    let Some(host) = with_origin() else { return };
    host.sh("git clone -q /tmp/origin /srv/app
        git -C /srv/app remote set-url origin https://token@127.0.0.1/old");
    let moved = json!({"old": "https://127.0.0.1/old", "new": "file:///tmp/origin"});
    let proof = "[ $(git -C /srv/app remote get-url origin) = file:///tmp/origin ]";
    host.assert_converges(&latest(""), json!({"remotes/origin": moved}), proof);
}

#[test]
fn a_forced_clone_does_not_follow_a_users_symlink() {
    let Some(host) = with_origin() else { return };
    host.sh(
        "mkdir /srv/data; touch /srv/data/kept; ln -s data /srv/app; chown -h dev /srv /srv/app",
    );
    host.assert_all_fail(&[(&latest("force_clone: true"), "is not followed")]);
}

/// Serves `/tmp` behind a password.
const SERVER: &str = r#"
import base64, http.server as web
class Guard(web.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode():
            return super().do_GET()
        self.send_response(401)
        self.send_header("WWW-Authenticate", "Basic")
        self.end_headers()
server = web.HTTPServer(("127.0.0.1", 8000), Guard)
import os
if os.fork() == 0:
    server.serve_forever()
"#;

#[test]
fn a_password_in_a_url_is_used_and_is_not_stored_or_reported() {
    let Some(host) = with_origin() else { return };
    host.write("/tmp/server.py", SERVER);
    host.sh("cd /tmp; git -C origin update-server-info; python3 server.py > log 2>&1");
    // This wrapper records its arguments and, like git before 2.31, ignores `GIT_CONFIG_COUNT`.
    let real = host.sh("realpath $(command -v git); rm -f /usr/local/sbin/git");
    let git =
        format!("#!/bin/sh\necho \"$@\" >> /tmp/words; unset GIT_CONFIG_COUNT; exec {real} \"$@\"");
    host.write("/usr/local/sbin/git", &git);
    host.sh("chmod +x /usr/local/sbin/git; git config --global credential.helper store");
    let state = |password| {
        format!(
            "git.latest name: 'http://me:{password}@127.0.0.1:8000/origin/.git', target: /srv/app"
        )
    };
    host.assert_all_fail(&[(&state("wrong"), "Authentication failed")]);
    let new = json!({"new": "http://127.0.0.1:8000/origin/.git => /srv/app"});
    let proof = "[ ! -e ~/.git-credentials ]; grep fetch /tmp/words; ! grep -rE 'p(@|%40)ss' /srv/app /tmp/words";
    let done = host.assert_converges(&state("p%40ss"), new, proof);
    assert!(!done["comment"].to_string().contains("me:"), "{done:#}");
}

#[test]
fn git_functions_clone_fetch_and_name_commits() {
    let Some(host) = with_origin() else { return };
    host.assert_answers(&[("git.clone /srv /tmp/origin name=app", json!(true))]);
    let old = host.sh("git -C /tmp/origin rev-parse --short @");
    let new = commit(&host, "git tag v2; git branch other; echo 3 > file");
    let moved = json!({"main": {"old": old, "new": new[..old.len()]}});
    let fetched = json!({"new tags": ["v2"], "new branches": ["other"], "updated branches": moved});
    host.assert_answers(&[
        ("git.fetch /srv/app", fetched),
        ("git.fetch /srv/app origin", json!({})),
        ("git.revision /srv/app short=True", json!(old)),
        ("git.revision /srv/app origin/main", json!(new)),
        ("git.current_branch /srv/app", json!("main")),
    ]);
}
