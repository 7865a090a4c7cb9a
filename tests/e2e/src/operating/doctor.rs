//! `brine-call doctor`

use std::net::TcpListener;

use super::*;

/// Each failing check, with its finding and its remedy.
fn failures(minion: &Minion) -> Vec<String> {
    let outcome = minion.call(&["--out=json", "--timeout=3", "doctor"]);
    let all = outcome.json()["local"].take();
    let findings = all.as_object().unwrap().values().flat_map(|it| it.as_array().unwrap());
    let failed = findings.filter(|it| it["ok"] == false);
    let failed =
        Vec::from_iter(failed.map(|it| format!("{} {} {}", it["check"], it["found"], it["mend"])));
    assert_eq!(outcome.code, i32::from(!failed.is_empty()), "{outcome:#?}");
    failed
}

#[track_caller]
fn wait_for_failures(minion: &Minion, expected: &[(&str, &str)]) {
    wait_until(&format!("the doctor to find {expected:?}"), || {
        let found = failures(minion);
        let fits = |(it, (check, text)): (&String, &(&str, &str))| {
            it.starts_with(&format!("{check:?}")) && it.contains(text)
        };
        found.len() == expected.len() && found.iter().zip(expected).all(fits)
    });
}

#[test]
fn the_doctor_guides_a_minion_from_unconfigured_to_healthy() {
    let fleet = Fleet::new();
    let mut master = fleet.prepare_master("m1", json!({"auto_accept": false}));
    let mut minion = fleet.prepare_minion("web", &[&master], vms(&fleet, 2));
    wait_for_failures(&minion, &[("service", "systemctl start"), ("port", "start brine-master")]);
    minion.start();
    minion.call(&["event.send", "app/x"]).fails(1, "queued");
    wait_for_failures(&minion, &[("port", "refused"), ("outbox", "1 events wait")]);
    master.start();
    wait_for_failures(&minion, &[("key", "brine-key -a web"), ("outbox", "")]);
    master.key(&["-y", "-a", "web"]).ok();
    master.wait_for_count(json!({"vm": 2}));
    wait_for_failures(&minion, &[]);
    minion.call(&["doctor"]).fails(0, "2 are registered");

    fleet.write("vms.jsonl", "{\"id\": \"a\"}\n{\n");
    wait_for_failures(&minion, &[("source vm", "vms.jsonl")]);
    minion.call(&["doctor"]).fails(1, "FAILED").fails(1, "-> correct that");
}

#[test]
fn the_doctor_checks_each_master_separately() {
    let fleet = Fleet::new();
    let [good, mut replaced] = ["m1", "m2"].map(|id| fleet.master(id, json!({})));
    let mut minion = fleet.minion("web", &[&good, &replaced], json!({}));
    minion.stop();
    replaced.stop();
    std::fs::remove_dir_all(replaced.pki_dir()).unwrap();
    replaced.start();
    let mute = fleet.free_address();
    let _listener = TcpListener::bind(mute).unwrap();
    minion.configure(json!({"master": [good.address(), replaced.address(), mute]}));
    let found = failures(&minion);
    let found = Vec::from_iter(found.iter().filter(|it| !it.starts_with("\"outbox")));
    assert_eq!(found.len(), 3, "{found:#?}");
    assert!(
        found[1].contains("brine-key -f master.pub") && found[2].contains("salt-master"),
        "{found:#?}"
    );
}
