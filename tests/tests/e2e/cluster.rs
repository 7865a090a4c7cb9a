//! Masters that form a cluster, and serve one fleet.

mod balancer;
mod events;
mod forming;
mod jobs;
mod keys;
mod membership;
mod plans;
mod sharding;
mod sources;

use std::net::SocketAddr;

use brine_tests::harness::{Fleet, Master, Minion, Relay, wait_for_equal_digests, wait_until};
use serde_json::{Value, json};

fn members(master: &Master) -> Value {
    master.answer(&["cluster.members"])
}

/// Waits until each is ready, in a cluster of exactly these, and all have the same data.
#[track_caller]
fn wait_until_formed(masters: &[&Master]) {
    for master in masters {
        master.wait_for_answer(&["cluster.members"], |now| {
            let is_full = |member: &Value| member["role"] == "voter" && member["connected"] == true;
            now["ready"] == true
                && now["planned"] == masters.len()
                && now["members"].as_array().unwrap().iter().all(is_full)
        });
    }
    wait_for_equal_digests(masters);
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

fn pool(master: &Master) -> SocketAddr {
    let port = master.setting("cluster_pool_port").as_u64().unwrap();
    SocketAddr::new(master.address().ip(), port as u16)
}

/// A master that is ready to be added to the cluster of these.
fn newcomer(fleet: &Fleet, id: &str, peers: &[&Master]) -> Master {
    let settings = json!({
        "cluster_id": peers[0].setting("cluster_id"),
        "cluster_secret": peers[0].setting("cluster_secret"),
        "cluster_pool_port": fleet.free_address().port(),
        "cluster_peers": Vec::from_iter(peers.iter().map(|peer| pool(peer))),
    });
    fleet.master(id, settings)
}

fn wipe(master: &mut Master) {
    master.kill();
    std::fs::remove_dir_all(master.data_dir()).unwrap();
    std::fs::remove_dir_all(master.pki_dir()).unwrap();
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

/// The links among three masters, each through a relay.
struct Mesh(Vec<(String, String, Relay)>);

impl Mesh {
    fn start(fleet: &Fleet, settings: Value) -> (Self, [Master; 3]) {
        let (mut masters, mut relays) = (fleet.prepare_cluster::<3>(settings), Vec::new());
        let ends = masters.each_ref().map(|master| (master.id().to_owned(), pool(master)));
        for master in &mut masters {
            let (from, mut peers) = (master.id().to_owned(), Vec::new());
            for (to, address) in ends.iter().filter(|(id, _)| *id != from) {
                let relay = Relay::new(fleet.free_address(), *address);
                peers.push(relay.address());
                relays.push((from.clone(), to.clone(), relay));
            }
            master.configure(json!({"cluster_peers": peers}));
            master.start();
        }
        wait_until_formed(&masters.each_ref());
        (Self(relays), masters)
    }

    fn isolate(&self, master: &Master) {
        let own = self.0.iter().filter(|(from, to, _)| from == master.id() || to == master.id());
        own.for_each(|(.., relay)| relay.cut());
        wait_for_problem(master, "no quorum");
    }

    fn heal(&self) {
        self.0.iter().for_each(|(.., relay)| relay.mend());
    }
}
