//! One set of keys for the whole cluster, with and without a quorum.

use brine_harness::Fleet;
use serde_json::json;

use super::*;
use crate::inventories::{colours, from_file, vms, wait_for_colours};

fn waiting(fleet: &Fleet, id: &str, master: &Master) -> Minion {
    let mut minion = fleet.prepare_minion(id, &[master], json!({}));
    minion.start();
    minion.wait_for_log("not yet accepted");
    minion
}

#[test]
fn a_key_pending_at_one_master_is_listed_accepted_and_deleted_at_any() {
    let fleet = Fleet::new();
    let [m1, m2, m3] = fleet.cluster(json!({"auto_accept": false}));
    let (web, mut stray) = (waiting(&fleet, "web", &m1), waiting(&fleet, "stray", &m3));
    assert_eq!(listed(&m2, "minions_pre"), json!(["stray", "web"]));
    stray.kill();
    m2.key(&["-y", "-d", "stray"]).ok();
    m2.key(&["-y", "-a", "web"]).ok();
    for master in [&m1, &m2, &m3] {
        assert_eq!(
            [listed(master, "minions"), listed(master, "minions_pre")],
            [json!(["web"]), json!([])]
        );
    }
    wait_for_ping(&m1, &web);

    m3.key(&["-y", "-d", "web"]).ok();
    assert_eq!(listed(&m1, "minions"), json!([]));
    web.wait_for_log("lost the master");
}

#[test]
fn of_two_keys_pending_for_one_id_at_two_masters_only_one_is_ever_accepted() {
    let fleet = Fleet::new();
    let [m1, m2, m3] = fleet.cluster(json!({"auto_accept": false}));
    let _rivals = [&m1, &m2].map(|master| waiting(&fleet, "web", master));
    assert_eq!(
        [listed(&m3, "minions_pre"), listed(&m3, "minions_denied")],
        [json!(["web"]), json!(["web"])]
    );
    std::thread::scope(|scope| {
        for master in [&m1, &m2] {
            scope.spawn(|| master.key(&["-y", "-a", "web"]));
        }
    });
    let shown = |master: &Master| master.key(&["--out=json", "-f", "web"]).ok().json();
    let first = shown(&m1);
    assert!(
        first["minions"]["web"].is_string() && first["minions_denied"]["web"].is_string(),
        "{first}"
    );
    assert_eq!([shown(&m2), shown(&m3)], [first.clone(), first]);
    assert_eq!(m3.events("salt/key").len(), 1);
}

#[test]
fn without_a_quorum_only_new_keys_and_members_wait_and_all_converges_after_the_partition() {
    let fleet = Fleet::new();
    let (mesh, masters) = relayed_cluster(&fleet, json!({}));
    let [cut_off, m2, m3] = leader_first(masters);
    let file = fleet.write("vms.jsonl", vms(0..100, "red"));
    let mut edge = fleet.minion("edge", &[&cut_off], from_file(&file));
    for id in ["doomed-here", "doomed-there"] {
        fleet.minion(id, &[&m2], json!({}));
    }
    wait_for_colours(&m3, json!({"red": 100}));

    mesh.isolate(&cut_off);
    let mut refused = fleet.prepare_minion("refused", &[&cut_off], json!({}));
    refused.start();
    refused.wait_for_log("no quorum");
    cut_off.run(&["cluster.remove", m2.id()]).fails(1, "no quorum");
    let deleted = cut_off.key(&["-y", "-d", "doomed-here"]).ok();
    assert!(deleted.stderr.contains("only once it is reachable"), "{deleted:?}");
    fleet.write("vms.jsonl", vms(0..50, "blue"));
    edge.restart();
    wait_for_ping(&cut_off, &edge);
    wait_for_colours(&cut_off, json!({"blue": 50}));
    edge.answer(&["event.send", "meanwhile"]);

    let _accepted = fleet.minion("accepted", &[&m2], json!({}));
    m3.key(&["-y", "-d", "doomed-there"]).ok();
    assert_eq!(listed(&m2, "minions"), json!(["accepted", "doomed-here", "edge"]));
    assert_eq!(colours(&m2), json!({"red": 100}));

    mesh.heal();
    wait_until_formed(&[&cut_off, &m2, &m3]);
    for master in [&cut_off, &m2, &m3] {
        wait_until("the keys to agree", || {
            listed(master, "minions") == json!(["accepted", "edge", "refused"])
        });
        wait_for_colours(master, json!({"blue": 50}));
    }
}

#[test]
fn an_operator_is_told_why_a_key_cannot_be_accepted_without_a_quorum() {
    let fleet = Fleet::new();
    let [m1, mut m2] = fleet.cluster(json!({"auto_accept": false}));
    let web = waiting(&fleet, "web", &m1);
    m2.kill();
    wait_for_problem(&m1, "no quorum");
    m1.key(&["-y", "-a", "web"]).fails(1, "1 of its 2 voters are reachable; unreachable: m2");
    m2.start();
    wait_until_formed(&[&m1, &m2]);
    assert_eq!(listed(&m2, "minions_pre"), json!(["web"]));
    m1.key(&["-y", "-a", "web"]).ok();
    wait_for_ping(&m1, &web);
}
