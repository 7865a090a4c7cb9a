//! Inventories sharded over a ring: every master has each manifest, and a chunk is stored on its
//! owners. `docs/sharding.md` lists the guarantees.
//!
//! ```text
//! locating   placement says which members should have a chunk, and locations which do
//! writing    duplicate_check finds repeated ids; manifest_gate waits for chunks to replicate
//! balancing  rebalancer fetches missing chunks, and drops surplus ones that their owners have
//! reading    scatter_gather sends a filter and chunk hashes, and each owner replies with a page
//! ```

mod answer;
mod audit;
mod census;
mod filter;
mod handover;
mod keeper;
mod placement;
mod reading;
mod replication;

pub(crate) use answer::serve;
pub(crate) use audit::{CheckError, DuplicateCheck};
pub(crate) use census::ChunkLocations;
pub(crate) use filter::{Filter, QuerySpec};
pub(crate) use handover::ManifestGate;
pub(crate) use keeper::{RebalancePlan, run_rebalancer};
pub(crate) use placement::{Placement, ShardMap};
pub(crate) use reading::{ScatterGather, Shard, read};
pub(crate) use replication::ReplicationStatus;
