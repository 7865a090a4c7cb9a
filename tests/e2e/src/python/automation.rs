//! Custom code in beacons, the schedule and the mine, and the restrictions on it.

use brine_harness::{Site, wait_for, wait_until};
use serde_json::json;

use super::restart;

const BEACON: &str = "
def validate(config):
    return config[0].get('word') == 'hi', 'the word must be hi'

def beacon(config):
    __context__['polls'] = __context__.get('polls', 0) + 1
    return [{'tag': 'third', 'word': config[0]['word']}] if __context__['polls'] == 3 else []

def close(config):
    open('@ROOT@/closed', 'w').close()
";

const MODULE: &str = "
def mark(name):
    open('@ROOT@/' + name, 'w').close()
    return name

def run(command):
    return __salt__['cmd.run'](command)

def job(**kwargs):
    return {'result': False, 'function': kwargs['__pub_fun']}
";

#[test]
fn entries_that_name_custom_code_start_once_it_is_synced() {
    let mut site = Site::with_master();
    site.set_files(&[("_beacons/counter.py", BEACON), ("_modules/own.py", MODULE)]);
    let mut pillar = json!({
        "beacons": {"counter": [{"word": "hi"}, {"interval": 0.05}]},
        "mine_functions": {"own.mark": ["mined"]}, "cmd_blacklist_glob": ["rm *"],
    });
    site.set_pillar(&pillar);
    site.minion.configure(json!({
        "schedule": {"marking": {"function": "own.mark", "args": ["scheduled"], "seconds": 1}},
        "beacons": {"refused": [{"word": "no"}, {"beacon_module": "counter"}, {"interval": 0.05}]},
    }));
    restart(&mut site);
    let master = site.master.as_ref().unwrap();
    let ask = |call: &[&str]| master.job(&[&[Site::ID], call].concat())[Site::ID].take();
    assert!(ask(&["beacons.list"]).to_string().contains("no beacon `counter`"));
    ask(&["saltutil.sync_all"]);

    let (tag, body) = wait_for("the event", || master.events("salt/beacon/*").pop());
    assert_eq!(
        (tag, &body["word"]),
        (format!("salt/beacon/{}/counter/third", Site::ID), &json!("hi"))
    );
    wait_until("the refusal", || {
        ask(&["beacons.list"]).to_string().contains("the word must be hi")
    });
    assert!(ask(&["beacons.list_available"]).to_string().contains("- counter"));
    wait_until("the scheduled job", || site.read("scheduled").is_some());
    ask(&["mine.update"]);
    assert_eq!(ask(&["mine.get", "*", "own.mark"]), json!({Site::ID: "mined"}));

    assert_eq!(ask(&["own.run", "echo a"]), "a");
    master.brine(&[Site::ID, "own.run", "rm absent"]).fails(1, "cmd_blacklist_glob");
    master.brine(&[Site::ID, "own.job"]).fails(1, "own.job");

    pillar["beacons"] = json!({});
    site.set_pillar(&pillar);
    ask(&["saltutil.refresh_pillar"]);
    wait_until("the beacon to close", || site.read("closed").is_some());
}
