//! Reads the history of inventories, which the registry writes. [`brine_history`] has its logic.
//!
//! ```text
//! reading   feed follows the changes; chunks reads a past version's records, here or on a peer
//! copying   replication pulls each peer's entries, and the chunks of versions that were skipped
//! counting  counts compares large or sharded inventories for their `registered` events
//! ```

mod chunks;
mod counts;
mod feed;
mod replication;
mod time;

use anyhow::Result;
use brine_history::TooEarly;
use brine_runtime::clock::Timestamp;
use brine_runtime::ipc::NotFound;
use brine_wire::{Chunk, ChunkRef, Manifest, Scope};
pub(crate) use chunks::Lost;
pub(crate) use feed::{Feed, Since, row};
pub(crate) use time::{format_time, parse_age, parse_any_time, parse_time};
use tokio::runtime::Handle;

use super::registry::{LocalChunks, Registry};
use crate::cluster::membership::Cluster;

#[derive(Clone)]
pub(crate) struct History {
    registry: Registry,
    cluster: Cluster,
    runtime: Handle,
}

/// A scope's inventory at a past time.
pub(crate) struct Version {
    pub(crate) scope: Scope,
    pub(crate) manifest: Manifest,
    local: LocalChunks,
    history: History,
}

impl History {
    pub(crate) fn new(registry: &Registry, cluster: &Cluster) -> Self {
        Self { registry: registry.clone(), cluster: cluster.clone(), runtime: Handle::current() }
    }

    /// The inventories at `time` of the wanted scopes that had records then.
    pub(crate) async fn at(
        &self,
        time: Timestamp,
        wanted: impl Fn(&Scope) -> bool + Send + 'static,
    ) -> Result<Vec<Version>> {
        self.catch_up().await;
        let found =
            self.registry.history_at(time.0, Box::new(wanted)).await.map_err(too_early)??;
        let versions = found.into_iter().map(|(manifest, local)| Version {
            scope: local.scope.clone(),
            manifest,
            local,
            history: self.clone(),
        });
        Ok(versions.collect())
    }
}

impl Version {
    /// Blocks on the disk, or on a peer.
    pub(crate) fn read(&self, name: ChunkRef) -> Result<Chunk> {
        self.history.read_chunk(&self.local, name)
    }
}

fn too_early(TooEarly { earliest }: TooEarly) -> anyhow::Error {
    let why = format!(
        "the history goes back only to {}; inventory_history_max_age and \
         inventory_history_max_bytes limit it",
        format_time(earliest)
    );
    NotFound(why).into()
}
