//! Plans: a unit can tell "I am alone" from "two more are coming".

use brine_harness::Fleet;
use serde_json::json;

use super::*;

fn unit(fleet: &Fleet, id: &str, masters: &[&Master]) -> Minion {
    fleet.minion(id, masters, json!({"grains": {"role": "etcd"}}))
}

fn unit_status(unit: &Minion) -> Value {
    let questions =
        ["plan.planned_units", "plan.joined_units", "plan.has_quorum", "plan.is_leader"];
    questions.map(|function| unit.answer(&[function, "etcd"])).into()
}

#[test]
fn units_are_counted_as_they_join_and_the_leader_stays_until_it_leaves() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let set = master.answer(&["plan.set", "etcd", "units=3", "tgt=G@role:etcd"]);
    assert_eq!(
        set,
        json!({"planned": 3, "joined": 0, "quorum": false, "complete": false, "leader": null})
    );
    let mut db2 = unit(&fleet, "db2", &[&master]);
    assert_eq!(unit_status(&db2), json!([3, 1, false, true]));
    let db1 = unit(&fleet, "db1", &[&master]);
    assert_eq!(unit_status(&db1), json!([3, 2, true, false]));
    assert_eq!(master.job(&["db*", "plan.is_leader"]), json!({"db1": false, "db2": true}));

    let outsider = fleet.minion("web", &[&master], json!({}));
    for name in ["etcd", "no-such"] {
        outsider.call(&["plan.planned_units", name]).fails(1, "not a unit of a plan named");
    }
    db1.call(&["--local", "plan.planned_units", "etcd"]).fails(1, "only a master knows");

    db2.kill();
    master.stop();
    db1.call(&["plan.planned_units", "etcd"]).fails(1, "cannot be known");
    master.start();
    assert_eq!(unit_status(&db1), json!([3, 2, true, false]));
    master.key(&["-y", "-d", "db2"]).ok();
    master.wait_for_answer(&["plan.show", "etcd"], |plan| plan["leader"] == "db1");
    assert_eq!(master.answer(&["plan.list"])["etcd"]["tgt"], "G@role:etcd");

    master.answer(&["plan.delete", "etcd"]);
    master.run(&["plan.show", "etcd"]).fails(1, "there is no plan");
    wait_until("the last event", || master.events("salt/plan/etcd/change").len() == 5);
    let changes = master.events("salt/plan/etcd/change");
    let changes = changes.iter().map(|(_, body)| json!([body["joined"], body["leader"]]));
    assert_eq!(
        Value::from_iter(changes),
        json!([[0, null], [1, "db2"], [2, "db2"], [1, "db1"], [null, null]])
    );
}

#[test]
fn a_wrong_plan_is_refused() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    master.run(&["plan.set", "db", "units=0", "tgt=*"]).fails(2, "units");
    master.run(&["plan.set", "db", "units=3", "tgt=a and"]).fails(2, "^");
    master.run(&["plan.set", "db", "units=10001", "tgt=*"]).fails(1, "at most 10000");
    assert_eq!(master.answer(&["plan.list"]), json!({}));
    master.answer(&["plan.set", "db", "units=2", "tgt=[a, b]", "tgt_type=list"]);
    assert_eq!(master.answer(&["plan.list"])["db"]["tgt"], "a,b");
}

#[test]
fn a_cluster_has_one_leader_for_a_plan_and_a_member_without_a_quorum_does_not_guess() {
    let fleet = Fleet::new();
    let (mesh, masters) = relayed_cluster(&fleet, json!({}));
    let [m1, m2, m3] = leader_first(masters);
    m2.answer(&["plan.set", "etcd", "units=3", "tgt=G@role:etcd"]);
    let db3 = unit(&fleet, "db3", &[&m3]);
    assert_eq!(unit_status(&db3), json!([3, 1, false, true]));
    let (db1, db2) = (unit(&fleet, "db1", &[&m1]), unit(&fleet, "db2", &[&m1, &m2]));
    m1.wait_for_answer(&["plan.show", "etcd"], |plan| plan["complete"] == true);

    mesh.isolate(&m1);
    db1.call(&["plan.planned_units", "etcd"]).fails(1, "no quorum");
    m1.run(&["plan.set", "etcd", "units=1", "tgt=db1"]).fails(1, "no quorum");
    assert_eq!(db2.answer(&["plan.is_leader", "etcd"]), false);
    assert_eq!(unit_status(&db3), json!([3, 3, true, true]));
    mesh.heal();
    wait_until_formed(&[&m1, &m2, &m3]);
    assert_eq!(unit_status(&db1), json!([3, 3, true, false]));
}

#[test]
fn independent_masters_must_all_answer_and_agree() {
    let fleet = Fleet::new();
    let (east, mut west) = (fleet.master("east", json!({})), fleet.master("west", json!({})));
    let db = unit(&fleet, "db", &[&east, &west]);
    let ask = || db.call(&["plan.planned_units", "etcd"]);
    east.answer(&["plan.set", "etcd", "units=3", "tgt=db"]);
    ask().fails(1, "the masters disagree");
    west.answer(&["plan.set", "etcd", "units=1", "tgt=db"]);
    ask().fails(1, "the masters disagree");
    west.answer(&["plan.set", "etcd", "units=3", "tgt=db"]);
    assert_eq!(unit_status(&db), json!([3, 1, false, true]));
    west.kill();
    ask().fails(1, "cannot be known");
    east.brine(&["db", "plan.planned_units", "etcd"]).fails(1, "cannot be known");
}
