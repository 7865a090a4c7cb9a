//! Waits for the members of a cluster to converge.

use serde_json::Value;

use super::{Master, wait_for};

/// Waits until these masters are linked, none lags behind another, and all give the same digest of
/// each bank, whatever its route. Members that are not named may be away. Returns one's `banks`.
#[track_caller]
pub fn wait_for_equal_digests(masters: &[&Master]) -> Value {
    let mut last = LastSeen(Vec::new());
    wait_for("equal digests", || {
        last.0 = masters.iter().map(|master| master.answer(&["cluster.status"])).collect();
        let agrees = |status: &Value| {
            let mut peers = masters.iter().filter(|peer| status["id"] != peer.id());
            digests(status) == digests(&last.0[0])
                && peers.all(|peer| is_in_step(&status["peers"][peer.id()]))
        };
        last.0.iter().all(agrees).then(|| last.0[0]["banks"].clone())
    })
}

/// Waits until each is ready, in a cluster of exactly these, and all have the same data.
#[track_caller]
pub fn wait_until_formed(masters: &[&Master]) {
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

fn digests(status: &Value) -> Vec<(&String, &Value)> {
    let banks = status["banks"].as_object().expect("a status has banks");
    banks.iter().map(|(name, bank)| (name, &bank["digest"])).collect()
}

fn is_in_step(peer: &Value) -> bool {
    let mut lags = peer["lag"].as_object().into_iter().flatten();
    peer["connected"] == true && lags.all(|(_, lag)| *lag == 0)
}

/// Shown if the wait is given up.
struct LastSeen(Vec<Value>);

impl Drop for LastSeen {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.iter().for_each(|status| eprintln!("--- cluster.status: {status}"));
        }
    }
}
