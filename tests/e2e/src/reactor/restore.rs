//! A watched file is edited, the beacon fires, and `state.apply` restores it exactly once.

use std::fs;

use brine_harness::{Fleet, Master, wait_until};
use serde_json::{Value, json};

use super::logged;

const RULE: &str = "
restore:
  local.state.apply:
    - tgt: {{ data['id'] }}
    - args:
      - mods: motd
      - pillar: {path: {{ data['path'] }}}
";

/// The last state counts the runs.
const STATE: &str = "
{{ pillar['path'] }}:
  file.managed:
    - source: salt://motd
{% do salt['cmd.shell']('echo run >> ' ~ pillar['path'] ~ '.runs') %}
";

fn settings(fleet: &Fleet) -> Value {
    fs::create_dir(fleet.dir().join("srv")).unwrap();
    for (name, text) in [("restore.sls", RULE), ("motd.sls", STATE), ("motd", "welcome\n")] {
        fleet.write(&format!("srv/{name}"), text);
    }
    json!({
        "file_roots": {"base": [fleet.dir().join("srv")]},
        "reactor": [{"salt/beacon/*/inotify/*/motd": ["salt://restore.sls"]}],
    })
}

fn assert_restored_once_per_edit(fleet: &Fleet, masters: &[Master]) {
    let (motd, runs) = (fleet.write("motd", "welcome\n"), fleet.write("motd.runs", ""));
    let sentinel = fleet.write("sentinel", "");
    let files = json!({motd.to_str().unwrap(): {}, sentinel.to_str().unwrap(): {}});
    let inotify = json!([{"files": files}, {"disable_during_state_run": true}]);
    let _minion =
        fleet.minion("a", &Vec::from_iter(masters), json!({"beacons": {"inotify": inotify}}));
    // This event shows that the beacon is watching, and that all earlier events have arrived.
    let pass_sentinel = || {
        let count = || masters[0].events("salt/beacon/*/sentinel").len();
        let before = count();
        wait_until("the sentinel's event", || {
            fleet.write("sentinel", "");
            count() > before
        });
    };

    // Each member logs the returns of every member's jobs.
    let jobs = if masters[0].setting("cluster_id").is_null() { 1 } else { masters.len() };
    for edit in 1..=2 {
        pass_sentinel();
        fleet.write("motd", "defaced\n");
        let returns = masters
            .iter()
            .map(|it| logged(it, "salt/job/*/ret/a", edit * jobs).remove(edit * jobs - 1));
        let returns = Vec::from_iter(returns.map(|mut event| event["return"].take()));
        assert!(returns[0].to_string().contains("-defaced"), "{}", returns[0]);
        assert!(returns.iter().all(|it| *it == returns[0]), "{returns:?}");
        assert_eq!(fs::read_to_string(&motd).unwrap(), "welcome\n");
    }
    pass_sentinel();
    assert_eq!(masters[0].events("salt/beacon/*/motd").len(), 2);
    assert_eq!(fs::read_to_string(runs).unwrap(), "run\nrun\n");
}

#[test]
fn with_one_master() {
    let fleet = Fleet::new();
    assert_restored_once_per_edit(&fleet, &[fleet.master("m1", settings(&fleet))]);
}

#[test]
fn with_two_independent_masters() {
    let fleet = Fleet::new();
    let settings = settings(&fleet);
    assert_restored_once_per_edit(
        &fleet,
        &["m1", "m2"].map(|id| fleet.master(id, settings.clone())),
    );
}

#[test]
fn with_a_cluster_of_three() {
    let fleet = Fleet::new();
    assert_restored_once_per_edit(&fleet, &fleet.cluster::<3>(settings(&fleet)));
}
