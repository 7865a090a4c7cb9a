//! Inventories sharded over a ring: every master has each manifest, and a chunk is stored on its
//! owners. `docs/admin/cluster.md` lists the guarantees.
//!
//! ```text
//! locating   placement says which members should have a chunk, and locations which do
//! writing    duplicate_check finds repeated ids; manifest_gate waits for chunks to replicate
//! balancing  rebalancer fetches missing chunks, and drops surplus ones that their owners have
//! reading    scatter_gather sends a filter and chunk hashes, and each owner replies with a page
//! ```

mod duplicate_check;
mod filter;
mod locations;
mod manifest_gate;
mod page;
mod placement;
mod rebalancer;
mod replication;
mod scatter_gather;

pub(crate) use duplicate_check::{CheckError, DuplicateCheck};
pub(crate) use filter::{Filter, QuerySpec};
pub(crate) use locations::ChunkLocations;
pub(crate) use manifest_gate::ManifestGate;
pub(crate) use page::serve;
pub(crate) use placement::{Placement, ShardMap};
pub(crate) use rebalancer::{RebalancePlan, run_rebalancer};
pub(crate) use replication::ReplicationStatus;
pub(crate) use scatter_gather::{ScatterGather, Shard, read};
