//! Grains that come from the package manager.

use brine_harness::Sandbox;
use serde_json::json;

use super::Host;

#[test]
fn osarch_is_dpkgs_and_debian_testing_has_a_release() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    host.sh("rm -f /etc/os-release /etc/lsb-release; echo forky/sid > /etc/debian_version");
    host.write("/etc/os-release", "ID=debian\nNAME='Debian GNU/Linux'\nVERSION_CODENAME=forky\n");
    host.assert_answers(&[
        ("grains.get osrelease", json!("forky/sid")),
        ("grains.get osfinger", json!("Debian-forky/sid")),
        ("grains.get osmajorrelease none", json!("none")),
    ]);
    // `linux32` makes the kernel report another architecture.
    let call =
        "linux32 /run/programs/brine-call -c /tmp/brine --local --out=json grains.get osarch";
    assert!(host.sh(call).contains(&format!("{:?}", host.sh("dpkg --print-architecture"))));
}

#[test]
fn a_program_is_asked_for_its_grain_again_only_when_it_changes() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    host.apply("test.nop name: a", false);
    host.sh("mkdir -p /run/systemd/system");
    for version in ["300", "301"] {
        let script =
            format!("#!/bin/sh\necho >> /tmp/runs; printf 'systemd {version} (x)\\n+PAM\\n'\n");
        host.write("/usr/local/bin/systemctl", &script);
        host.sh("chmod +x /usr/local/bin/systemctl");
        for _ in 0..2 {
            assert_eq!(host.answer(&["grains.get", "systemd:version"]), version);
        }
    }
    assert_eq!(host.sh("wc -l < /tmp/runs"), "2");
}
