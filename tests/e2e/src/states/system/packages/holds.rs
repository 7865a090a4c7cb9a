//! Holds, which dpkg releases whenever it installs a package.

use std::process::Stdio;

use brine_harness::{Sandbox, spawn_tied, wait_until};
use serde_json::json;

use super::{Host, change, declare, publish, with_source};

/// A script that waits for the test, then writes to a pipe whose reader may be gone.
const WAITS: &str = "'touch /tmp/begun; until [ -e /tmp/go ]; do sleep 0.05; done; echo done'";

/// Holds dpkg's lock, as another apt would, until /tmp/release exists.
const LOCKS: &str = "import fcntl, os, time
lock = open('/var/lib/dpkg/lock-frontend', 'w')
fcntl.lockf(lock, fcntl.LOCK_EX)
open('/tmp/locked', 'w')
while not os.path.exists('/tmp/release'): time.sleep(0.05)";

fn status(host: &Host, name: &str) -> String {
    host.sh(&format!("dpkg-query -Wf '${{db:Status-Abbrev}}${{Version}}\\n' {name}"))
}

fn wait_for_file(host: &Host, path: &str) {
    wait_until(path, || host.path(path).exists());
}

#[test]
fn a_hold_is_set_although_the_minion_is_killed_during_the_installation() {
    let Some(host) = with_source(Sandbox::new()) else { return };
    let versions = [1, 2, 3].map(|version| format!("pinned {version} all '' {WAITS}"));
    publish(&host, &versions.each_ref().map(String::as_str));
    // The first state asks for the hold, and the others find it.
    for (version, rest, settings) in [
        (1, "hold: true", ""),
        (2, "", r#"DPkg::Use-Pty "false";"#),
        (3, "", r#"DPkg::Post-Invoke { "false"; };"#),
    ] {
        host.write("/etc/apt/apt.conf.d/test", settings);
        let state = format!("pkg.installed version: '{version}', {rest}");
        host.write("/tmp/salt/case.sls", &declare("pinned", &state));
        host.sh("rm -f /tmp/begun /tmp/go
            /run/programs/brine-call -c /tmp/brine --local state.apply case >/dev/null 2>&1 &
            echo $! > /tmp/pid");
        wait_for_file(&host, "/tmp/begun");
        host.sh("kill -9 $(cat /tmp/pid); touch /tmp/go");
        wait_until("the hold", || status(&host, "pinned") == format!("hi {version}"));
    }
}

#[test]
fn a_hold_is_kept_although_the_job_is_killed_during_the_installation() {
    let Some(host) = with_source(Sandbox::booted()) else { return };
    publish(&host, &["pinned 1 all", &format!("pinned 2 all '' {WAITS}")]);
    host.sh("apt-get install pinned=1; apt-mark hold pinned");
    host.write(
        "/tmp/master/master",
        "root_dir: /tmp/master\ninterface: 127.0.0.1\nauto_accept: true\n",
    );
    host.sh("echo master: 127.0.0.1 >> /tmp/brine/minion
        systemd-run --unit=master /run/programs/brine-master -c /tmp/master
        systemd-run --unit=minion /run/programs/brine-minion -c /tmp/brine");
    let brine = |words: &str| host.sh(&format!("/run/programs/brine -c /tmp/master {words}"));
    wait_until("the minion", || brine("web test.ping || true").contains("True"));
    let started = brine("--async web pkg.install pinned");
    wait_for_file(&host, "/tmp/begun");
    brine(&format!("web saltutil.kill_job {}", started.split_whitespace().last().unwrap()));
    wait_until("the job to end", || !brine("web saltutil.running").contains("pkg.install"));
    host.sh("touch /tmp/go");
    wait_until("the hold", || status(&host, "pinned") == "hi 2");
}

#[test]
fn setting_a_hold_waits_for_the_lock() {
    let Some(host) = with_source(Sandbox::new()) else { return };
    host.answer(&["pkg.install", "alpha", "refresh=True"]);
    // The lock is released only once dpkg has been refused.
    let dpkg = "#!/bin/sh\n/usr/bin/dpkg \"$@\" || { touch /tmp/release; exit 2; }\n";
    host.write("/usr/local/bin/dpkg", dpkg);
    host.sh("chmod +x /usr/local/bin/dpkg");
    let mut other = host.command("python3");
    other.args(["-c", LOCKS]).stdout(Stdio::null());
    let mut other = spawn_tied(other);
    wait_for_file(&host, "/tmp/locked");
    let done = host.apply("pkg.installed name: alpha, hold: true", false);
    assert_eq!(
        (&done["result"], &done["changes"]),
        (&json!(true), &change("alpha", "install", "hold"))
    );
    assert!(other.wait().unwrap().success());
    assert_eq!(status(&host, "alpha"), "hi 1.5");
}

#[test]
fn each_architecture_of_a_library_has_its_own_hold() {
    let Some(host) = with_source(Sandbox::new()) else { return };
    let own = host.sh("dpkg --print-architecture");
    let builds = [(1, &*own), (1, "i386"), (2, &*own), (2, "i386")];
    let builds = builds.map(|(version, it)| format!("lib {version} {it} 'Multi-Arch: same'"));
    publish(&host, &builds.each_ref().map(String::as_str));
    host.sh("apt-get install lib=1 lib:i386=1");
    let holds = |names: &str| format!(r#"[ "$(apt-mark showhold | xargs)" = "{names}" ]"#);
    let set = |name| change(name, "install", "hold");
    host.assert_converges("pkg.installed name: lib, hold: true", set("lib"), &holds("lib"));
    let both = holds("lib lib:i386");
    host.assert_converges("pkg.installed name: 'lib:i386', hold: true", set("lib:i386"), &both);
    host.assert_converges(
        "pkg.latest pkgs: [lib, 'lib:i386']",
        change("lib:i386", "1", "2"),
        &both,
    );
    let released = change("lib", "hold", "install");
    host.assert_converges("pkg.installed name: lib, hold: false", released, &holds("lib:i386"));
}

#[test]
fn holds_survive_a_failure_and_leave_other_packages_unchanged() {
    let Some(host) = with_source(Sandbox::new()) else { return };
    publish(
        &host,
        &[
            "app 1 all",
            "app 2 all 'Depends: alpha (>= 1.5)'",
            "app 3 all 'Conflicts: alpha'",
            "app 4 all '' false",
        ],
    );
    host.sh("apt-get install app=1 alpha=1.0; apt-mark hold app alpha gamma");
    for version in [2, 3] {
        host.assert_fails(
            &format!("pkg.installed name: app, version: '{version}'"),
            "apt-get failed",
        );
        assert_eq!(status(&host, "alpha app"), "hi 1.0\nhi 1");
    }
    for test in [true, false] {
        assert_eq!(host.apply("pkg.removed name: alpha", test)["result"], false);
    }
    // This one was held before it was installed.
    host.assert_converges("pkg.installed name: gamma", change("gamma", "", "1.0"), "true");
    assert_eq!(status(&host, "gamma"), "hi 1.0");
    host.assert_fails("pkg.installed name: app, version: '4'", "apt-get failed");
    assert_eq!(status(&host, "app"), "hF 4");
    host.assert_fails("pkg.installed name: faulty, hold: true", "apt-get failed");
    assert_eq!(status(&host, "faulty"), "iF 1.0");
}
