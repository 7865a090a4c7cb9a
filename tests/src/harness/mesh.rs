//! The links among the masters of a cluster, each through a relay.

use serde_json::json;

use super::{Fleet, Master, Relay, wait_until_formed};

pub struct Mesh(Vec<(String, String, Relay)>);

impl Mesh {
    /// Starts masters that were prepared as a cluster, and waits until that is formed.
    #[track_caller]
    pub fn start(fleet: &Fleet, masters: &mut [Master]) -> Self {
        let ends =
            Vec::from_iter(masters.iter().map(|master| (master.id().to_owned(), master.pool())));
        let mut links = Vec::new();
        for master in &mut *masters {
            let (from, mut peers) = (master.id().to_owned(), Vec::new());
            for (to, address) in ends.iter().filter(|(id, _)| *id != from) {
                let relay = Relay::new(fleet.free_address(), *address);
                peers.push(relay.address());
                links.push((from.clone(), to.clone(), relay));
            }
            master.configure(json!({"cluster_peers": peers}));
            master.start();
        }
        wait_until_formed(&Vec::from_iter(&*masters));
        Self(links)
    }

    /// Each with the master that dials, and the one that it dials.
    pub fn links(&self) -> &[(String, String, Relay)] {
        &self.0
    }

    /// Returns once the master knows that it is cut off.
    #[track_caller]
    pub fn isolate(&self, master: &Master) {
        let own = self.0.iter().filter(|(from, to, _)| from == master.id() || to == master.id());
        own.for_each(|(.., relay)| relay.cut());
        master.wait_for_answer(&["cluster.members"], |now| {
            now["ready"] == false && now.to_string().contains("no quorum")
        });
    }

    pub fn heal(&self) {
        self.0.iter().for_each(|(.., relay)| relay.mend());
    }
}
