//! Waits for the members of a cluster to converge.

use serde_json::Value;

use crate::{Master, wait_for};

/// Waits until these masters are connected, none lags, and all report the same digest for each
/// bank, whatever its route. Other members may be down. Returns the first master's `banks` status.
#[track_caller]
pub fn wait_for_equal_digests(masters: &[&Master]) -> Value {
    let mut last = LastSeen(Vec::new());
    wait_for("equal digests", || {
        last.0 = masters.iter().map(|master| master.answer(&["cluster.status"])).collect();
        let agrees = |status: &Value| {
            let mut peers = masters.iter().filter(|peer| status["id"] != peer.id());
            digests(status) == digests(&last.0[0])
                && peers.all(|peer| is_in_sync(&status["peers"][peer.id()]))
        };
        last.0.iter().all(agrees).then(|| last.0[0]["banks"].clone())
    })
}

/// Waits until exactly these masters form a ready cluster and have the same data.
#[track_caller]
pub fn wait_until_formed(masters: &[&Master]) {
    for master in masters {
        master.wait_for_answer(&["cluster.members"], |now| {
            let is_connected_voter =
                |member: &Value| member["role"] == "voter" && member["connected"] == true;
            now["ready"] == true
                && now["planned"] == masters.len()
                && now["members"].as_array().unwrap().iter().all(is_connected_voter)
        });
    }
    wait_for_equal_digests(masters);
}

fn digests(status: &Value) -> Vec<(&String, &Value)> {
    let banks = status["banks"].as_object().expect("a status has banks");
    banks.iter().map(|(name, bank)| (name, &bank["digest"])).collect()
}

fn is_in_sync(peer: &Value) -> bool {
    let mut lags = peer["lag"].as_object().into_iter().flatten();
    peer["connected"] == true && lags.all(|(_, lag)| *lag == 0)
}

/// The last statuses, which are printed if the wait times out.
struct LastSeen(Vec<Value>);

impl Drop for LastSeen {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.iter().for_each(|status| eprintln!("--- cluster.status: {status}"));
        }
    }
}
