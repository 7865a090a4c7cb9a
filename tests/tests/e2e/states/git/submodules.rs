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
    host.converges(&state(""), both.clone(), &inner_has("2"));
    for (away, text, changes) in
        [("part", "3", both), ("inner", "4", json!({"submodules": ["a part/inner"]}))]
    {
        publish(&host, text);
        host.sh(&format!("mv /tmp/{away} /tmp/away"));
        assert!(host.fails(&state(""), "git submodule failed")["changes"]["revision"].is_object());
        host.fails(&state(""), "git submodule failed");
        host.sh(&format!("mv /tmp/away /tmp/{away}"));
        host.converges(&state(""), changes, &inner_has(text));
    }

    // It does not count as local work, although the remote has dropped its commit meanwhile.
    host.sh("git -C /tmp/inner commit -q --amend -m Rewritten");
    publish(&host, "5");
    host.apply(&latest(""), false);
    host.sh("git -C '/srv/app/a part/inner' fetch -q");
    host.sh("git -C /srv/app submodule update -q");
    publish(&host, "6");
    host.converges(&state(""), json!({"submodules": ["a part", "a part/inner"]}), &inner_has("6"));
}

#[test]
fn a_submodule_that_was_cloned_and_never_checked_out_is_filled() {
    let Some(host) = with_submodules() else { return };
    host.apply(&state(""), false);
    host.sh("cd '/srv/app/a part/inner'; rm file .gitignore \"$(git rev-parse --git-path index)\"");
    host.converges(&state(""), json!({"submodules": ["a part/inner"]}), &inner_has("2"));
}

#[test]
fn a_submodule_with_update_none_is_left_out() {
    let Some(host) = with_submodules() else { return };
    let new = commit(&host, "git config -f .gitmodules 'submodule.a part.update' none");
    host.converges(
        &state(""),
        json!({"revision": {"new": new}}),
        "[ ! -e '/srv/app/a part/file' ]",
    );
}

#[test]
fn work_in_a_submodule_is_lost_only_to_a_force() {
    let Some(host) = with_submodules() else { return };
    host.apply(&state(""), false);
    let edit = "cd '/srv/app/a part/inner'; echo mine > file";
    host.sh(edit);
    host.is_settled(&state("force_reset: remote-changes"));
    host.sh(&inner_has("mine"));
    host.converges(&state("force_reset: true"), json!({"forced update": true}), &inner_has("2"));

    host.sh(&format!("{edit}; git commit -qam Mine"));
    host.refuses(&[(&state(""), "force_reset")]);
    publish(&host, "3");
    host.refuses(&[(&state(""), "force_reset")]);
    host.sh(&inner_has("mine"));
    host.converges(
        &state("force_reset: remote-changes"),
        json!({"forced update": true}),
        &inner_has("3"),
    );
}
