//! Decides which chunks' resources share a part of a job.
//!
//! A part costs a stored row, a task and an event, so scattered resources must not get one each.
//! Neighbouring chunks with few selected resources are grouped, and any other chunk stands alone.

use brine_wire::ChunkHash;
use foldhash::HashMap;

use crate::query::targeting::Resolved;

/// A chunk with at least this many selected resources stands alone.
const DENSE: u32 = 64;

/// A minion reads a part's chunks one after another, before it runs the function.
const MAX_CHUNKS: usize = 128;

#[derive(Default)]
pub(super) struct ChunkGroups {
    groups: Vec<Vec<ChunkHash>>,
    group_of: HashMap<ChunkHash, usize>,
}

impl ChunkGroups {
    pub(super) fn of(resolved: &Resolved) -> Self {
        let (Self { mut groups, mut group_of }, mut open) = (Self::default(), HashMap::default());
        for run in resolved.runs().filter(|run| run.count() < DENSE) {
            let group = open.entry(run.scope()).or_insert(groups.len());
            if groups.get(*group).is_none_or(|chunks| chunks.len() == MAX_CHUNKS) {
                *group = groups.len();
                groups.push(Vec::new());
            }
            groups[*group].push(run.chunk());
            group_of.insert(run.chunk(), *group);
        }
        Self { groups, group_of }
    }

    /// The first chunk of the chunk's group.
    pub(super) fn first(&self, chunk: ChunkHash) -> ChunkHash {
        self.members(&chunk)[0]
    }

    /// All chunks of the chunk's group.
    pub(super) fn members<'a>(&'a self, chunk: &'a ChunkHash) -> &'a [ChunkHash] {
        self.group_of.get(chunk).map_or(std::slice::from_ref(chunk), |&group| &self.groups[group])
    }
}
