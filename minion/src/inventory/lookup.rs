//! Finds the resources that a job names in the minion's current inventory.

use std::collections::HashMap;
use std::sync::atomic::Ordering;

use anyhow::Result;
use brine_wire::jobs::Part;

use super::Inventories;
use crate::resources::Resource;

impl Inventories {
    /// Returns those of the part's resources that the minion still lists. It reads the disk.
    pub(crate) fn find(&self, part: &Part) -> Result<Vec<Resource>> {
        let mut sought: HashMap<_, _, foldhash::fast::RandomState> =
            part.ids.lines().zip(0..).collect();
        let mut found = Vec::with_capacity(sought.len());
        if let Some(stock) = self.stocks.get().get(&part.rtype)
            && let Some(edition) = { stock.shelf.borrow().current.clone() }
        {
            let chunks = edition.chunks();
            // If the chunk has changed since, its resources are likely to lie near the last part's.
            let named = chunks.iter().position(|chunk| Some(chunk.name.hash) == part.chunk);
            let first =
                named.unwrap_or_else(|| stock.last_found.load(Ordering::Relaxed).saturating_sub(8));
            for at in (first..first + chunks.len()).map(|at| at % chunks.len()) {
                let chunk = edition.read(chunks[at]).inspect_err(|_| _ = stock.request())?;
                found.extend(chunk.records().filter_map(|record| {
                    let index = sought.remove(record.id)?;
                    Some(Resource {
                        index,
                        id: record.id.to_owned(),
                        packed: record.packed.to_vec(),
                    })
                }));
                if sought.is_empty() {
                    stock.last_found.store(at, Ordering::Relaxed);
                    break;
                }
            }
        }
        Ok(found)
    }
}
