//! Reactions that start a batch.

use brine_harness::Fleet;
use serde_json::json;

use super::{Runs, logged, rules, send};

#[test]
fn one_member_starts_a_rules_batch_and_a_wrong_size_is_reported() {
    let fleet = Fleet::new();
    let runs = Runs::new(&fleet);
    let file = runs.0.display();
    let rule = format!(
        "restart:
  local.cmd.run:
    - tgt: '*'
    - batch: {{{{ data.data.n }}}}
    - failhard: True
    - arg: ['echo + >>{file}; sleep 0.2; echo - >>{file}; test $(wc -l <{file}) -lt 4']
"
    );
    let masters = fleet.cluster::<3>(rules(&fleet, &[("app/*", &rule)]));
    let minions = ["a", "b", "c"].map(|id| fleet.minion(id, &masters.each_ref(), json!({})));
    send(&minions[0], "app/x", 0);
    let error = logged(&masters[0], "brine/reactor/error", 1).remove(0);
    assert!(error.to_string().contains("`batch`: write a number of targets"), "{error}");

    send(&minions[0], "app/x", 1);
    let jid = logged(&masters[0], "salt/job/*/new", 1).remove(0)["jid"].take();
    let states = json!({"a": "returned", "b": "returned", "c": "expired"});
    for master in &masters {
        master.wait_for_answer(&["jobs.list_job", jid.as_str().unwrap()], |it| {
            it["States"] == states
        });
        assert_eq!(master.events("salt/job/*/new").len(), 1);
    }
    assert_eq!(runs.lines(), ["+", "-", "+", "-"]);
}
