//! Cluster settings.

use anyhow::Result;
use brine_runtime::config::{Secret, Settings};
use brine_runtime::settings;
use brine_transport::Address;
use brine_wire::ClusterId;

const MIN_SECRET_CHARS: usize = 32;

settings! {
    pub(crate) struct ClusterSettings {
        /// The cluster's name, the same on all of its masters.
        cluster_id: Option<ClusterId> = None,
        /// The shared secret that authenticates masters to each other: 32 characters or more.
        cluster_secret: Option<Secret> = None,
        /// A second secret that is also accepted, for use during a rolling restart with a new one.
        cluster_previous_secret: Option<Secret> = None,
        /// The port that peers connect to.
        cluster_pool_port: u16 = 4520,
        /// The other masters, as HOST or HOST:PORT. Naming this one too is harmless.
        cluster_peers: Vec<Address> = Vec::new(),
    }
}

/// The validated cluster settings of a master that has peers or is ready to add some.
#[derive(Clone)]
pub(crate) struct PeerConfig {
    pub(crate) id: ClusterId,
    pub(crate) port: u16,
    /// The current secret comes first.
    pub(super) secrets: Vec<Secret>,
    pub(super) peers: Vec<Address>,
}

impl ClusterSettings {
    pub(crate) fn peer_config(self, settings: &Settings) -> Result<Option<PeerConfig>> {
        let port = self.cluster_pool_port;
        let peers: Vec<_> = self.cluster_peers.iter().map(|peer| peer.or_port(port)).collect();
        let secrets = [
            ("cluster_secret", &self.cluster_secret),
            ("cluster_previous_secret", &self.cluster_previous_secret),
        ];
        for (key, secret) in secrets {
            if secret.as_ref().is_some_and(|it| it.expose().chars().count() < MIN_SECRET_CHARS) {
                let why = format_args!("it must have {MIN_SECRET_CHARS} characters or more");
                return Err(settings.invalid(key, why));
            }
        }
        match (self.cluster_id, self.cluster_secret) {
            (Some(id), Some(secret)) => {
                let secrets = [secret].into_iter().chain(self.cluster_previous_secret).collect();
                Ok(Some(PeerConfig { id, port, secrets, peers }))
            }
            _ if peers.is_empty() => Ok(None),
            _ => {
                Err(settings
                    .invalid("cluster_peers", "it needs both cluster_id and cluster_secret"))
            }
        }
    }
}
