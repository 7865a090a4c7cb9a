//! Jobs: every target is accounted for, and none runs twice.

use brine_tests::harness::Fleet;
use serde_json::json;

#[test]
fn a_job_runs_on_minions_and_resources_alike_and_is_kept() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let _minion = fleet.minion("a", &[&master], json!({"dummy_resource_count": 2}));
    master.wait_for_count(json!({"dummy": 2}));
    let returns = json!({"a": true, "dummy-0000001": true, "dummy-0000002": true});
    assert_eq!(master.job(&["*", "test.ping"]), returns);
    let jobs = master.answer(&["jobs.list_jobs"]);
    let jid = jobs.as_object().unwrap().keys().next().unwrap();
    assert_eq!(master.answer(&["jobs.lookup_jid", jid]), returns);
}
