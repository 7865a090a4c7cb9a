//! `service.*`, under a real systemd.

mod boot;
mod masks;

use brine_harness::Sandbox;
use serde_json::{Value, json};

use super::{Host, declare};

/// A unit that records each start, reload and stop in `/tmp/log`.
const UNIT: &str = "[Service]
ExecStartPre=/bin/sh -c 'echo start$WORD >> /tmp/log'
ExecStart=/bin/sleep infinity
ExecReload=/bin/sh -c 'echo reload >> /tmp/log'
ExecStop=/bin/sh -c 'echo stop >> /tmp/log'
[Install]
WantedBy=multi-user.target
";

fn with_unit(root: Option<Sandbox>) -> Option<Host> {
    Host::on(root).inspect(|host| host.write("/etc/systemd/system/app.service", UNIT))
}

#[test]
fn services_are_started_stopped_enabled_and_disabled() {
    let Some(host) = with_unit(Sandbox::booted()) else { return };
    for (state, change, then) in [
        ("service.running name: app", true, "active disabled"),
        ("service.running name: app, enable: true", true, "active enabled"),
        ("service.disabled name: app", true, "active disabled"),
        ("service.dead name: app", false, "inactive disabled"),
        ("service.enabled name: app", true, "inactive enabled"),
        ("service.dead name: app, enable: false", true, "inactive disabled"),
    ] {
        let now = "$(systemctl is-active app) $(systemctl is-enabled app)";
        host.assert_converges(state, json!({"app": change}), &format!(r#"[ "{now}" = "{then}" ]"#));
    }
    host.sh("cd /etc/systemd/system; mv app.service /lib/systemd/system; systemctl mask app");
    host.assert_fails("service.running name: app", "masked");
    let unmasks = "service.running name: app, unmask: true";
    host.assert_converges(unmasks, json!({"app": true}), "systemctl is-active app");
    host.assert_answers(&[
        ("service.status app", json!(true)),
        ("service.stop app", json!(true)),
        ("service.status ap[p]", json!({"app": false})),
        ("service.enable app", json!(true)),
        ("service.enabled app", json!(true)),
        ("service.available app", json!(true)),
        ("service.available nothing", json!(false)),
        ("service.status nothing", json!(false)),
        ("service.systemctl_reload", json!(true)),
    ]);
    host.call(&["service.reload", "app"]).fails(1, "not active");

    host.assert_all_fail(&[
        ("service.running name: nothing", "is not available"),
        ("service.running name: --all", "not the name of a service"),
        ("service.dead name: 'ap*'", "not the name of a service"),
        ("service.running name: app, enabled: true", "`enabled`"),
    ]);
    assert_eq!(host.apply("service.running name: nothing", true)["result"], Value::Null);
    assert_eq!(host.apply("service.dead name: nothing", false)["result"], true);
    host.write("/etc/systemd/system/broken.service", "[Service]\nType=exec\nExecStart=/nothing\n");
    host.assert_fails("service.running name: broken", "was not started");
}

#[test]
fn a_watched_change_restarts_or_reloads_a_service_with_its_new_definition() {
    let Some(host) = with_unit(Sandbox::booted()) else { return };
    let watching = |change: &str, how: &str, test| {
        let cause = declare("cause", &format!("cmd.run name: '{change}'"));
        let service = declare("app", &format!("service.running watch: [cmd: cause], {how}"));
        host.sh(": > /tmp/log");
        let result = host.apply_tree(&(cause + &service), test)["result"].take();
        (result, host.sh("echo $(cat /tmp/log)"))
    };
    host.write("/tmp/word.conf", "[Service]\nEnvironment=WORD=-anew\n");
    let drop_in = "install -D /tmp/word.conf /etc/systemd/system/app.service.d/word.conf";
    for (change, how, log) in [
        ("true", "", "start"),
        ("true", "", "stop start"),
        ("true", "reload: true", "reload"),
        ("true", "full_restart: true", "stop start"),
        (drop_in, "", "stop start-anew"),
    ] {
        assert_eq!(watching(change, how, true), (Value::Null, String::new()), "{how}");
        assert_eq!(watching(change, how, false), (json!(true), log.into()), "{how}");
    }
}

/// Applies a state for `name` that watches the script `change`, and returns its result and the log.
fn after_change(host: &Host, change: &str, name: &str, how: &str) -> (Value, String) {
    host.write("/tmp/change", change);
    let cause = declare("cause", "cmd.run name: sh -e /tmp/change");
    let service =
        declare("it", &format!("service.running name: {name}, watch: [cmd: cause], {how}"));
    host.sh(": > /tmp/log");
    let result = host.apply_tree(&(cause + &service), false)["result"].take();
    (result, host.sh("echo $(cat /tmp/log)"))
}

#[test]
fn a_restart_uses_the_unit_files_on_disk_wherever_they_have_changed() {
    let Some(host) = Host::on(Sandbox::booted()) else { return };
    for name in ["app", "app-t@", "app-other"] {
        host.write(&format!("/lib/systemd/system/{name}.service"), UNIT);
    }
    host.write("/opt/linked.service", UNIT);
    host.sh("ln -s app-other.service /lib/systemd/system/nick.service
        systemctl link /opt/linked.service; systemctl start app app-t@a app-other linked");
    for (word, (name, file)) in [
        ("app", "/run/systemd/system/app.service"),
        ("app", "/etc/systemd/system/app.service"),
        ("app", "/etc/systemd/system/app.service"),
        ("app", "/run/systemd/system/app.service.d/1.conf"),
        ("app", "/etc/systemd/system/app.service.d/1.conf"),
        ("app-t@a", "/etc/systemd/system/app-t@.service"),
        ("app-t@a", "/etc/systemd/system/app-t@.service.d/1.conf"),
        ("app-other", "/etc/systemd/system/nick.service.d/1.conf"),
        ("nick", "/etc/systemd/system/app-.service.d/2.conf"),
        ("linked", "/opt/linked.service"),
        ("linked", "/etc/systemd/system/service.d/3.conf"),
    ]
    .into_iter()
    .enumerate()
    {
        let base = if file.ends_with(".conf") { "" } else { UNIT };
        host.write("/tmp/new", &format!("{base}[Service]\nEnvironment=WORD={word}\n"));
        // Files from a package also have modification times older than their installation.
        let change = format!("touch -d 2001-01-01 /tmp/new; install -pDm644 /tmp/new {file}");
        let expected = (json!(true), format!("stop start{word}"));
        assert_eq!(after_change(&host, &change, name, ""), expected, "{file}");
    }
}

#[test]
fn systemd_reloads_only_after_a_change_also_without_the_marker_of_version_250() {
    let Some(host) = with_unit(Sandbox::booted()) else { return };
    let generator = "/etc/systemd/system-generators/count";
    host.write(generator, "#!/bin/sh\necho >> /run/reloads; touch $1/output\n");
    host.sh(&format!("chmod +x {generator}; systemctl daemon-reload"));
    let reloads_after = |script: &str| {
        host.sh(&format!(": > /run/reloads; {script}"));
        host.answer(&["service.restart", "app"]);
        host.sh("wc -l < /run/reloads")
    };
    assert_eq!(reloads_after("true"), "0");
    let older = "rm -f /run/systemd/systemd-units-load";
    assert_eq!(reloads_after(older), "0");
    assert_eq!(reloads_after(&format!("{older}; mkdir /etc/systemd/system/app.service.d")), "1");
}

#[test]
fn a_watched_change_restarts_a_service_that_the_same_state_enables() {
    let Some(host) = with_unit(Sandbox::booted()) else { return };
    host.sh("systemctl start app");
    assert_eq!(
        after_change(&host, "true", "app", "enable: true"),
        (json!(true), "stop start".into())
    );
    host.sh("systemctl is-enabled app; systemd-run --unit=passing sleep infinity");
    let invocation = || host.sh("systemctl show -p InvocationID passing");
    let before = invocation();
    assert_eq!(after_change(&host, "true", "passing", "enable: true").0, false);
    assert_ne!(invocation(), before);
}

#[test]
fn a_host_without_a_running_systemd_says_so() {
    let Some(host) = with_unit(Sandbox::new()) else { return };
    host.assert_converges(
        "service.enabled name: app",
        json!({"app": true}),
        "systemctl is-enabled app",
    );
    let offline = host.apply("service.running name: app", false);
    assert!(offline["result"] == true && offline["warnings"].is_array(), "{offline:#}");
    host.call(&["service.status", "app"]).fails(1, "was not booted with it");
    host.sh("rm $(command -v systemctl) /etc/debian_version");
    host.assert_all_fail(&[
        ("service.running name: app", "only with systemd"),
        ("pkg.installed name: vim", "only with apt"),
    ]);
}

#[test]
fn a_restart_notices_a_symlink_in_a_units_path_rolled_back_to_an_older_release() {
    let Some(host) = Host::on(Sandbox::booted()) else { return };
    for release in ["1", "2"] {
        let word = format!("[Service]\nEnvironment=WORD={release}\n");
        host.write(&format!("/opt/{release}/app.service"), &format!("{UNIT}{word}"));
        host.write(&format!("/opt/{release}/drop-ins/word.conf"), &word);
    }
    host.write("/etc/systemd/system/app-b.service", UNIT);
    host.sh("ln -s 2 /opt/current; cd /etc/systemd/system; ln -s /opt/current/app.service
        ln -s /opt/current/drop-ins app-.service.d");
    for name in ["app", "app-b"] {
        host.sh(&format!(
            "ln -sfn 2 /opt/current; systemctl daemon-reload; systemctl start {name}"
        ));
        let done = after_change(&host, "ln -sfn 1 /opt/current", name, "");
        assert_eq!(done, (json!(true), "stop start1".into()), "{name}");
    }
}
