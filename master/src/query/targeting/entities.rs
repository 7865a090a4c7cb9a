//! Lists the selected minions and resources in order, with the label under which each one's return
//! is shown.

use std::borrow::Cow;
use std::collections::BTreeMap;

use brine_index::{Doc, Hit, IdOrder, Lookup};
use brine_wire::{ChunkHash, ResourceType, Scope};

use super::{Resolved, flatten_result};
use crate::inventory::shards::QueryResult;

/// One selected minion or resource.
#[derive(Debug, Clone)]
pub(crate) struct SelectedEntity<'a> {
    pub(crate) id: String,
    /// For a resource in conflict, the first of the claims that matched.
    pub(crate) scope: &'a Scope,
    /// Whether the target selected it by exact id or by `T@`.
    pub(crate) named: bool,
    /// It is one of the [conflicts](Resolved::conflicts).
    pub(crate) in_conflict: bool,
    /// `None` for a minion that has sent no grains.
    pub(crate) chunk: Option<ChunkHash>,
    /// Likewise.
    pub(crate) doc: Option<Doc>,
    qualified: bool,
}

impl SelectedEntity<'_> {
    /// The id, or `type:id` for a resource whose id alone would be ambiguous in this selection.
    pub(crate) fn label(&self) -> Cow<'_, str> {
        if self.qualified {
            format!("{}:{}", self.scope.rtype, self.id).into()
        } else {
            self.id.as_str().into()
        }
    }
}

impl Resolved {
    /// Streams the entities in code point order of id. Among those with the same id, a minion comes
    /// first, then resources by type. Ids are read from the index; items after an error are not
    /// valid.
    pub(crate) fn iter(&self) -> impl Iterator<Item = QueryResult<SelectedEntity<'_>>> + Send {
        flatten_result(SelectedEntities::new(self))
    }
}

struct SelectedEntities<'a> {
    resolved: &'a Resolved,
    order: IdOrder<'a>,
    lookup: Lookup<'a>,
    /// The docs with the lowest id not yet yielded.
    next_hits: Vec<Hit<'a>>,
    unindexed: &'a [Scope],
    types: BTreeMap<ResourceType, u64>,
    /// The remaining entities with the current id, in reverse order.
    pending: Vec<SelectedEntity<'a>>,
}

impl<'a> Iterator for SelectedEntities<'a> {
    type Item = QueryResult<SelectedEntity<'a>>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.pending.is_empty()
            && let Err(error) = self.take_next_id()
        {
            return Some(Err(error));
        }
        self.pending.pop().map(Ok)
    }
}

impl<'a> SelectedEntities<'a> {
    fn new(resolved: &'a Resolved) -> QueryResult<Self> {
        let mut entities = Self {
            resolved,
            order: resolved.snapshot.in_id_order(&resolved.selection)?,
            lookup: resolved.snapshot.lookup(&resolved.selection),
            next_hits: Vec::new(),
            unindexed: &resolved.unindexed.selected,
            types: resolved.count_by_type(),
            pending: Vec::new(),
        };
        entities.order.next_id(&mut entities.next_hits)?;
        Ok(entities)
    }

    fn take_next_id(&mut self) -> QueryResult<()> {
        let indexed = self.next_hits.first().map(|hit| hit.id.as_str());
        let next_unindexed = self.unindexed.first().map(|scope| scope.minion.as_str());
        let Some(id) = indexed.into_iter().chain(next_unindexed).min() else { return Ok(()) };
        let (is_unindexed, is_indexed) =
            (next_unindexed == Some(id), next_unindexed.is_none() || indexed == Some(id));
        let Resolved { target, resolution, .. } = self.resolved;
        let entity = |id: String, scope: &'a Scope, (chunk, doc), in_conflict| {
            let named = target.names(&id, &scope.rtype);
            SelectedEntity { id, scope, named, in_conflict, chunk, doc, qualified: false }
        };
        let mut entities = std::mem::take(&mut self.pending);
        if is_unindexed && let Some(scope) = self.unindexed.split_off_first() {
            entities.push(entity(scope.minion.to_string(), scope, (None, None), false));
        }
        if is_indexed {
            for hit in self.next_hits.drain(..) {
                let ((scope, chunk), in_conflict) =
                    (hit.scope_and_chunk(), resolution.conflicted.has(hit.doc()));
                let place = (Some(chunk), Some(hit.doc()));
                entities.push(entity(hit.id, scope, place, in_conflict));
            }
            self.order.next_id(&mut self.next_hits)?;
        }
        if entities.len() > 1 || self.is_label(&entities[0].id)? {
            entities
                .iter_mut()
                .for_each(|entity| entity.qualified = !entity.scope.rtype.is_minion());
            entities
                .sort_by_key(|entity| std::cmp::Reverse((entity.qualified, &entity.scope.rtype)));
        }
        self.pending = entities;
        Ok(())
    }

    /// Whether `text` equals the `type:id` label of some selected entity. An id may itself contain
    /// a colon.
    fn is_label(&mut self, text: &str) -> QueryResult<bool> {
        let Some((rtype, id)) = text.split_once(':') else { return Ok(false) };
        if !self.types.contains_key(rtype) {
            return Ok(false);
        }
        let types = Vec::from_iter(self.lookup.with_id(id)?.iter().map(|hit| &hit.scope().rtype));
        let unindexed = &self.resolved.unindexed.selected;
        let is_unindexed = || unindexed.binary_search_by_key(&id, |s| s.minion.as_str()).is_ok();
        Ok(types.iter().any(|found| found.as_str() == rtype && !found.is_minion())
            && (types.len() > 1 || is_unindexed() || self.is_label(id)?))
    }
}
