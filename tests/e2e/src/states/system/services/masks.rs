//! `service.masked` and `service.unmasked`, and the lists of services.

use brine_harness::Sandbox;
use serde_json::json;

use super::with_unit;

#[test]
fn a_service_is_masked_unmasked_and_listed() {
    let Some(host) = with_unit(Sandbox::booted()) else { return };
    host.assert_fails("service.masked name: app", "already exists");
    host.sh("mv /etc/systemd/system/app.service /lib/systemd/system");
    for (state, key, new, then) in [
        ("masked name: app", "masked", true, "masked"),
        ("masked name: app, runtime: true", "runtime masked", true, "masked"),
        ("unmasked name: app", "masked", false, "masked-runtime"),
        ("unmasked name: app, runtime: true", "runtime masked", false, "disabled"),
    ] {
        let proof = format!(r#"[ "$(systemctl is-enabled app)" = {then} ]"#);
        host.assert_converges(
            &format!("service.{state}"),
            json!({key: {"old": !new, "new": new}}),
            &proof,
        );
    }
    let lists =
        |function: &str| host.answer(&[function]).as_array().unwrap().contains(&json!("app"));
    let all = ["service.get_running", "service.get_enabled", "service.get_disabled"];
    assert_eq!(all.map(lists), [false, false, true]);
    host.sh("systemctl mask app");
    host.assert_converges(
        "service.enabled name: app, unmask: true",
        json!({"app": true}),
        "systemctl is-enabled app",
    );
    let state = "service.running name: app, enable: 'True', restart: true, sig: sleep";
    let done = host.assert_converges(state, json!({"app": true}), "systemctl is-active app");
    assert_eq!(done["warnings"].as_array().unwrap().len(), 2);
    assert_eq!(all.map(lists), [true, true, false]);
    host.sh("systemctl mask app");
    host.assert_answers(&[
        ("service.restart app unmask=True", json!(true)),
        ("service.show app", json!({"ActiveState": "active", "ExecStart": {"path": "/bin/sleep"}})),
    ]);
}
