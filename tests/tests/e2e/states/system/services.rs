//! `service.*`, under a real systemd.

use brine_tests::harness::Throwaway;
use serde_json::{Value, json};

use super::{Host, declare};

/// It notes each start, reload and stop in `/tmp/log`.
const UNIT: &str = "[Service]
ExecStartPre=/bin/sh -c 'echo start$WORD >> /tmp/log'
ExecStart=/bin/sleep infinity
ExecReload=/bin/sh -c 'echo reload >> /tmp/log'
ExecStop=/bin/sh -c 'echo stop >> /tmp/log'
[Install]
WantedBy=multi-user.target
";

fn with_unit(root: Option<Throwaway>) -> Option<Host> {
    Host::on(root).inspect(|host| host.write("/etc/systemd/system/app.service", UNIT))
}

#[test]
fn services_are_started_stopped_enabled_and_disabled() {
    let Some(host) = with_unit(Throwaway::booted()) else { return };
    for (state, change, then) in [
        ("service.running name: app", true, "active disabled"),
        ("service.running name: app, enable: true", true, "active enabled"),
        ("service.disabled name: app", true, "active disabled"),
        ("service.dead name: app", false, "inactive disabled"),
        ("service.enabled name: app", true, "inactive enabled"),
        ("service.dead name: app, enable: false", true, "inactive disabled"),
    ] {
        let now = "$(systemctl is-active app) $(systemctl is-enabled app)";
        host.converges(state, json!({"app": change}), &format!(r#"[ "{now}" = "{then}" ]"#));
    }
    host.sh("cd /etc/systemd/system; mv app.service /lib/systemd/system; systemctl mask app");
    host.fails("service.running name: app", "masked");
    let unmasks = "service.running name: app, unmask: true";
    host.converges(unmasks, json!({"app": true}), "systemctl is-active app");
    host.answers(&[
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

    host.refuses(&[
        ("service.running name: nothing", "is not available"),
        ("service.running name: --all", "not the name of a service"),
        ("service.dead name: 'ap*'", "not the name of a service"),
        ("service.running name: app, sig: sleep", "`sig`"),
    ]);
    assert_eq!(host.apply("service.running name: nothing", true)["result"], Value::Null);
    assert_eq!(host.apply("service.dead name: nothing", false)["result"], true);
    host.write("/etc/systemd/system/broken.service", "[Service]\nType=exec\nExecStart=/nothing\n");
    host.fails("service.running name: broken", "was not started");
}

#[test]
fn what_a_service_watches_restarts_or_reloads_it_with_its_new_definition() {
    let Some(host) = with_unit(Throwaway::booted()) else { return };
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

#[test]
fn a_host_without_a_running_systemd_says_so() {
    let Some(host) = with_unit(Throwaway::new()) else { return };
    host.converges("service.enabled name: app", json!({"app": true}), "systemctl is-enabled app");
    let offline = host.apply("service.running name: app", false);
    assert!(offline["result"] == true && offline["warnings"].is_array(), "{offline:#}");
    host.call(&["service.status", "app"]).fails(1, "was not booted with it");
    host.sh("rm $(command -v systemctl) /etc/debian_version");
    host.refuses(&[
        ("service.running name: app", "only with systemd"),
        ("pkg.installed name: vim", "only with apt"),
    ]);
}
