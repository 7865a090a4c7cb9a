//! Inventories sharded over a ring: every master has each manifest, and a chunk is stored on its
//! owners. `docs/admin/cluster.md` lists the guarantees.
//!
//! ```text
//! locating   locations asks which members have a chunk
//! writing    duplicate_check finds repeated ids; manifest_gate waits for chunks to replicate
//! copying    pull fetches manifests and chunks from a peer, whether or not they are sharded
//! balancing  rebalancer fetches missing chunks, and drops surplus ones that their owners have
//! reading    scatter_gather sends a filter and chunk hashes, and each owner replies with a page
//! ```

mod duplicate_check;
mod error;
mod filter;
mod locations;
mod manifest_gate;
mod page;
mod pull;
mod rebalancer;
mod replication_status;
mod scatter_gather;

pub(crate) use error::{QueryError, QueryResult};
pub(crate) use filter::{Filter, QuerySpec};
use locations::ChunkLocations;
use manifest_gate::ManifestGate;
pub(crate) use page::serve;
pub(crate) use pull::{PullQueue, Puller};

pub(crate) use rebalancer::run_rebalancer;
pub(crate) use replication_status::ReplicationStatus;
pub(crate) use scatter_gather::{ScatterGather, ShardLimit, read};
