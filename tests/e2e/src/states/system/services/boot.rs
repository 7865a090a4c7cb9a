//! Enabling, disabling and unmasking, in each state that `systemctl is-enabled` can print.

use brine_harness::Sandbox;
use serde_json::json;

use super::Host;

const WANTED: &str = "WantedBy=multi-user.target";

/// A host with a vendor unit for each name and `[Install]` section.
fn with_units(root: Option<Sandbox>, units: &[(&str, &str)]) -> Option<Host> {
    let host = Host::on(root)?;
    for (name, install) in units {
        let unit = format!("[Service]\nExecStart=/bin/sleep infinity\n[Install]\n{install}\n");
        host.write(&format!("/lib/systemd/system/{name}.service"), &unit);
    }
    Some(host)
}

/// Asserts that the state converges and leaves exactly these links in `/etc` and `/run`.
#[track_caller]
fn assert_switches(host: &Host, state: &str, name: &str, links: &str) {
    let found = "find /etc/systemd/system /run/systemd -path '*/system/*.wants/*' | cut -d/ -f2,6";
    let proof = format!(r#"[ "$({found} | sed s/.service$// | sort | xargs)" = "{links}" ]"#);
    host.assert_converges(&format!("service.{state} name: {name}"), json!({name: true}), &proof);
    host.assert_answers(&[(&format!("service.{state} {name}"), json!(true))]);
}

#[track_caller]
fn assert_fails_in_both_modes(host: &Host, state: &str, message: &str) {
    host.assert_all_fail(&[(state, message)]);
    assert_eq!(host.apply(state, true)["result"], false, "{state}");
}

#[test]
fn a_unit_with_only_also_is_switched_through_those_units() {
    let units = [
        ("app", "Also=one.service \\\n  # A comment.\n  missing.service"),
        ("one", WANTED),
        ("app-two", &format!("{WANTED}\nAlso=app.service")),
        ("app-t@", "Also=%p-part@%i.service"),
        ("app-t-part@", WANTED),
    ];
    for root in [Sandbox::booted, Sandbox::new] {
        let Some(host) = with_units(root(), &units) else { return };
        host.write(
            "/etc/systemd/system/app.service.d/more.conf",
            "[Install]\nAlso=app-two.service",
        );
        host.assert_unchanged("service.disabled name: app");
        assert_switches(&host, "enabled", "app", "etc/app-two etc/one");
        host.sh("systemctl disable one");
        assert_switches(&host, "enabled", "app", "etc/app-two etc/one");
        assert_switches(&host, "disabled", "app", "");
        host.sh("systemctl enable one");
        assert_switches(&host, "disabled", "app", "");
        assert_switches(&host, "enabled", "app-t@a", "etc/app-t-part@a");
        assert_switches(&host, "disabled", "app-t@a", "");
    }
}

#[test]
fn templates_and_their_instances_are_enabled_and_disabled() {
    let units = [("t@", WANTED), ("d@", &format!("{WANTED}\nDefaultInstance=x"))];
    let Some(host) = with_units(Sandbox::booted(), &units) else { return };
    host.assert_unchanged("service.disabled name: t@");
    assert_fails_in_both_modes(&host, "service.enabled name: t@", "name an instance");
    assert_fails_in_both_modes(&host, "service.running name: t@", "name an instance");
    assert_switches(&host, "enabled", "t@a", "etc/t@a");
    assert_switches(&host, "enabled", "t@b.service", "etc/t@a etc/t@b");
    assert_switches(&host, "disabled", "t@a", "etc/t@b");
    host.sh("systemctl enable --runtime t@c");
    assert_switches(&host, "disabled", "t@", "");
    assert_switches(&host, "enabled", "d@y", "etc/d@y");
    assert_switches(&host, "enabled", "d@", "etc/d@x etc/d@y");
    assert_switches(&host, "disabled", "d@.service", "");
}

#[test]
fn aliases_and_linked_units_are_switched_and_keep_their_names() {
    let units =
        [("app", &*format!("{WANTED}\nAlias=nick.service")), ("t@", WANTED), ("far", WANTED)];
    for root in [Sandbox::booted, Sandbox::new] {
        let Some(host) = with_units(root(), &units) else { return };
        host.sh("cd /lib/systemd/system; ln -s t@.service u@.service; mv far.service /opt
            ln -s $PWD/app.service /etc/systemd/system/mine.service; systemctl link /opt/far.service");
        for (name, link) in [("mine", "app"), ("app", "app"), ("u@a", "t@a"), ("far", "far")] {
            assert_switches(&host, "enabled", name, &format!("etc/{link}"));
            assert_switches(&host, "disabled", name, "");
        }
        host.sh(
            "cd /etc/systemd/system; [ -e mine.service -a -e far.service -a ! -L nick.service ]
            systemctl enable app; rm multi-user.target.wants/app.service",
        );
        assert_switches(&host, "enabled", "nick", "etc/app");
        assert_switches(&host, "disabled", "nick", "");
    }
}

#[test]
fn runtime_only_unit_states_are_detected() {
    let Some(host) = with_units(Sandbox::booted(), &[("app", WANTED), ("t@", WANTED)]) else {
        return;
    };
    host.sh("systemctl enable --runtime app");
    assert_switches(&host, "enabled", "app", "etc/app run/app");
    assert_switches(&host, "disabled", "app", "");

    host.sh("systemctl enable app; systemctl mask --runtime app t@");
    host.assert_answers(&[
        ("service.masked app", json!(true)),
        ("service.masked app runtime=True", json!(true)),
        ("service.masked app runtime=False", json!(false)),
    ]);
    assert_switches(&host, "disabled", "app", "");
    assert_fails_in_both_modes(&host, "service.enabled name: app", "is masked");
    assert_fails_in_both_modes(&host, "service.running name: app", "is masked");
    assert_fails_in_both_modes(&host, "service.running name: t@a, unmask: true", "t@.service");
    for (masks, how) in [("", "unmask"), ("", "unmask_runtime"), ("systemctl mask app", "unmask")] {
        host.sh(&format!("systemctl stop app; systemctl mask --runtime app; {masks}"));
        let state = format!("service.running name: app, enable: true, {how}: true");
        host.assert_converges(
            &state,
            json!({"app": true}),
            "systemctl is-active app; systemctl is-enabled app",
        );
    }
    host.assert_answers(&[
        ("service.mask app runtime=True", json!(true)),
        ("service.masked app runtime=True", json!(true)),
        ("service.unmask app", json!(true)),
        ("service.masked app", json!(false)),
    ]);
}

#[test]
fn a_unit_that_cannot_be_switched_fails_unless_already_in_the_desired_state() {
    let units = [("static", ""), ("pulled", ""), ("masked", WANTED), ("bad", "[Unclosed")];
    let Some(host) = with_units(Sandbox::booted(), &units) else { return };
    let generator = "#!/bin/sh\ncd $1; cp /lib/systemd/system/static.service made.service
        mkdir multi-user.target.wants; ln -s ../made.service multi-user.target.wants\n";
    host.write("/etc/systemd/system-generators/make", generator);
    host.sh("chmod +x /etc/systemd/system-generators/make; cd /lib/systemd/system
        mkdir multi-user.target.wants; ln -s ../pulled.service multi-user.target.wants
        systemctl mask masked; systemd-run --unit=passing sleep infinity");
    for name in ["static", "pulled", "made"] {
        host.assert_unchanged(&format!("service.enabled name: {name}"));
    }
    for name in ["static", "masked", "passing", "nothing"] {
        host.assert_unchanged(&format!("service.disabled name: {name}"));
    }
    for (state, message) in [
        ("service.disabled name: pulled", "mask the unit instead"),
        ("service.disabled name: made", "mask the unit instead"),
        ("service.disabled name: bad", "cannot use bad.service"),
        ("service.enabled name: bad", "cannot use bad.service"),
        ("service.enabled name: masked", "is masked"),
        ("service.enabled name: passing", "is transient"),
    ] {
        assert_fails_in_both_modes(&host, state, message);
    }
    host.sh("systemctl add-wants multi-user.target static");
    host.assert_converges(
        "service.disabled name: static",
        json!({"static": true}),
        "! ls /etc/systemd/system/*.wants/*",
    );
}

#[test]
fn a_sysv_script_is_enabled_and_disabled() {
    let Some(host) = Host::on(Sandbox::booted()) else { return };
    let header = "# Provides: old\n# Default-Start: 2 3 4 5\n# Default-Stop: 0 1 6";
    host.write(
        "/etc/init.d/old",
        &format!("#!/bin/sh\n### BEGIN INIT INFO\n{header}\n### END INIT INFO\n"),
    );
    host.sh("chmod +x /etc/init.d/old");
    host.assert_converges("service.enabled name: old", json!({"old": true}), "ls /etc/rc5.d/S*old");
    host.assert_converges(
        "service.disabled name: old",
        json!({"old": true}),
        "ls /etc/rc5.d/K*old",
    );
}

#[test]
fn a_unit_with_links_of_its_own_and_its_also_unit_can_have_opposite_states() {
    let units = [("app", &*format!("{WANTED}\nAlso=part.service")), ("part", WANTED)];
    let Some(host) = with_units(Sandbox::new(), &units) else { return };
    assert_switches(&host, "enabled", "app", "etc/app etc/part");
    assert_switches(&host, "disabled", "part", "etc/app");
    host.assert_unchanged("service.enabled name: app");
    host.sh("systemctl enable part");
    assert_switches(&host, "disabled", "app", "");
    assert_switches(&host, "enabled", "part", "etc/part");
    host.assert_unchanged("service.disabled name: app");
}

#[test]
fn an_enabled_unit_gets_the_links_that_its_install_section_gains() {
    let Some(host) = with_units(Sandbox::new(), &[("app", WANTED)]) else { return };
    host.sh("systemctl enable app");
    for (install, link) in [
        ("WantedBy=graphical.target", "graphical.target.wants/app.service"),
        ("RequiredBy=graphical.target", "graphical.target.requires/app.service"),
        ("Alias=nick.service", "nick.service"),
    ] {
        host.sh(&format!("sed -i '$c {install}' /lib/systemd/system/app.service"));
        let proof = format!("[ -e /etc/systemd/system/{link} ]");
        host.assert_converges("service.enabled name: app", json!({"app": true}), &proof);
    }
}

#[test]
fn the_links_of_a_deleted_unit_are_removed() {
    let units = [("a", WANTED), ("b", WANTED), ("c", WANTED)];
    let Some(host) = with_units(Sandbox::booted(), &units) else { return };
    host.sh("systemctl enable a b c; systemctl start a; rm /lib/systemd/system/[abc].service");
    for name in ["a", "b"] {
        let state = format!("service.dead name: {name}, enable: false");
        let done = host.apply(&state, false);
        assert!(done["result"] == true && done["changes"] == json!({name: true}), "{done:#}");
        assert_eq!(host.apply(&state, false)["changes"], json!({}));
    }
    host.assert_answers(&[("service.enabled c", json!(false))]);
    assert_switches(&host, "disabled", "c", "");
}
