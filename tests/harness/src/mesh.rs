//! Routes every link between a cluster's masters through a relay.

use serde_json::json;

use crate::{Fleet, Master, Relay, wait_until_formed};

pub struct Mesh(Vec<(String, String, Relay)>);

impl Mesh {
    /// Starts masters from `prepare_cluster`, and waits until the cluster has formed.
    #[track_caller]
    pub fn start(fleet: &Fleet, masters: &mut [Master]) -> Self {
        let ends = Vec::from_iter(
            masters.iter().map(|master| (master.id().to_owned(), master.peer_address())),
        );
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

    /// Each link's dialing master, dialed master and relay.
    pub fn links(&self) -> &[(String, String, Relay)] {
        &self.0
    }

    /// Cuts all of a master's peer links, and waits until it reports that it has no quorum.
    #[track_caller]
    pub fn isolate(&self, master: &Master) {
        let own = self.0.iter().filter(|(from, to, _)| from == master.id() || to == master.id());
        own.for_each(|(.., relay)| relay.cut());
        master.wait_for_answer(&["cluster.members"], |now| {
            now["ready"] == false && now.to_string().contains("no quorum")
        });
    }

    pub fn heal(&self) {
        self.0.iter().for_each(|(.., relay)| relay.heal());
    }
}
