//! A selection as a list: in order, and each member with the label that its answer is shown under.

use std::borrow::Cow;
use std::collections::BTreeMap;

use brine_wire::{ChunkHash, ResourceType, Scope};

use super::Resolved;
use crate::index::{Hit, IdOrder};

/// One selected minion or resource.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Member<'a> {
    pub(crate) id: &'a str,
    /// For a resource in conflict, the first of the claims that matched.
    pub(crate) scope: &'a Scope,
    /// The target asked for it by its exact id or by `T@`.
    pub(crate) named: bool,
    /// It is one of the [conflicts](Resolved::conflicts).
    pub(crate) in_conflict: bool,
    /// `None` for a minion that has sent no grains.
    pub(crate) chunk: Option<ChunkHash>,
    qualified: bool,
}

impl<'a> Member<'a> {
    /// The id, or `type:id` for a resource whose id alone would be ambiguous in this answer.
    pub(crate) fn label(&self) -> Cow<'a, str> {
        if self.qualified {
            format!("{}:{}", self.scope.rtype, self.id).into()
        } else {
            self.id.into()
        }
    }
}

impl Resolved {
    /// Streams the members in code point order of id. Of those with one id, a minion comes first
    /// and the others by type.
    pub(crate) fn iter(&self) -> impl Iterator<Item = Member<'_>> + Send {
        let mut members = Members {
            resolved: self,
            order: self.snapshot.in_id_order(&self.selection),
            next_hits: Vec::new(),
            newcomers: &self.newcomers.selected,
            types: self.count_by_type(),
            last_first: Vec::new(),
        };
        members.order.next_id(&mut members.next_hits);
        members
    }
}

struct Members<'a> {
    resolved: &'a Resolved,
    order: IdOrder<'a>,
    /// The docs with the lowest id that has not been reached.
    next_hits: Vec<Hit<'a>>,
    newcomers: &'a [Scope],
    types: BTreeMap<ResourceType, u64>,
    /// What is left of the members with the current id.
    last_first: Vec<Member<'a>>,
}

impl<'a> Iterator for Members<'a> {
    type Item = Member<'a>;

    fn next(&mut self) -> Option<Member<'a>> {
        if self.last_first.is_empty() {
            self.take_next_id()?;
        }
        self.last_first.pop()
    }
}

impl<'a> Members<'a> {
    fn take_next_id(&mut self) -> Option<()> {
        let indexed = self.next_hits.first().map(Hit::id);
        let newcomer = self.newcomers.first().map(|scope| scope.minion.as_str());
        let id = indexed.into_iter().chain(newcomer).min()?;
        let Resolved { target, conflicted, .. } = self.resolved;
        let member = |scope: &'a Scope, chunk, in_conflict| {
            let named = target.names(id, &scope.rtype);
            Member { id, scope, named, in_conflict, chunk, qualified: false }
        };
        if newcomer == Some(id) {
            self.last_first.push(member(self.newcomers.split_off_first()?, None, false));
        }
        if newcomer.is_none() || indexed == Some(id) {
            for hit in &self.next_hits {
                let (scope, chunk) = hit.place();
                self.last_first.push(member(scope, Some(chunk), conflicted.contains(hit)));
            }
            self.order.next_id(&mut self.next_hits);
        }
        if self.last_first.len() > 1 || self.is_a_label(id) {
            let members = &mut self.last_first;
            members
                .iter_mut()
                .for_each(|member| member.qualified = !member.scope.rtype.is_minion());
            members
                .sort_by_key(|member| std::cmp::Reverse((member.qualified, &member.scope.rtype)));
        }
        Some(())
    }

    /// Whether `text` is the `type:id` under which some member is shown. An id may hold a colon.
    fn is_a_label(&self, text: &str) -> bool {
        let Some((rtype, id)) = text.split_once(':') else { return false };
        if !self.types.contains_key(rtype) {
            return false;
        }
        let Resolved { snapshot, selection, newcomers, .. } = self.resolved;
        let hits = snapshot.with_id(id).filter(|hit| selection.contains(hit));
        let types: Vec<_> = hits.map(|hit| &hit.scope().rtype).collect();
        let is_newcomer =
            || newcomers.selected.binary_search_by_key(&id, |s| s.minion.as_str()).is_ok();
        types.iter().any(|found| found.as_str() == rtype && !found.is_minion())
            && (types.len() > 1 || is_newcomer() || self.is_a_label(id))
    }
}
