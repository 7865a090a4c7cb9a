//! Immutable snapshots of the index, and sets of docs within them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, Range};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::anyhow;
use brine_matchers::Target;
use brine_wire::value::Map;
use brine_wire::{MinionId, ResourceType, Scope};
use roaring::RoaringBitmap;

use super::columns::{Texts, partition_point};
use super::error::{IndexError, Result};
use super::id_order::{Hit, IdOrder};
use super::ids::{IdLookup, SortedIds};
use super::postings::BitmapBuilder;
use super::query::{self, QueryCost};
use super::segment::Column;
use super::selection::{Doc, Selection};
use super::view::{ChunkPick, SegmentView};

/// Narrows a range of a segment's sorted ids.
type FindRanks<'a> = dyn Fn(&mut Texts<'_>, Range<usize>) -> Result<Range<usize>> + 'a;

/// A record's scope and grains.
pub type Claim = (Scope, Map);

/// Looks up ids within a selection. Fastest when ids are looked up in ascending order.
pub struct Lookup<'a> {
    snapshot: &'a Snapshot,
    among: &'a Selection,
    /// One lookup for each segment that has selected docs, with the segment's index.
    views: Vec<(usize, IdLookup<'a>)>,
}

impl<'a> Lookup<'a> {
    pub fn with_id(&mut self, id: &str) -> Result<Vec<Hit<'a>>> {
        let mut hits = Vec::new();
        for (view, lookup) in &mut self.views {
            let (view, segment) = (*view, &*self.snapshot.views[*view].segment);
            let docs = lookup.docs_with(id)?.into_iter();
            let docs = docs.filter(|&doc| self.among.0[view].contains(doc));
            hits.extend(docs.map(|doc| Hit { id: id.to_owned(), view, doc, segment }));
        }
        Ok(hits)
    }
}

/// What [`Snapshot::claims_on`] caches.
pub(super) struct ClaimCache {
    /// The docs of the types that several minions have.
    pub(super) shared_type_docs: Selection,
    pub(super) contested: OnceLock<Selection>,
    /// Held during the scan, so that concurrent queries run it only once.
    pub(super) scan_lock: Mutex<()>,
    /// The total cost of lookups so far. Once it exceeds the cost of the scan, the scan is run.
    pub(super) lookup_cost: AtomicU64,
}

/// All published inventories, none of them half-updated. Data that needs a pass over all scopes is
/// computed lazily by queries, to keep publishing cheap.
#[derive(Default)]
pub struct Snapshot {
    pub(super) views: Vec<Arc<SegmentView>>,
    /// The scopes that are too damaged to index. A query that needs one fails.
    pub(super) lost: BTreeSet<Scope>,
    pub(super) claims: OnceLock<ClaimCache>,
    minions: OnceLock<BTreeSet<MinionId>>,
}

impl Snapshot {
    pub(super) fn new(views: Vec<Arc<SegmentView>>) -> Self {
        Self { views, ..Self::default() }
    }

    /// The minions whose own grains are published.
    pub fn minions(&self) -> &BTreeSet<MinionId> {
        self.minions.get_or_init(|| {
            let minions = self.scopes().filter(|scope| scope.rtype.is_minion());
            minions.map(|scope| scope.minion.clone()).collect()
        })
    }

    /// Returns the grains of `type:id` from each minion that claims it, ordered by minion id.
    pub fn find(&self, rtype: &ResourceType, id: &str) -> Result<Vec<Claim>> {
        self.check_not_lost(|scope| {
            scope.rtype == *rtype && (!rtype.is_minion() || scope.minion.as_str() == id)
        })?;
        let (of_type, mut rows) = (self.of_types(|it| it == rtype), self.rows(&[]));
        let mut found = Vec::new();
        for hit in self.lookup(&of_type).with_id(id)? {
            found.push((hit.scope().clone(), rows.record(hit.doc())?.grains(rtype)));
        }
        found.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(found)
    }

    /// Returns the docs that the per-record matcher would select.
    pub fn select(&self, target: &Target, cost: &mut QueryCost) -> Result<Selection> {
        // A lost minion that matches regardless of grains is not needed: it is selected as one
        // without grains.
        self.check_not_lost(|scope| {
            let scope_match = target.matches_scope(scope);
            scope_match.is_none_or(|is_selected| is_selected && !scope.rtype.is_minion())
        })?;
        let docs = self.views.iter().map(|view| query::select(view, target, cost));
        docs.collect::<Result<_>>().map(Selection)
    }

    pub fn select_none(&self) -> Selection {
        Selection(vec![RoaringBitmap::new(); self.views.len()])
    }

    /// All live docs of the types that `keep` accepts.
    pub fn of_types(&self, keep: impl Fn(&ResourceType) -> bool) -> Selection {
        let docs = self.views.iter().map(|view| {
            let types = view.segment.by_type().iter().filter(|(rtype, _)| keep(rtype));
            types.fold(RoaringBitmap::new(), |all, (_, docs)| all | docs) & &view.live
        });
        Selection(docs.collect())
    }

    /// All live docs of a type. Fails if one of its scopes is lost.
    pub fn of_type(&self, rtype: &ResourceType) -> Result<Selection> {
        self.check_not_lost(|scope| scope.rtype == *rtype)?;
        Ok(self.of_types(|it| it == rtype))
    }

    /// All live docs of the scopes that `keep` accepts.
    pub fn of_scopes(&self, keep: impl Fn(&Scope) -> bool) -> Selection {
        Selection(self.views.iter().map(|view| view.live_in(&keep)).collect())
    }

    /// The docs of the selection whose records are on this master.
    pub fn local(&self, selection: &Selection) -> Selection {
        let views = self.views.iter().zip(&selection.0);
        let docs =
            views.map(|(view, docs)| if view.is_remote() { <_>::default() } else { docs.clone() });
        Selection(docs.collect())
    }

    #[inline]
    pub fn scope_of(&self, doc: Doc) -> &Scope {
        let segment = &self.views[doc.view()].segment;
        &segment.slots()[segment.slot_of(doc.doc)].scope
    }

    /// The docs of the selection whose ids are in a range, compared bytewise.
    pub fn ids_between(
        &self,
        selection: &Selection,
        from: Bound<&str>,
        to: Bound<&str>,
    ) -> Result<Selection> {
        self.with_ranks(selection, &|ids, all| {
            let mut count = |limit: &str, with_equal: bool| {
                partition_point(all.clone(), |rank| {
                    let order = ids.get(rank)?.cmp(limit.as_bytes());
                    Ok(order.is_lt() || with_equal && order.is_eq())
                })
            };
            let start = match from {
                Bound::Included(id) => count(id, false)?,
                Bound::Excluded(id) => count(id, true)?,
                Bound::Unbounded => all.start,
            };
            Ok(start..match to {
                Bound::Included(id) => count(id, true)?,
                Bound::Excluded(id) => count(id, false)?,
                Bound::Unbounded => all.end,
            })
        })
    }

    pub fn ids_with_prefix(&self, selection: &Selection, prefix: &str) -> Result<Selection> {
        self.with_ranks(selection, &|ids, all| ids.starting_with(all, prefix.as_bytes()))
    }

    /// The docs of the selection whose scope and id `keep` accepts.
    pub fn filter(
        &self,
        selection: &Selection,
        keep: impl Fn(&Scope, &str) -> Result<bool>,
    ) -> Result<Selection> {
        let views = self.views.iter().zip(&selection.0).map(|(view, docs)| {
            let segment = &*view.segment;
            let (mut ids, mut kept) =
                (SortedIds::new(segment, docs)?, BitmapBuilder::new(segment.docs()));
            while let Some((doc, id)) = ids.next()? {
                if keep(&segment.slots()[segment.slot_of(doc)].scope, id)? {
                    kept.add(doc);
                }
            }
            Ok(kept.finish())
        });
        views.collect::<Result<_>>().map(Selection)
    }

    pub fn lookup<'a>(&'a self, among: &'a Selection) -> Lookup<'a> {
        let views = self.views.iter().enumerate().filter(|(index, _)| !among.0[*index].is_empty());
        let views = views.map(|(index, view)| (index, IdLookup::new(&view.segment)));
        Lookup { snapshot: self, among, views: views.collect() }
    }

    pub fn in_id_order(&self, selection: &Selection) -> Result<IdOrder<'_>> {
        IdOrder::new(self.views.iter().map(|view| &*view.segment).zip(&selection.0))
    }

    /// Groups the selection's local records by chunk, in no particular order.
    pub fn picks(&self, selection: &Selection) -> impl Iterator<Item = ChunkPick<'_>> {
        let views = self.views.iter().zip(&selection.0).filter(|(view, _)| !view.is_remote());
        views.flat_map(|(view, docs)| view.picks(docs)).map(|(_, pick)| pick)
    }

    /// Counts the selected docs by type, omitting zero counts.
    pub fn count_by_type(&self, selection: &Selection) -> BTreeMap<ResourceType, u64> {
        let mut counts = BTreeMap::new();
        for (view, selected) in self.views.iter().zip(&selection.0) {
            for (rtype, docs) in view.segment.by_type() {
                if let count @ 1.. = docs.intersection_len(selected) {
                    *counts.entry(rtype.clone()).or_default() += count;
                }
            }
        }
        counts
    }

    /// The scope of each chunk that has a live doc.
    pub fn scopes(&self) -> impl Iterator<Item = &Scope> {
        self.views.iter().flat_map(|view| {
            let slots = view.segment.slots().iter().filter(|it| {
                view.live.contains(it.first_doc) || view.live.range(it.docs()).next().is_some()
            });
            slots.map(|slot| &slot.scope)
        })
    }

    /// Whether a damaged segment has an intact chunk, which is about to be reindexed.
    pub(super) fn is_rebuilding(&self) -> bool {
        let damaged = self.views.iter().filter(|view| view.segment.file().is_damaged());
        damaged.flat_map(|view| view.chunks.iter().flatten()).any(|chunk| !chunk.is_damaged())
    }

    /// The docs of the selection in the range of ranks that `find` gives for each segment.
    fn with_ranks(&self, selection: &Selection, find: &FindRanks<'_>) -> Result<Selection> {
        let mut found = selection.clone();
        for (view, docs) in self.views.iter().zip(&mut found.0).filter(|(_, it)| !it.is_empty()) {
            let segment = &*view.segment;
            let (mut doc_of_rank, mut ranked) =
                (segment.numbers(Column::DocOfRank), BitmapBuilder::new(segment.docs()));
            for rank in find(&mut segment.ids(), 0..segment.docs() as usize)? {
                ranked.add(doc_of_rank.get(rank)?);
            }
            *docs &= ranked.finish();
        }
        Ok(found)
    }

    /// Fails if a needed scope is lost.
    fn check_not_lost(&self, is_needed: impl Fn(&Scope) -> bool) -> Result<()> {
        if let Some(scope) = self.lost.iter().find(|scope| is_needed(scope)) {
            return Err(IndexError::Other(anyhow!(
                "the answer would be incomplete: {scope} is damaged on this master's disk, until \
                 its minion or a peer sends it again; a target can rule it out with T@ or M@"
            )));
        }
        Ok(())
    }
}
