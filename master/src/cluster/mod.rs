//! Links between the masters of a cluster, and the replication of keys and inventories over them.
//!
//! Each master dials every peer and follows it: `follow` asks the peer's `catalog` what is new,
//! and `pull` fetches what is lacking. `serve` is the other end.

mod catalog;
mod follow;
mod link;
mod pull;
mod serve;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use brine_common::config::{Secret, Settings};
use brine_common::settings;
use brine_common::transport::{Address, Credentials, Listener};
use brine_wire::{ClusterId, MasterIdentity, MemberId};
pub(crate) use catalog::Catalog;
use serde::Serialize;
use tokio::sync::Notify;

use crate::keys::Keys;
use crate::registry::Registry;

const SECRET_CHARS: usize = 32;

settings! {
    pub(crate) struct ClusterSettings {
        /// The cluster's name, the same on all of its masters.
        cluster_id: Option<ClusterId> = None,
        /// What the masters of a cluster know each other by: 32 characters or more.
        cluster_secret: Option<Secret> = None,
        /// The port that peers connect to.
        cluster_pool_port: u16 = 4520,
        /// The other masters, as HOST or HOST:PORT. Naming this one too is harmless.
        cluster_peers: Vec<Address> = Vec::new(),
    }
}

/// The settings of a master that is part of a cluster.
pub(crate) struct ClusterPlan {
    pub(crate) id: ClusterId,
    pub(crate) port: u16,
    secret: Secret,
    peers: Vec<Address>,
}

impl ClusterSettings {
    pub(crate) fn plan(self, settings: &Settings) -> Result<Option<ClusterPlan>> {
        let port = self.cluster_pool_port;
        let mut peers: Vec<_> = self.cluster_peers.iter().map(|peer| peer.or_port(port)).collect();
        peers.sort();
        peers.dedup();
        match (self.cluster_id, self.cluster_secret) {
            (_, Some(secret)) if secret.expose().chars().count() < SECRET_CHARS => Err(settings
                .invalid(
                    "cluster_secret",
                    format_args!("it must have {SECRET_CHARS} characters or more"),
                )),
            (Some(id), Some(secret)) => Ok(Some(ClusterPlan { id, port, secret, peers })),
            _ if peers.is_empty() => Ok(None),
            _ => {
                Err(settings
                    .invalid("cluster_peers", "it needs both cluster_id and cluster_secret"))
            }
        }
    }
}

/// This master's view of its cluster. A master alone is a cluster of one.
#[derive(Clone)]
pub(crate) struct Cluster {
    identity: MasterIdentity,
    peers: Arc<Mutex<BTreeMap<Address, PeerStatus>>>,
}

/// One master in `cluster.members`.
#[derive(Debug, Clone, Default, Serialize)]
pub(crate) struct PeerStatus {
    /// Not known until the peer has answered once.
    pub(crate) id: Option<MemberId>,
    address: Option<String>,
    pub(crate) connected: bool,
    /// Why it is not connected.
    problem: Option<String>,
    /// The chunks that this master has pulled from it since it started.
    chunks_received: u64,
}

/// What the tasks of the links share.
struct Links {
    cluster: Cluster,
    credentials: Credentials<MasterIdentity>,
    secret: Secret,
    catalog: Catalog,
    keys: Keys,
    registry: Registry,
    /// A peer has dialled in, so one that could not be reached is worth trying now.
    peer_appeared: Notify,
}

impl Cluster {
    pub(crate) fn new(identity: MasterIdentity) -> Self {
        Self { identity, peers: Arc::default() }
    }

    /// Serves peers and follows them, for as long as the master runs.
    pub(crate) fn join(
        &self,
        plan: ClusterPlan,
        listener: Listener,
        credentials: Credentials<MasterIdentity>,
        catalog: &Catalog,
        keys: &Keys,
        registry: &Registry,
    ) {
        let links = Arc::new(Links {
            cluster: self.clone(),
            credentials,
            secret: plan.secret,
            catalog: catalog.clone(),
            keys: keys.clone(),
            registry: registry.clone(),
            peer_appeared: Notify::new(),
        });
        tokio::spawn(serve::serve(listener, links.clone()));
        for address in plan.peers {
            let status = PeerStatus { address: Some(address.to_string()), ..PeerStatus::default() };
            self.peers().insert(address.clone(), status);
            tokio::spawn(follow::follow(address, links.clone()));
        }
    }

    /// This master, then its peers.
    pub(crate) fn members(&self) -> Vec<PeerStatus> {
        let own = PeerStatus {
            id: Some(self.identity.member.clone()),
            connected: true,
            ..PeerStatus::default()
        };
        [own].into_iter().chain(self.peers().values().cloned()).collect()
    }

    fn update(&self, peer: &Address, update: impl FnOnce(&mut PeerStatus)) {
        self.peers().get_mut(peer).map(update);
    }

    fn peers(&self) -> MutexGuard<'_, BTreeMap<Address, PeerStatus>> {
        self.peers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
