//! Queries on the members of a cluster.

use brine_harness::{Fleet, Master, Minion, Outcome, wait_until, wait_until_formed};
use serde_json::{Value, json};

use super::{assert_the_past_is_kept, csv, query};
use crate::inventories::{from_file, vms};

fn ring() -> Value {
    let routing = json!({"resource_grains": "ring", "grains": "ring"});
    json!({"cluster_cache_routing": routing, "cluster_ring_replicas": 1})
}

/// Configures two minions that have more VMs than a filter can name, and both claim five.
fn prepare_minions(fleet: &Fleet, masters: &[&Master]) -> [Minion; 2] {
    [("edge", 0..10_000, "red"), ("core", 9995..10_500, "blue")].map(|(id, numbers, colour)| {
        let mut settings = from_file(&fleet.write(id, vms(numbers, colour)));
        let disks =
            fleet.write(&format!("{id}-disks"), vms(0..u32::from(id == "core") * 50 + 1, colour));
        settings["resource_sources"][format!("{id}_disk")] = json!({"file": disks});
        settings["resource_register_chunk_size"] = 1000.into();
        fleet.prepare_minion(id, masters, settings)
    })
}

fn answers(master: &Master) -> Vec<(i32, String, String)> {
    let preview = |sql| master.brine(&["--preview-target", "-Q", sql]);
    let outcomes = [
        query(master, "SELECT id, minion, serial FROM vm LIMIT 20").ok(),
        query(master, "SELECT colour, count(*), min(serial) FROM vm GROUP BY 1").ok(),
        query(master, "SELECT v.id, d.colour, m.kernel FROM vm v JOIN core_disk d USING (id) JOIN minion m ON m.id = d.minion").ok(),
        query(master, "SELECT color FROM vm").fails(2, "colour"),
        query(master, "SELECT id FROM core_disks").fails(2, "core_disk"),
        master.run(&["resource.schema"]).ok(),
        preview("SELECT srn FROM vm WHERE id <> 'vm-7'").ok(),
        preview("SELECT srn FROM core_disk WHERE id < 'vm-2' UNION SELECT 'core'").ok(),
        master.run(&["resource.count", "SELECT srn FROM core_disk LIMIT 9", "tgt_type=query"]).ok(),
        master.brine(&["-Q", "VALUES ('vm:vm-1'), ('vm:vm-9996'), ('edge')", "--static", "test.ping"]),
    ];
    outcomes.map(|Outcome { code, stdout, stderr }| (code, stdout, stderr)).into()
}

fn wait_for_inventory(master: &Master) {
    master.wait_for_count(json!({"vm": 10_500, "core_disk": 51, "edge_disk": 1}));
    master.wait_for_answer(&["manage.up", "kernel:*", "tgt_type=grain"], |up| {
        *up == json!(["core", "edge"])
    });
}

fn assert_members_answer_as_a_lone_master(fleet: &Fleet, members: &[Master]) -> [Minion; 2] {
    let lone = fleet.master("lone", json!({}));
    let mut minions = prepare_minions(fleet, &[&members[0], &lone]);
    minions.iter_mut().for_each(|minion| minion.start());
    members.iter().chain([&lone]).for_each(wait_for_inventory);
    let expected = answers(&lone);
    for member in members {
        for (answer, expected) in answers(member).iter().zip(&expected) {
            assert_eq!(answer, expected, "{}", member.id());
        }
    }
    minions
}

#[test]
fn replicas_answer_alike() {
    let fleet = Fleet::new();
    assert_members_answer_as_a_lone_master(&fleet, &fleet.cluster::<2>(json!({})));
}

#[test]
fn a_ring_answers_alike_and_never_in_part() {
    let fleet = Fleet::new();
    let mut ring = fleet.cluster::<3>(ring());
    let _minions = assert_members_answer_as_a_lone_master(&fleet, &ring);
    ring[1].kill();
    let count = "SELECT count(*) AS n FROM vm";
    wait_until("the owner's loss to show", || {
        let outcome = query(&ring[2], count);
        assert!(outcome.code == 1 || outcome.stdout == "n\n10500\n", "{outcome:?}");
        outcome.stderr.contains("unreachable: m2")
    });
    assert_eq!(csv(&ring[2], "SELECT 1 AS n"), "n\n1\n");
}

#[test]
fn every_member_of_a_ring_knows_the_past() {
    let fleet = Fleet::new();
    assert_the_past_is_kept(&fleet, &fleet.cluster::<3>(ring()));
}

#[test]
fn peers_and_minions_of_the_last_release_serve_a_query() {
    let fleet = Fleet::new();
    let Some(mut ring) = fleet.previous_cluster::<2>(ring()) else { return };
    ring[1].stop();
    ring[1].use_previous_release(false);
    ring[1].start();
    wait_until_formed(&ring.each_ref());
    let mut minions = prepare_minions(&fleet, &[&ring[0]]);
    for minion in &mut minions {
        minion.use_previous_release(true);
        minion.start();
    }
    wait_for_inventory(&ring[1]);
    assert_eq!(csv(&ring[1], "SELECT count(*) AS n FROM vm"), "n\n10500\n");
    let sql = "SELECT srn FROM vm WHERE id = 'vm-1' UNION SELECT minion FROM core_disk";
    assert_eq!(ring[1].job(&["-Q", sql, "test.ping"]), json!({"core": true, "vm-1": true}));
    ring[0].wait_for_answer(&["jobs.list_jobs"], |jobs| {
        jobs.as_object().unwrap().values().any(|job| job["Target"] == sql)
    });
}
