//! Upgrades, holds, downloads and queries with apt.

use brine_harness::Sandbox;
use serde_json::json;

use super::{LIST, change, publish, with_source};

#[test]
fn upgrades_respect_holds_and_lists_of_packages() {
    let Some(host) = with_source(Sandbox::new()) else { return };
    // apt does not cache the packages of a `file:` source.
    host.sh(&format!("sed -i s/file:/copy:/ {LIST}"));
    let asks = "asks 1 all '' 'echo $EULA > /tmp/eula'";
    publish(&host, &["app 1 all", "app 2 all", "big 1 all", "big 2 all 'Depends: gamma'", asks]);
    host.sh("apt-get install app=1 big=1 alpha=1.0");
    let held =
        |name: &str, old: &str, new: &str| json!({name: {"changes": {"old": old, "new": new}}});
    let holds = |names: &str| format!(r#"[ "$(apt-mark showhold | xargs)" = "{names}" ]"#);
    host.assert_converges(
        "pkg.held pkgs: [app, beta]",
        held("beta", "install", "hold"),
        &holds("app beta"),
    );
    host.assert_converges(
        "pkg.held name: alpha, replace: true",
        held("app", "hold", "install"),
        &holds("alpha"),
    );
    host.assert_answers(&[
        ("pkg.list_upgrades", json!({"app": "2", "big": "2", "gamma": "1.0"})),
        ("pkg.upgrade_available alpha", json!(true)),
        ("pkg.list_repo_pkgs app", json!({"app": ["2", "1"]})),
        (
            "pkg.owner /etc/alpha.conf /etc/none",
            json!({"/etc/alpha.conf": "alpha", "/etc/none": ""}),
        ),
        ("pkg.info_installed alpha", json!({"alpha": {"version": "1.0", "description": "Test"}})),
        ("pkg.file_list alpha", json!({"files": ["/.", "/etc", "/etc/alpha.conf"]})),
        ("pkg.version a*", json!({"alpha": "1.0", "app": "1"})),
        ("pkg.unhold alpha", held("alpha", "hold", "install")),
    ]);
    host.assert_converges(
        "pkg.uptodate pkgs: [app]",
        change("app", "1", "2"),
        "grep 1.0 /etc/alpha.conf",
    );
    host.assert_converges(
        "pkg.uptodate refresh: true",
        change("alpha", "1.0", "1.5"),
        "! dpkg -L gamma",
    );
    host.assert_converges(
        "pkg.uptodate dist_upgrade: true",
        change("big", "1", "2"),
        "dpkg -L gamma",
    );
    host.assert_answers(&[
        ("pkg.remove b*", change("big", "2", "")),
        ("pkg.autoremove list_only=True", json!(["gamma"])),
        ("pkg.autoremove", change("gamma", "1.0", "")),
    ]);
    let repo = host.answer(&["pkg.get_repo", "deb copy:/tmp/repo ./"]);
    assert_eq!((&repo["file"], &repo["signedby"]), (&json!(LIST), &json!("/tmp/web/key.gpg")));

    host.sh("apt-get clean");
    host.assert_converges(
        "pkg.downloaded pkgs: [alpha, asks]",
        change("alpha", "", "1.5"),
        "! dpkg -L asks",
    );
    let state = "pkg.installed name: asks=1, env: {EULA: accepted}, skip_suggestions: true, pkg_verify: false";
    let done = host.assert_converges(state, change("asks", "", "1"), "grep accepted /tmp/eula");
    assert!(done["warnings"].to_string().contains("skip_suggestions"), "{done:#}");
    host.assert_all_fail(&[("pkg.installed name: app, root: /mnt", "`root` is not supported")]);
    host.answer(&["pkg.install", "beta"]);
    host.assert_unchanged("pkg.installed name: beta, version: '<4', ignore_epoch: true");
    host.assert_fails(
        "pkg.installed name: beta, version: '3.0', ignore_epoch: false",
        "available: 1:3.0",
    );
}
