//! Resolves a target to the minions and resources that it selects.
//!
//! The index finds the docs. This module adds what the index does not know: minions that have sent
//! no grains yet, which literal ids name a minion, labels, names that several minions claim, and
//! which resources a job excludes.

mod collectors;
mod conflicts;
#[cfg(test)]
mod conformance;
pub(crate) mod distributed;
mod entities;
#[cfg(test)]
mod equivalence;
mod explain;
mod first;
#[cfg(test)]
mod fixture;
pub(crate) mod hints;
mod per_host;
mod records;
pub(crate) mod split_pairs;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use brine_matchers::{Entity, Target};
use brine_wire::{MinionId, ResourceType, Scope};

pub(crate) use collectors::{CollectorStatus, Collectors};
use conflicts::ClaimResolution;
pub(crate) use conflicts::Conflict;
pub(crate) use entities::SelectedEntity;
pub(crate) use explain::explain;
pub(crate) use records::Row;

use brine_index::{ChunkRun, QueryCost, Selection, Snapshot};

use crate::inventory::shards::{QueryResult, ScatterGather};

/// The inputs to resolving a target, besides the target and the index.
#[derive(Clone, Copy)]
pub(crate) struct ResolveContext<'a> {
    /// Used only to add minions that have sent no grains. Anything published can be selected,
    /// accepted or not.
    pub(crate) accepted: &'a BTreeSet<MinionId>,
    pub(crate) collector_status: &'a CollectorStatus,
    /// Set for a job, which excludes per-host resources that its target does not explicitly select.
    pub(crate) per_host: Option<per_host::PerHostFlag<'a>>,
}

/// What a target selects in one snapshot, which this keeps alive. Uses a few bits per resource.
pub(crate) struct Resolved {
    snapshot: Arc<Snapshot>,
    target: Target,
    /// Has one doc for each `type:id`.
    selection: Selection,
    resolution: ClaimResolution,
    unindexed: UnindexedMinions,
    /// Fetches the records that are on other masters.
    scatter: Option<ScatterGather>,
}

/// Finds what `target` selects. May read chunks, so call it on a blocking thread.
///
/// Fails if a regex hits its backtracking limit or needed data is unreadable.
pub(crate) fn resolve(
    snapshot: Arc<Snapshot>,
    context: ResolveContext<'_>,
    target: &Target,
) -> QueryResult<Resolved> {
    let target = with_minion_ids(target, snapshot.minions(), context.accepted);
    let mut selection = snapshot.select(&target, &mut QueryCost::default())?;
    if let Some(per_host_flag) = context.per_host {
        per_host::exclude(&snapshot, &target, per_host_flag, &mut selection)?;
    }
    let resolution =
        conflicts::resolve_claims(&snapshot, &target, context.collector_status, &mut selection)?;
    let unindexed = UnindexedMinions::evaluate(snapshot.minions(), context.accepted, &target)?;
    Ok(Resolved { snapshot, target, selection, resolution, unindexed, scatter: None })
}

impl Resolved {
    pub(crate) fn len(&self) -> u64 {
        self.selection.len() + self.unindexed.selected.len() as u64
    }

    /// The minions that were omitted because the result depends on grains that they have not sent.
    pub(crate) fn undecided(&self) -> &[MinionId] {
        &self.unindexed.undecided
    }

    /// The selected minions that have sent no grains, as before their first connection.
    pub(crate) fn without_grains(&self) -> BTreeSet<MinionId> {
        self.unindexed.selected.iter().map(|scope| scope.minion.clone()).collect()
    }

    /// Counts the selection by type, omitting zero counts. Minions count under the type `minion`.
    pub(crate) fn count_by_type(&self) -> BTreeMap<ResourceType, u64> {
        let mut counts = self.snapshot.count_by_type(&self.selection);
        for scope in &self.unindexed.selected {
            *counts.entry(scope.rtype.clone()).or_default() += 1;
        }
        counts
    }

    pub(crate) fn counts(self) -> Counts {
        Counts { by_type: self.count_by_type(), undecided: self.unindexed.undecided }
    }

    /// The scopes that a job can be sent to: those of the selection, excluding its
    /// [conflicts](Self::conflicts).
    pub(crate) fn scopes(&self) -> BTreeSet<&Scope> {
        let mut undisputed = self.selection.clone();
        undisputed -= &self.resolution.conflicted;
        let indexed = self.snapshot.runs(&undisputed).map(|run| run.scope());
        indexed.chain(&self.unindexed.selected).collect()
    }

    /// The docs of the same snapshot that another target matches. `None` if that cannot be told
    /// here, as when other masters have the grains. Blocks on the disk.
    pub(crate) fn matching(&self, other: &Target) -> Option<Selection> {
        let is_decidable = self.scatter.is_none() && !other.needs_pillar();
        is_decidable.then(|| self.snapshot.select(other, &mut QueryCost::default()).ok())?
    }

    /// The selected resources by chunk, in storage order.
    pub(crate) fn runs(&self) -> impl Iterator<Item = ChunkRun<'_, '_>> {
        self.snapshot.runs(&self.selection).filter(|run| !run.scope().rtype.is_minion())
    }

    /// The selected minions, in order. Excludes minions of which only resources are selected.
    pub(crate) fn minions(&self) -> Vec<MinionId> {
        let scopes = self.scopes().into_iter().filter(|scope| scope.rtype.is_minion());
        scopes.map(|scope| scope.minion.clone()).collect()
    }

    #[cfg(test)]
    pub(crate) fn entities(&self) -> Vec<SelectedEntity<'_>> {
        self.iter().map(Result::unwrap).collect()
    }
}

/// Flattens a `Result` of an iterator: an `Err` becomes the only item.
fn flatten_result<T, E>(
    items: Result<impl Iterator<Item = Result<T, E>>, E>,
) -> impl Iterator<Item = Result<T, E>> {
    let (items, error) = match items {
        Ok(items) => (Some(items), None),
        Err(error) => (None, Some(Err(error))),
    };
    error.into_iter().chain(items.into_iter().flatten())
}

/// The counts of a [`Resolved`], without its ids.
pub(crate) struct Counts {
    pub(crate) by_type: BTreeMap<ResourceType, u64>,
    pub(crate) undecided: Vec<MinionId>,
}

/// The accepted minions that have sent no grains, ordered by id.
#[derive(Default)]
struct UnindexedMinions {
    selected: Vec<Scope>,
    undecided: Vec<MinionId>,
}

impl UnindexedMinions {
    fn evaluate(
        indexed_minions: &BTreeSet<MinionId>,
        accepted: &BTreeSet<MinionId>,
        target: &Target,
    ) -> QueryResult<Self> {
        let (mut unindexed, rtype) = (Self::default(), ResourceType::minion());
        for minion in accepted.difference(indexed_minions) {
            match target.matches(&Entity::new(minion.as_str(), &rtype, minion, None))? {
                Some(true) => {
                    unindexed.selected.push(Scope { minion: minion.clone(), rtype: rtype.clone() })
                }
                Some(false) => {}
                None => unindexed.undecided.push(minion.clone()),
            }
        }
        Ok(unindexed)
    }
}

/// Reserves minions' ids in the target. A minion whose grains came from a peer was accepted there,
/// so its id is reserved too.
fn with_minion_ids(
    target: &Target,
    indexed_minions: &BTreeSet<MinionId>,
    accepted: &BTreeSet<MinionId>,
) -> Target {
    let mut target = target.clone();
    target.reserve_minion_ids(&|id| accepted.contains(id) || indexed_minions.contains(id));
    target
}
