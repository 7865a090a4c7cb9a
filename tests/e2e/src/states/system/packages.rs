//! `pkg.*` and `pkgrepo.*`, with the real apt and a signed repository.

mod aggregation;
mod debconf;
mod grains;
mod holds;
mod ppa;
mod rpm;
mod sources;
mod upgrades;
mod versions;

use std::process::{Child, Stdio};

use brine_harness::{Sandbox, spawn_tied, wait_until};
use serde_json::{Value, json};

use super::{Host, declare};

const LIST: &str = "/etc/apt/sources.list.d/test.list";

fn with_repository(root: Option<Sandbox>) -> Option<Host> {
    Host::on(root).inspect(|host| drop(host.sh(include_str!("repository.sh"))))
}

/// A host where apt has the repository configured but has not fetched its list.
fn with_source(root: Option<Sandbox>) -> Option<Host> {
    let entry = "deb [signed-by=/tmp/web/key.gpg] file:/tmp/repo ./\n";
    with_repository(root).inspect(|host| host.write(LIST, entry))
}

/// Adds packages, each as the shell words `NAME VERSION ARCHITECTURE [FIELD [POSTINST]]`, and
/// fetches the list. The host has i386 as a foreign architecture.
fn publish(host: &Host, packages: &[&str]) {
    let built = String::from_iter(packages.iter().map(|it| format!("sh -e /tmp/bare {it}\n")));
    host.sh(&format!("{built}sh -e /tmp/publish; dpkg --add-architecture i386; apt-get update"));
}

/// Serves a directory on port 8000 of the sandbox, and waits until its listing has `entry`.
fn serve(host: &Host, directory: &str, entry: &str) -> Child {
    let mut web = host.command("python3");
    web.args(["-m", "http.server", "-d", directory, "-b", "127.0.0.1", "8000"]);
    web.stderr(Stdio::null()).stdout(Stdio::null());
    let web = spawn_tied(web);
    wait_until("the web server", || host.sh("curl -s 127.0.0.1:8000 || true").contains(entry));
    web
}

fn change(name: &str, old: &str, new: &str) -> Value {
    json!({name: {"old": old, "new": new}})
}

#[test]
fn parallel_states_wait_for_the_one_refresh_of_their_run() {
    let Some(host) = with_source(Sandbox::new()) else { return };
    let hook = r#"APT::Update::Pre-Invoke {"echo run >> /tmp/runs; sleep 1";};"#;
    host.write("/etc/apt/apt.conf.d/slow", hook);
    let state = "{pkg.installed: [name: alpha, parallel: true]}";
    let other = state.replace("alpha", "gamma");
    host.write("/tmp/salt/case.sls", &format!("a: {state}\nb: {state}\nc: {other}"));
    let results = host.answer(&["state.apply", "case"]);
    let changes =
        |key: &str| results[format!("pkg_|-{key}_|-installed").as_str()]["changes"].clone();
    assert_eq!(changes("c_|-gamma"), change("gamma", "", "1.0"));
    let (both, once) = ([changes("a_|-alpha"), changes("b_|-alpha")], change("alpha", "", "1.5"));
    assert!(both.contains(&once) && both.contains(&json!({})), "{results:#}");
    assert_eq!(host.sh("dpkg -s alpha > /dev/null && wc -l < /tmp/runs"), "1");
}

#[test]
fn packages_are_installed_upgraded_held_and_removed() {
    let Some(host) = with_source(Sandbox::new()) else { return };
    let converges = |state: &str, changes, then: &str| {
        let now = "$(dpkg-query -Wf '${db:Status-Abbrev}${Package} ' | tr -s ' ')";
        host.assert_converges(state, changes, &format!(r#"[ "{now}" = "{then} " ]"#));
    };
    converges("pkg.installed name: alpha, version: '1.0'", change("alpha", "", "1.0"), "ii alpha");
    host.assert_unchanged("pkg.installed name: alpha");
    host.assert_unchanged("pkg.installed name: alpha, version: '0.5', allow_updates: true");
    host.sh("echo mine > /etc/alpha.conf");
    converges("pkg.latest name: alpha", change("alpha", "1.0", "1.5"), "ii alpha");
    assert_eq!(host.sh("cat /etc/alpha.conf"), "mine");
    converges(
        "pkg.installed name: alpha, hold: true",
        change("alpha", "install", "hold"),
        "hi alpha",
    );
    host.assert_fails("pkg.installed name: alpha, version: '1.0', update_holds: false", "is held");
    converges("pkg.installed pkgs: [alpha: '<1.2']", change("alpha", "1.5", "1.0"), "hi alpha");
    converges(
        "pkg.installed name: alpha, hold: false",
        change("alpha", "hold", "install"),
        "ii alpha",
    );
    converges("pkg.removed name: alpha", change("alpha", "1.0", ""), "rc alpha");
    let loose = "pkg.installed sources: [loose: 'salt://loose_1.0_all.deb']";
    converges(loose, change("loose", "", "1.0"), "rc alpha ii loose");
    let all = "rc alpha ii beta ii c++ ii gamma ii loose";
    converges("pkg.installed pkgs: [beta: '3.*', c++]", change("gamma", "", "1.0"), all);
    let purged =
        json!({"installed": change("c++", "1.0", ""), "removed": change("alpha", "1.0", "")});
    converges("pkg.purged pkgs: [alpha, c++, loose, never]", purged, "ii beta ii gamma");

    host.assert_all_fail(&[
        ("pkg.installed name: beta-", "ends in `-`"),
        ("pkg.installed name: --purge", "not the name of a package"),
        ("pkg.removed name: 'b*'", "not the name of a package"),
        ("pkg.installed name: alpha+, refresh: false", "no repository has"),
        ("pkg.installed pkgs: [alpha, gamm.], refresh: false", "gamm.: no repository has"),
        ("pkg.installed name: alpha, version: '9', refresh: false", "available: 1.5, 1.0"),
        ("pkg.installed sources: [other: /tmp/salt/loose_1.0_all.deb]", "holds the package loose"),
        ("pkg.installed name: alpha, pkg_verify: true", "`pkg_verify`"),
    ]);
    host.assert_unchanged("pkg.removed pkgs: [bet., beta+, gamma: '2.0']");
    let half = host.assert_fails("pkg.installed name: faulty", "out of order");
    assert_eq!(half["changes"], change("c++", "", "1.0"));
    host.assert_fails("pkg.installed name: faulty", "out of order");
}

#[test]
fn package_functions_answer_as_salts_do_and_a_run_fetches_the_lists_once() {
    let Some(host) = with_source(Sandbox::new()) else { return };
    // With `file:`, apt's list is a symlink, so it is current without a fetch.
    host.sh(&format!("sed -i s/file:/copy:/ {LIST}"));
    host.write(
        "/etc/apt/apt.conf.d/count",
        r#"APT::Update::Pre-Invoke { "echo >> /tmp/count"; };"#,
    );
    let lookups = "{{ salt.pkg.latest_version('alpha', refresh=True) }}{{ salt.pkg.available_version('alpha') }}";
    host.write("/tmp/salt/lookups.sls", &format!("# {lookups}\na: test.nop"));
    host.call(&["state.check"]).ok();
    host.sh("test ! -e /tmp/count");
    let tree = declare("alpha", "pkg.installed ") + &declare("gamma", "pkg.latest ");
    for (test, count) in [(true, "0"), (false, "1")] {
        host.apply_tree(&tree, test);
        assert_eq!(host.sh("touch /tmp/count; wc -l < /tmp/count"), count);
    }
    host.sh("mv /tmp/later/* /tmp/repo; sh -e /tmp/publish");
    host.assert_answers(&[
        ("pkg.version alpha", json!("1.5")),
        ("pkg.version alpha beta", json!({"alpha": "1.5", "beta": ""})),
        ("pkg.latest_version alpha refresh=False", json!("")),
        (
            "pkg.refresh_db",
            json!({"copy:/tmp/repo ./ InRelease": true, "copy:/tmp/repo ./ Packages": true}),
        ),
        ("pkg.latest_version alpha beta", json!({"alpha": "2.0", "beta": "1:3.0"})),
        ("pkg.upgrade", change("alpha", "1.5", "2.0")),
        ("pkg.install beta", change("beta", "", "1:3.0")),
        ("pkg.install beta", json!({})),
        ("pkg.remove beta", change("beta", "1:3.0", "")),
        ("pkg.purge beta", json!({"removed": change("beta", "1:3.0", "")})),
        ("pkg.list_pkgs", json!({"alpha": "2.0", "gamma": "1.0"})),
    ]);
    let versions = ["1.0~rc1", "1.0", "1.00-0", "1.0-1", "1.0a", "1.0+b1", "1.9", "1.10", "1:0.1"];
    for [one, other] in versions.array_windows() {
        let order = host.answer(&["pkg.version_cmp", one, other]);
        let relation = if order == 0 {
            "eq"
        } else if order == -1 {
            "lt"
        } else {
            "gt"
        };
        host.sh(&format!("dpkg --compare-versions {one} {relation} {other}"));
    }
}

#[test]
fn a_refresh_that_fails_does_not_fail_the_states_after_it() {
    let Some(host) = with_source(Sandbox::new()) else { return };
    host.answer(&["pkg.refresh_db"]);
    host.write("/etc/apt/sources.list.d/gone.list", "deb file:/tmp/gone ./\n");
    host.assert_fails("pkg.installed name: alpha", "cannot refresh the package lists");
    let tree = declare("alpha", "pkg.installed ") + &declare("gamma", "pkg.installed ");
    assert_eq!(host.apply_tree(&tree, false)["changes"], change("gamma", "", "1.0"));
}

#[test]
fn an_installation_is_finished_although_the_job_is_stopped() {
    let Some(host) = with_source(Sandbox::booted()) else { return };
    let call = "/run/programs/brine-call -c /tmp/brine --local pkg.install slow refresh=True";
    host.sh(&format!("systemd-run --unit=job {call}"));
    wait_until("the package's script", || host.sh("ls /tmp").contains("begun"));
    host.sh("systemctl stop job; touch /tmp/go");
    // This one has to wait for the lock.
    host.answer(&["pkg.install", "alpha"]);
    assert_eq!(host.answer(&["pkg.version", "slow"]), "1.0");
}

#[test]
fn the_package_file_of_a_killed_job_stays_until_apt_ends_and_no_longer() {
    let Some(host) = with_source(Sandbox::new()) else { return };
    host.write("/tmp/hook", "kill -9 $(cat /tmp/pid); until [ -e /tmp/go ]; do sleep 0.05; done");
    host.write("/etc/apt/apt.conf.d/99hook", r#"DPkg::Pre-Invoke {"sh /tmp/hook";};"#);
    let state = "pkg.installed sources: [loose: 'salt://loose_1.0_all.deb']";
    host.write("/tmp/salt/loose.sls", &declare("it", state));
    let call = format!("{}/brine-call -c /tmp/brine --local", Sandbox::PROGRAMS);
    host.sh(&format!(
        "! sh -c 'echo $$ > /tmp/pid; exec {call} state.apply loose' > /tmp/log 2>&1"
    ));
    // Creating a temporary directory removes abandoned ones.
    let left_after_another_job = || {
        host.apply("pkgrepo.managed name: 'deb file:/u x main'", true);
        host.sh("find /tmp -name package.deb | wc -l")
    };
    assert_eq!(left_after_another_job(), "1");
    host.sh("touch /tmp/go");
    wait_until("the package file to be removed", || left_after_another_job() == "0");
    host.assert_unchanged(state);
}
