//! `cluster.remove` hands over a member's shards, or reports what would be lost.

use super::sharding::{populate, routed, settle};
use super::*;
use crate::inventories::colours;

fn ring(replicas: usize) -> Value {
    let mut settings = routed("ring");
    settings["cluster_ring_replicas"] = replicas.into();
    settings
}

fn run_jobs(master: &Master) {
    for n in 0..12 {
        master.job(&["edge", "test.echo", &format!("word{n}")]);
    }
}

fn echoes(master: &Master) -> usize {
    master.answer(&["jobs.list_jobs"]).to_string().matches("test.echo").count()
}

#[test]
fn three_of_five_are_removed_in_a_row_and_nothing_is_lost_while_the_minion_is_away() {
    for replicas in [2, 1] {
        let fleet = Fleet::new();
        let mut masters = fleet.cluster::<5>(ring(replicas));
        let mut minion = populate(&fleet, &masters, replicas as u64);
        run_jobs(&masters[0]);
        minion.kill();
        // The second member removes itself, and the last one is the member that requested the first
        // removal.
        for (asker, leaver) in [(2, 0), (1, 1), (3, 2)] {
            masters[asker].answer(&["cluster.remove", masters[leaver].id()]);
            masters[leaver].kill();
        }
        let [.., m4, m5] = &mut masters;
        if replicas == 2 {
            m5.kill();
        }
        assert_eq!((colours(m4), echoes(m4)), (json!({"red": 3000}), 12));
    }
}

#[test]
fn a_dead_member_is_removed_only_by_force_if_it_has_the_last_copy() {
    let fleet = Fleet::new();
    let mut masters = fleet.cluster::<3>(ring(1));
    let mut minion = populate(&fleet, &masters, 1);
    let held = settle(&masters, 3000)[0];
    minion.kill();
    let [m1, m2, m3] = &mut masters;
    m1.kill();
    m2.run(&["cluster.remove", "m1"])
        .fails(1, &format!("this is lost: {held} records of "))
        .fails(1, "slots of the bank jobs")
        .fails(1, "force=True");
    assert_eq!(members(m2)["planned"], 3);

    assert!(m2.run(&["cluster.remove", "m1", "force=True"]).ok().stderr.contains("this is lost"));
    minion.configure(json!({"master": m2.address()}));
    minion.start();
    settle([&*m2, &*m3], 3000);
    assert_eq!(colours(m3), json!({"red": 3000}));
}

#[test]
fn dead_members_are_removed_in_a_row_without_force_as_each_share_is_copied_again() {
    let fleet = Fleet::new();
    let mut masters = fleet.cluster::<4>(ring(2));
    let mut minion = populate(&fleet, &masters, 2);
    run_jobs(&masters[0]);
    minion.kill();
    wait_until_formed(&masters.each_ref());
    for dead in [0, 1] {
        masters[dead].kill();
        masters[3].answer(&["cluster.remove", masters[dead].id()]);
    }
    masters[2].kill();
    assert_eq!((colours(&masters[3]), echoes(&masters[3])), (json!({"red": 3000}), 12));
}

#[test]
fn a_running_member_stays_and_serves_again_if_its_share_has_nowhere_to_go() {
    let fleet = Fleet::new();
    let mut masters = fleet.cluster::<4>(ring(1));
    let minion = populate(&fleet, &masters, 1);
    let [m1, m2, _, m4] = &mut masters;
    m4.kill();
    m2.run(&["cluster.remove", "m1"]).fails(1, "m1 cannot hand off its data");
    minion.wait_for_log("lost the master");
    m4.start();
    wait_for_ping(m1, &minion);
    settle(&masters, 3000);
    assert_eq!(colours(&masters[0]), json!({"red": 3000}));
}
