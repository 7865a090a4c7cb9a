//! Finds the resources that a job names in the minion's current inventory.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering;

use anyhow::Result;
use brine_wire::minion::jobs::Part;

use super::Inventories;
use super::file::ChunkEntry;
use crate::resources::resource::Resource;

impl Inventories {
    /// Returns the part's resources without their grains, if the chunks from which the master took
    /// their ids are still in the inventory. Does no I/O.
    pub(crate) fn find_without_grains(&self, part: &Part) -> Option<Vec<Resource>> {
        let version = self.by_type.get().get(&part.rtype)?.versions.borrow().current.clone()?;
        let is_listed = !part.chunks.is_empty()
            && positions(&version.chunks(), part).len() == part.chunks.len();
        let resources = part.ids.lines().zip(0..);
        let resources =
            resources.map(|(id, index)| Resource { index, id: id.into(), packed: Vec::new() });
        is_listed.then(|| resources.collect())
    }

    /// Returns the part's resources that are still in the inventory. Reads from disk.
    pub(crate) fn find(&self, part: &Part) -> Result<Vec<Resource>> {
        let mut wanted: HashMap<_, _, foldhash::fast::RandomState> =
            part.ids.lines().zip(0..).collect();
        let mut found = Vec::with_capacity(wanted.len());
        if let Some(inventory) = self.by_type.get().get(&part.rtype)
            && let Some(version) = { inventory.versions.borrow().current.clone() }
        {
            let chunks = version.chunks();
            // If a named chunk no longer exists, its resources are probably near the others, or near
            // where the last lookup ended.
            let named = positions(&chunks, part);
            let first = named
                .first()
                .copied()
                .unwrap_or_else(|| inventory.last_found.load(Ordering::Relaxed));
            let others =
                (0..chunks.len()).map(|step| (first.saturating_sub(8) + step) % chunks.len());
            let others = others.filter(|position| named.binary_search(position).is_err());
            for position in named.iter().copied().chain(others) {
                let chunk = version
                    .read(chunks[position])
                    .inspect_err(|_| _ = inventory.request_refresh())?;
                found.extend(chunk.records().filter_map(|record| {
                    let index = wanted.remove(record.id)?;
                    Some(Resource {
                        index,
                        id: record.id.to_owned(),
                        packed: record.packed.to_vec(),
                    })
                }));
                if wanted.is_empty() {
                    inventory.last_found.store(position, Ordering::Relaxed);
                    break;
                }
            }
        }
        Ok(found)
    }
}

/// The ascending positions of the chunks that the part names.
fn positions(chunks: &[ChunkEntry], part: &Part) -> Vec<usize> {
    let named: HashSet<_, foldhash::fast::RandomState> =
        part.chunks.iter().chain(&part.chunk).collect();
    (0..chunks.len()).filter(|&position| named.contains(&chunks[position].name.hash)).collect()
}
