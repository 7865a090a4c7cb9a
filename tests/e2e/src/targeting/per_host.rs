//! Per-host resources, which a job selects only when its target asks for them.

use brine_harness::{Fleet, Master, Minion, previous_release};
use serde_json::{Value, json};

/// Its type `vm` is not per-host.
fn prepare_host(fleet: &Fleet, master: &Master, id: &str, vm: &str) -> Minion {
    let packages = fleet.write("packages.csv", "Name,version\nbash,5\nzsh,6\n");
    let sources = json!({
        "package": {"file": packages, "id_field": "name", "per_host": true},
        "vm": {"file": fleet.write(&format!("{id}.csv"), format!("id\n{vm}\n"))},
    });
    fleet.prepare_minion(id, &[master], json!({"resource_sources": sources}))
}

fn keys(returns: &Value) -> Vec<&str> {
    let mut keys = Vec::from_iter(returns.as_object().unwrap().keys().map(String::as_str));
    keys.sort_unstable();
    keys
}

/// `vm` is the id of the minion's VM.
fn assert_only_asked_for_packages_are_selected(masters: &[Master], web1: &Minion, vm: &str) {
    for master in masters {
        master.wait_for_count(json!({"package": 2, "vm": 1}));
        master.wait_for_answer(&["resource.show_grains", "minion", "web1"], Value::is_object);
    }
    let packages = ["web1/bash", "web1/zsh"];
    for (target, expected) in [
        ("web*", &["web1", vm][..]),
        ("M@web1", &["web1", vm]),
        ("not T@vm", &["web1"]),
        ("web* and not web1/bash", &["web1", vm]),
        ("T@package", &packages),
        ("web* and T@package", &packages),
        ("*/*sh", &packages),
        ("web* and not T@vm or web1/zsh", &["web1", "web1/zsh"]),
        ("L@web1,web1/bash", &["web1", "web1/bash"]),
    ] {
        for master in masters {
            assert_eq!(master.preview(&["-C", target]), expected, "{target}");
            let explained = master.brine(&["--explain", "--out=json", "-C", target]).ok().json();
            assert_eq!(explained.as_array().unwrap().last().unwrap()["count"], expected.len());
        }
        assert_eq!(keys(&masters[0].job(&["-C", target, "test.ping"])), expected, "{target}");
        if vm.contains('/') && expected.len() > 1 {
            let own = web1.answer(&["-r", "--tgt-type=compound", "--tgt", target, "test.ping"]);
            assert_eq!(keys(&own), expected, "{target}");
        }
    }
    let master = &masters[masters.len() - 1];
    master.brine(&["-G", "version:5", "test.ping"]).fails(1, "only with T@package");
    assert_eq!(master.answer(&["resource.count", "tgt=G@version:5"]), json!({"package": 1}));
}

#[test]
fn a_job_selects_per_host_resources_only_by_their_type_or_an_id_with_a_slash() {
    let fleet = Fleet::new();
    let mut masters = [fleet.master("m1", json!({}))];
    // An id that only looks per-host is an ordinary one.
    let mut web1 = prepare_host(&fleet, &masters[0], "web1", "web1/vm");
    web1.start();
    assert_only_asked_for_packages_are_selected(&masters, &web1, "web1/vm");
    let named = masters[0].job(&["-C", "T@package and G@Name:zsh", "grains.get", "Name"]);
    assert_eq!(named, json!({"web1/zsh": "zsh"}));

    web1.kill();
    masters[0].restart();
    assert_eq!(masters[0].preview(&["web*"]), ["web1", "web1/vm"]);
}

#[test]
fn every_member_of_a_ring_leaves_out_the_same_per_host_resources() {
    let fleet = Fleet::new();
    let ring =
        json!({"cluster_cache_routing": {"resource_grains": "ring"}, "cluster_ring_replicas": 1});
    let masters = fleet.cluster::<2>(ring);
    let mut web1 = prepare_host(&fleet, &masters[0], "web1", "web1/vm");
    web1.start();
    assert_only_asked_for_packages_are_selected(&masters, &web1, "web1/vm");
}

#[test]
fn the_per_host_resources_of_an_older_minion_are_known_by_their_ids() {
    let Some(_) = previous_release() else { return };
    let fleet = Fleet::new();
    let ring =
        json!({"cluster_cache_routing": {"resource_grains": "ring"}, "cluster_ring_replicas": 1});
    let masters = fleet.cluster::<2>(ring);
    let mut web1 = prepare_host(&fleet, &masters[0], "web1", "web1-vm");
    web1.use_previous_release(true);
    web1.start();
    assert_only_asked_for_packages_are_selected(&masters, &web1, "web1-vm");
}
