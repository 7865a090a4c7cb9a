//! Narrows a selection to one page of it, so that only that page's records are read.

use std::ops::Bound;

use super::Resolved;
use crate::inventory::shards::QueryResult;

impl Resolved {
    /// Keeps at least the first `count` entities whose id is after `after`, and those that have
    /// that id.
    pub(crate) fn keep_first(&mut self, after: &str, count: usize) -> QueryResult<()> {
        let (from, to) = (Bound::Included(after), Bound::Unbounded);
        let later = self.snapshot.ids_between(&self.selection, from, to)?;
        let (mut order, mut hits) = (self.snapshot.in_id_order(&later)?, Vec::new());
        let (mut kept, mut found) = (self.snapshot.select_none(), 0);
        while found < count && order.next_id(&mut hits)? {
            for hit in &hits {
                kept.insert(hit.doc());
                found += usize::from(hit.id != after);
            }
        }
        self.selection = kept;
        Ok(())
    }
}
