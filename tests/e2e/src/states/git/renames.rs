//! The remote replaces a branch or tag with one whose name conflicts with the old name.

use super::*;

#[test]
fn a_branch_that_takes_the_place_of_another_is_fetched() {
    let Some(host) = with_origin() else { return };
    host.sh("git config --global fetch.prune true; git config --global fetch.pruneTags true");
    for more in ["force_fetch: true", "depth: 1"] {
        host.sh("rm -rf /srv/app; git -C /tmp/origin checkout -qb fix");
        host.apply(&latest(&format!("rev: fix, branch: work, {more}")), false);
        host.sh("git -C /srv/app tag mine");
        for name in ["fix/one", "fix"] {
            let new = commit(&host, &format!("git branch -m {name}; echo {name} {more} > file"));
            let state = latest(&format!("rev: {name}, {more}"));
            let proof = "cd /srv/app; git rev-parse mine; [ $(git branch -r | grep -c fix) = 1 ]";
            host.assert_converges(&state, json!({"revision": {"new": new}}), proof);
        }
        host.sh("cd /tmp/origin; git checkout -q main; git branch -D fix");
    }
}

#[test]
fn a_conflicting_local_branch_is_removed_unless_it_has_its_own_commits() {
    let Some(host) = with_origin() else { return };
    let on = |name: &str| latest(&format!("rev: {name}, branch: {name}"));
    host.sh("git -C /tmp/origin checkout -qb fix");
    host.apply(&on("fix"), false);
    commit(&host, "git branch -m fix/one; echo 3 > file");
    host.assert_converges(
        &on("fix/one"),
        json!({"deleted branches": ["fix"]}),
        &check_script("3", "fix/one"),
    );

    host.sh("git -C /srv/app commit -qm Mine --allow-empty; git -C /tmp/origin branch -m fix");
    host.assert_all_fail(&[(&on("fix"), "force_reset")]);
    let forced = on("fix") + ", force_reset: true";
    host.assert_converges(
        &forced,
        json!({"deleted branches": ["fix/one"]}),
        &check_script("3", "fix"),
    );
}

#[test]
fn a_local_tag_blocks_only_the_revision_that_it_conflicts_with() {
    let Some(host) = with_origin() else { return };
    host.apply(&latest(""), false);
    let new = commit(&host, "git tag -d v1 >&2; git tag v1/final; git tag v2; echo 3 > file");
    let tags = |all: &str| format!(r#"[ "$(git -C /srv/app tag | xargs)" = "{all}" ]"#);
    host.assert_converges(&latest(""), json!({"revision": {"new": new}}), &tags("v1 v2"));

    let new = commit(&host, "echo 4 > file");
    host.sh("git -C /tmp/origin tag -f v1/final");
    host.assert_all_fail(&[(&latest("rev: v1/final"), "force_fetch")]);
    let forced = latest("rev: v1/final, force_fetch: true");
    host.assert_converges(&forced, json!({"revision": {"new": new}}), &tags("v1/final v2"));
}

#[test]
fn a_failed_fetch_does_not_make_a_renamed_branch_local_work() {
    let Some(host) = with_origin() else { return };
    let on = |name: &str| latest(&format!("rev: {name}, branch: {name}"));
    commit(&host, "git checkout -qb fix; echo 3 > file");
    host.apply(&on("fix"), false);
    for (old, new, rewrite) in [("fix", "fix/one", "true"), ("fix/one", "fix", "git reset -q main")]
    {
        commit(&host, &format!("git branch -m {new}; {rewrite}; echo {new} > file"));
        host.sh("git config --global uploadpack.packObjectsHook false");
        host.assert_fails(&on(new), "git fetch failed");
        host.sh("git config --global --unset uploadpack.packObjectsHook");
        let proof = check_script(new, new) + "; [ -z \"$(git for-each-ref refs/brine)\" ]";
        host.assert_converges(&on(new), json!({"deleted branches": [old]}), &proof);
    }
    commit(&host, "git branch -m fix/two; echo 4 > file");
    host.sh("git -C /srv/app remote prune origin");
    assert_eq!(host.apply(&on("fix/two"), false)["changes"]["deleted branches"], json!(["fix"]));
}
