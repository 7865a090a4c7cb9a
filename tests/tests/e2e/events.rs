//! Events: once to each master, whatever fails.

use brine_tests::harness::Fleet;
use serde_json::json;

#[test]
fn a_call_and_a_job_each_put_one_event_in_the_log() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let minion = fleet.minion("a", &[&master], json!({}));
    assert_eq!(minion.answer(&["event.send", "app/call", "n=1"]), true);
    assert_eq!(master.job(&["a", "event.send", "app/job", "n=2"]), json!({"a": true}));
    let data: Vec<_> =
        master.events("app/*").into_iter().map(|(_, it)| it["data"].clone()).collect();
    assert_eq!(data, [json!({"n": 1}), json!({"n": 2})]);
}
