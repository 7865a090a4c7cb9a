//! The index: which minions and resources have which ids and grains, and the exact values of
//! their top-level grains.
//!
//! It is derived from the chunks. A *segment* is an immutable, checksummed file that covers some
//! chunks, of any mix of scopes, and numbers their records as *docs*. A [`Snapshot`] is the
//! segments, each with the docs whose chunks are published. So a chunk is indexed once, however
//! many inventories it is in, and publishing one only changes bitmaps.
//!
//! ```text
//! writing   writer → staging or merge → builder, tables → segment file; the catalog maps chunks to segments
//! reading   snapshot → query → grain_plan → grain_tree, postings, ids → columns → checked_file;
//!           id_order and claims work across segments
//! values    rows and values → value_column; scratch holds other records for one query
//! sharding  runs splits a snapshot by chunk; remote_ids builds one from other masters' ids
//! ```

mod builder;
mod catalog;
mod cell;
mod checked_file;
pub mod chunks;
mod claims;
mod columns;
mod dictionary;
mod error;
#[cfg(any(test, feature = "testing"))]
pub mod fixture;
mod grain_plan;
mod grain_tree;
mod id_order;
mod ids;
mod keys;
mod merge;
mod postings;
mod query;
mod remote_ids;
mod rows;
mod runs;
mod scratch;
mod segment;
mod segment_rows;
mod selection;
mod snapshot;
mod staging;
mod tables;
#[cfg(test)]
mod tests;
mod value_column;
#[cfg(test)]
mod value_tests;
mod values;
mod view;
mod writer;

use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

pub use cell::{Cell, Kind};
pub use claims::shared_types;
pub use error::{Damaged, IndexError, IsDamaged};
pub use id_order::{Hit, IdOrder};
pub use keys::KeySearch;
pub use query::QueryCost;
pub use remote_ids::RemoteIdsBuilder;
pub use rows::Rows;
pub use runs::ChunkRun;
pub use scratch::ScratchBuilder;
pub use selection::{Doc, Docs, Selection};
pub use snapshot::{Claim, Lookup, Snapshot};
pub use values::MAX_KEYS;
pub use writer::{IndexWriter, PrepareError};

use crate::chunks::StoredChunk;

/// How long a query waits for damaged segments to be rebuilt.
const REBUILD_TIMEOUT: Duration = Duration::from_secs(10);
const RETRIES: usize = 3;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The chunks of one scope.
pub type Inventory = Arc<[Arc<StoredChunk>]>;

/// The read handle of the index.
#[derive(Clone, Default)]
pub struct Index(Arc<RwLock<Arc<Snapshot>>>);

impl Index {
    /// Returns the current snapshot. It is immutable, and keeps its files and chunks on disk.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Describes any damage, for `status`.
    pub fn problem(&self) -> Option<String> {
        let is_damaged = self.snapshot().views.iter().any(|view| view.segment.file().is_damaged());
        is_damaged.then(|| "the index is damaged, and is not yet rebuilt; see the log".into())
    }

    /// Runs `query`, which must take its own snapshot. If it fails with [`Damaged`], waits for the
    /// rebuild and runs it again, up to `RETRIES` times.
    pub fn with_retries<T, E: IsDamaged>(
        &self,
        mut query: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        let deadline = Instant::now() + REBUILD_TIMEOUT;
        for _ in 0..RETRIES {
            match query() {
                Err(error) if error.is_damaged() => {}
                outcome => return outcome,
            }
            while self.snapshot().is_rebuilding() && Instant::now() < deadline {
                std::thread::sleep(POLL_INTERVAL);
            }
        }
        query()
    }

    /// Returns the previous snapshot, so that it is not dropped under the lock.
    fn swap(&self, snapshot: Snapshot) -> Arc<Snapshot> {
        let mut current = self.0.write().unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut current, snapshot.into())
    }
}
