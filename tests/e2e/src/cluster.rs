//! Masters that form a cluster and serve one fleet.

mod balancer;
mod bootstrap;
mod events;
mod job_events;
mod jobs;
mod keys;
mod membership;
mod mixed;
mod plans;
mod rejoining;
mod removal;
mod rotation;
pub(crate) mod sharding;
mod sources;

use std::path::Path;
use std::process::Command;

use brine_harness::{Fleet, Master, Mesh, Minion, Outcome, Relay, wait_until, wait_until_formed};
use serde_json::{Value, json};

fn members(master: &Master) -> Value {
    master.answer(&["cluster.members"])
}

#[track_caller]
fn wait_for_problem(master: &Master, problem: &str) -> Value {
    master.wait_for_answer(&["cluster.members"], |now| {
        now["ready"] == false && now.to_string().contains(problem)
    })
}

/// Puts the leader first.
fn leader_first<const N: usize>(mut masters: [Master; N]) -> [Master; N] {
    let now = masters[0].wait_for_answer(&["cluster.members"], |now| now["ready"] == true);
    masters.sort_by_key(|master| now["leader"] != master.id());
    masters
}

/// A master configured to be added to the cluster of `peers`.
fn joining_master(fleet: &Fleet, id: &str, peers: &[&Master]) -> Master {
    let settings = json!({
        "cluster_id": peers[0].setting("cluster_id"),
        "cluster_secret": peers[0].setting("cluster_secret"),
        "cluster_pool_port": fleet.free_address().port(),
        "cluster_peers": Vec::from_iter(peers.iter().map(|peer| peer.peer_address())),
    });
    fleet.master(id, settings)
}

fn wipe(master: &mut Master) {
    master.kill();
    std::fs::remove_dir_all(master.data_dir()).unwrap();
    std::fs::remove_dir_all(master.pki_dir()).unwrap();
}

fn copy(from: &Path, to: &Path) {
    Outcome::of(Command::new("cp").arg("-aT").arg(from).arg(to)).ok();
}

fn problems(master: &Master) -> Value {
    master.run(&["--out=json", "status"]).json()["problems"].take()
}

#[track_caller]
fn wait_for_status(master: &Master, problem: &str) {
    wait_until(problem, || problems(master).to_string().contains(problem));
}

fn fingerprint(master: &Master) -> Value {
    master.key(&["--out=json", "-f", "master.pub"]).ok().json()["local"]["master.pub"].take()
}

fn listed(master: &Master, list: &str) -> Value {
    master.key(&["--out=json", "-L"]).ok().json()[list].take()
}

#[track_caller]
fn wait_for_ping(master: &Master, minion: &Minion) {
    wait_until("a ping to be answered", || master.brine(&[minion.id(), "test.ping"]).code == 0);
}

/// Three masters whose links each pass through a relay.
fn relayed_cluster(fleet: &Fleet, settings: Value) -> (Mesh, [Master; 3]) {
    let mut masters = fleet.prepare_cluster(settings);
    (Mesh::start(fleet, &mut masters), masters)
}
