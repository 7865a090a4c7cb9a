//! `git.latest` with `submodules: True`.

use super::*;

/// The origin has `/tmp/part` as the submodule `a part`, which has `/tmp/inner` as `inner`.
fn with_submodules() -> Option<Host> {
    let host = with_origin()?;
    host.sh("git clone -q /tmp/origin /tmp/inner; git clone -q /tmp/origin /tmp/part; cd /tmp/part
        git submodule add -q /tmp/inner inner; git commit -qm Add");
    commit(&host, "git submodule add -q /tmp/part 'a part'");
    Some(host)
}

/// Commits `text` in the innermost repository, and records that in the two above it.
fn publish(host: &Host, text: &str) {
    host.sh(&format!(
        "cd /tmp/inner; echo {text} > file; git commit -qam Change
        cd /tmp/part; git submodule update -q --remote; git commit -qam Change"
    ));
    commit(host, "git submodule update -q --remote");
}

fn state(more: &str) -> String {
    latest(&format!("submodules: true, {more}"))
}

fn inner_has(text: &str) -> String {
    format!("grep -x {text} '/srv/app/a part/inner/file'")
}

#[test]
fn a_submodule_that_a_failed_fetch_left_behind_catches_up() {
    let Some(host) = with_submodules() else { return };
    let both = json!({"submodules": ["a part", "a part/inner"]});
    host.assert_converges(&state(""), both.clone(), &inner_has("2"));
    for (away, text, changes) in
        [("part", "3", both), ("inner", "4", json!({"submodules": ["a part/inner"]}))]
    {
        publish(&host, text);
        host.sh(&format!("mv /tmp/{away} /tmp/away"));
        assert!(
            host.assert_fails(&state(""), "git submodule failed")["changes"]["revision"]
                .is_object()
        );
        host.assert_fails(&state(""), "git submodule failed");
        host.sh(&format!("mv /tmp/away /tmp/{away}"));
        host.assert_converges(&state(""), changes, &inner_has(text));
    }

    // The stale checkout does not count as local changes, although the remote has since dropped its
    // commit.
    host.sh("git -C /tmp/inner commit -q --amend -m Rewritten");
    publish(&host, "5");
    host.apply(&latest(""), false);
    host.sh("git -C '/srv/app/a part/inner' fetch -q");
    host.sh("git -C /srv/app submodule update -q");
    publish(&host, "6");
    host.assert_converges(
        &state(""),
        json!({"submodules": ["a part", "a part/inner"]}),
        &inner_has("6"),
    );
}

#[test]
fn a_submodule_that_was_cloned_and_never_checked_out_is_filled() {
    let Some(host) = with_submodules() else { return };
    host.apply(&state(""), false);
    host.sh("cd '/srv/app/a part/inner'; rm file .gitignore \"$(git rev-parse --git-path index)\"");
    host.assert_converges(&state(""), json!({"submodules": ["a part/inner"]}), &inner_has("2"));
}

#[test]
fn a_submodule_with_update_none_is_left_out() {
    let Some(host) = with_submodules() else { return };
    let new = commit(&host, "git config -f .gitmodules 'submodule.a part.update' none");
    host.assert_converges(
        &state(""),
        json!({"revision": {"new": new}}),
        "[ ! -e '/srv/app/a part/file' ]",
    );
}

#[test]
fn changes_in_a_submodule_are_discarded_only_by_force() {
    let Some(host) = with_submodules() else { return };
    host.apply(&state(""), false);
    let edit = "cd '/srv/app/a part/inner'; echo mine > file";
    host.sh(edit);
    host.assert_unchanged(&state("force_reset: remote-changes"));
    host.sh(&inner_has("mine"));
    host.assert_converges(
        &state("force_reset: true"),
        json!({"forced update": true}),
        &inner_has("2"),
    );

    host.sh(&format!("{edit}; git commit -qam Mine"));
    host.assert_all_fail(&[(&state(""), "force_reset")]);
    publish(&host, "3");
    host.assert_all_fail(&[(&state(""), "force_reset")]);
    host.sh(&inner_has("mine"));
    host.assert_converges(
        &state("force_reset: remote-changes"),
        json!({"forced update": true}),
        &inner_has("3"),
    );
}

#[test]
fn an_edit_in_a_submodule_that_blocks_its_parent_is_named() {
    let Some(host) = with_submodules() else { return };
    host.apply(&state(""), false);
    host.sh("echo mine > '/srv/app/a part/inner/file'");
    commit(&host, "echo 3 > file");
    host.assert_all_fail(&[(
        &state(""),
        "the submodule /srv/app/a part/inner has uncommitted changes",
    )]);
}

#[test]
fn a_relative_url_is_resolved_against_the_states_remote() {
    let Some(host) = with_submodules() else { return };
    commit(&host, "git config -f .gitmodules 'submodule.a part.url' ../part");
    host.sh("git -C /tmp/origin tag v2");
    let both = json!({"submodules": ["a part", "a part/inner"]});
    host.assert_converges(&state("remote: up, rev: v2"), both.clone(), &inner_has("2"));
    host.sh("git -C /srv/app remote add origin /nowhere/origin");
    publish(&host, "3");
    host.assert_converges(&state("remote: up"), both, &inner_has("3"));
}

#[test]
fn the_checkout_of_a_renamed_replaced_or_removed_submodule_is_deleted() {
    let Some(host) = with_submodules() else { return };
    host.apply(&state(""), false);
    let removed = |path: &str| json!({"removed submodules": [path]});
    commit(&host, "git mv 'a part' part");
    let renamed = "cd /srv/app; [ ! -e 'a part' ]; grep 2 part/inner/file; git status";
    host.assert_converges(&state(""), removed("a part"), renamed);

    let to_directory = "git rm -q inner; mkdir inner; echo plain > inner/file; git add inner";
    host.sh(&format!("cd /tmp/part; {to_directory}; git commit -qm Change"));
    commit(&host, "git submodule update -q --remote");
    let is_plain = "cd /srv/app/part/inner; grep plain file; [ $(ls -A) = file ]";
    host.assert_converges(&state(""), removed("part/inner"), is_plain);

    commit(&host, "git rm -q part; echo theirs > new");
    host.sh("cd /srv/app; echo mine > new; echo mine > part/ignored");
    host.assert_fails(&state(""), "ignored file /srv/app/part/ignored");
    host.sh("rm /srv/app/part/ignored");
    assert_eq!(host.assert_fails(&state(""), "would be overwritten")["changes"], json!({}));
    host.sh("cd /srv/app; grep plain part/inner/file; rm new; echo mine > part/notes");
    host.assert_fails(&state(""), "/srv/app/part/notes");
    host.assert_converges(&state("force_reset: true"), removed("part"), "[ ! -e /srv/app/part ]");
}

#[test]
fn a_directory_with_an_ignored_file_becomes_a_submodule_only_by_force() {
    let Some(host) = with_origin() else { return };
    host.sh("git clone -q /tmp/origin /tmp/part");
    commit(&host, "mkdir part; echo plain > part/file");
    host.apply(&state(""), false);
    host.sh("echo mine > /srv/app/part/ignored");
    commit(&host, "git rm -rq part; git submodule add -q /tmp/part part");
    host.assert_fails(&state(""), "/srv/app/part/ignored is in the way");
    host.sh("cd /srv/app/part; grep mine ignored; grep plain file");
    let changes = json!({"submodules": ["part"]});
    host.assert_converges(&state("force_reset: true"), changes, "grep 2 /srv/app/part/file");
}
