//! Which version and architecture of a package is chosen.

use brine_harness::Sandbox;
use serde_json::json;

use super::{change, publish, with_source};

#[test]
fn a_range_follows_the_pins_and_sees_phased_versions() {
    let Some(host) = with_source(Sandbox::new()) else { return };
    let phased = "app 4 all 'Phased-Update-Percentage: 0'";
    publish(&host, &["app 1 all", "app 1.5 all", "app 2 all", "app 3 all", phased, "app 5 all"]);
    let pin = |version, priority| {
        format!("Package: app\nPin: version {version}\nPin-Priority: {priority}\n\n")
    };
    host.write("/etc/apt/preferences.d/app", &(pin("2", -1) + &pin("1.5", 100)));
    for version in ["2*", ">1.5,<3"] {
        let state = format!("pkg.installed name: app, version: '{version}', refresh: false");
        host.assert_all_fail(&[(&state, "2 (pinned at -1)")]);
    }
    let mut old = "";
    for (version, new) in
        [("<3", "1"), (">1,<3", "1.5"), ("2", "2"), (">3,<5", "4"), ("3", "3"), ("4", "4")]
    {
        let state = format!("pkg.installed name: app, version: '{version}'");
        let proof = format!("[ $(dpkg-query -Wf '${{Version}}' app) = {new} ]");
        host.assert_converges(&state, change("app", old, new), &proof);
        old = new;
    }
}

#[test]
fn a_package_of_only_a_foreign_architecture_goes_by_its_bare_name() {
    let Some(host) = with_source(Sandbox::new()) else { return };
    let native = format!("lib 1 {} 'Multi-Arch: same'", host.sh("dpkg --print-architecture"));
    publish(&host, &["game 1 i386", "game 2 i386", "lib 1 i386 'Multi-Arch: same'", &native]);
    host.assert_answers(&[("pkg.latest_version game", json!("2"))]);
    let held = "apt-mark showhold | grep -x game:i386";
    let state = "pkg.installed name: game, version: '1', hold: true";
    host.assert_converges(state, change("game:i386", "", "1"), held);
    host.assert_converges(
        "pkg.latest name: game, hold: false",
        change("game:i386", "1", "2"),
        "true",
    );
    host.assert_answers(&[("pkg.version game lib", json!({"game": "2", "lib": ""}))]);
    host.assert_converges(
        "pkg.removed name: game",
        change("game:i386", "2", ""),
        "! dpkg -L game:i386",
    );
    let file = "pkg.installed sources: [game: /tmp/repo/game_1_i386.deb]";
    host.assert_converges(file, change("game:i386", "", "1"), "dpkg -L game:i386");

    // A foreign-architecture copy does not satisfy a native package, even before the lists are
    // fetched.
    host.sh("apt-get install lib:i386; rm /var/lib/apt/lists/_*");
    host.assert_unchanged("pkg.removed name: lib");
    assert_eq!(host.apply("pkg.installed name: lib", false)["changes"], change("lib", "", "1"));
}
