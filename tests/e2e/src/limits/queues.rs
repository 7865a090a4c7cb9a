//! Limits on pending keys, and on the events and returns queued for a master.

use brine_wire::minion::jobs::Jid;

use super::*;
use crate::events::{logged, send};
use crate::keys::{lists, pending_minion};

#[test]
fn a_key_over_the_pending_limit_is_refused_and_the_limit_is_named() {
    let fleet = Fleet::with_memory_cap(CAP);
    let master = fleet.master("m1", json!({"auto_accept": false, "max_pending_keys": 1}));
    let _first = pending_minion(&fleet, "first", &master);
    let mut second = fleet.prepare_minion("second", &[&master], json!({}));
    second.start();
    second.wait_for_log("max_pending_keys");
    master.key(&["-y", "-A"]).ok();
    wait_until("room", || lists(&master) == json!([["first"], ["second"], [], []]));
}

#[test]
fn a_full_outbox_refuses_or_drops_and_reports_it_to_the_caller_and_the_master() {
    let fleet = Fleet::with_memory_cap(CAP);
    let [mut m1, mut m2] = ["m1", "m2"].map(|id| fleet.prepare_master(id, json!({})));
    let minion = fleet.prepare_minion("a", &[&m1, &m2], json!({"event_outbox_max_bytes": 16_000}));
    let large = format!("text={}", "x".repeat(10_000));
    send(&minion, "1", &[&large]).fails(1, "it is queued");
    send(&minion, "refused", &[&large]).fails(1, "raise event_outbox_max_bytes");
    m1.start();
    send(&minion, "2", &[]).ok();
    assert!(send(&minion, "3", &[&large]).ok().stderr.contains("the outbox is full"));
    m2.start();
    send(&minion, "4", &[]).ok();
    assert_eq!(logged(&m1), ["1", "2", "3", "4"]);
    assert_eq!(logged(&m2), ["2", "3", "4"]);
    assert_eq!(m2.events("brine/outbox/a/gap")[0].1["count"], 1);
}

#[test]
fn an_event_that_expires_is_reported_on_both_sides() {
    let fleet = Fleet::with_memory_cap(CAP);
    let mut master = fleet.prepare_master("m1", json!({}));
    let mut minion = fleet.prepare_minion("a", &[&master], json!({}));
    send(&minion, "old", &[]).fails(1, "it is queued");
    minion.configure(json!({"event_outbox_max_age": 0.1}));
    wait_until("the event to expire", || {
        minion.call(&["status.masters"]).ok().stderr.contains("event_outbox_max_age")
    });
    minion.configure(json!({"event_outbox_max_age": null}));
    master.start();
    send(&minion, "new", &[]).ok();
    assert_eq!(logged(&master), ["new"]);
    assert_eq!(master.events("brine/outbox/a/gap")[0].1["count"], 1);
}

#[test]
fn a_return_that_does_not_fit_the_queue_is_replaced_by_an_error() {
    let fleet = Fleet::with_memory_cap(CAP);
    let master = fleet.master("m1", json!({}));
    let _minion = fleet.minion("a", &[&master], json!({"return_queue_max_bytes": 100_000}));
    master.brine(&["a", "test.echo", &"x".repeat(99_999)]).fails(1, "raise return_queue_max_bytes");
    let text = "x".repeat(99_000);
    assert_eq!(master.job(&["a", "test.echo", &text]), json!({"a": text}));
}

#[test]
fn a_return_that_expires_is_reported_on_both_sides() {
    let fleet = Fleet::with_memory_cap(CAP);
    let mut master = fleet.master("m1", json!({}));
    let minion = fleet.minion("a", &[&master], json!({"return_queue_max_age": 0.5}));
    let (started, go) = (fleet.dir().join("started"), fleet.dir().join("go"));
    let command =
        format!("touch {started:?}; while [ -e {started:?} -a ! -e {go:?} ]; do sleep 0.05; done");
    master.brine(&["--async", "a", "cmd.run", &command]).ok();
    wait_until("the job to start", || started.exists());
    master.kill();
    fleet.write("go", "");
    let line = minion.wait_for_log("return_queue_max_age");
    let jid = line.split(' ').find(|word| word.parse::<Jid>().is_ok()).unwrap();
    master.start();
    wait_until("the loss to be told", || {
        master
            .run(&["jobs.lookup_jid", jid, "missing=True"])
            .stdout
            .contains("return_queue_max_age")
    });
}
