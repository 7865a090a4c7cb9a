//! What is published at one moment, and sets of docs within it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{BitAnd, SubAssign};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, bail};
use brine_common::target::Target;
use brine_wire::value::Map;
use brine_wire::{MinionId, Record, ResourceType, Scope};
use roaring::RoaringBitmap;

use super::claims::Claims;
use super::id_order::{Hit, IdOrder};
use super::ids::{IdLookup, SortedIds};
use super::postings::Gather;
use super::query::{self, Effort};
use super::segment::Segment;
use crate::chunks::StoredChunk;

/// A segment, and what is published of it.
#[derive(Clone)]
pub(super) struct Part {
    pub(super) segment: Arc<Segment>,
    pub(super) live: RoaringBitmap,
    /// For each slot, its chunk if that is published. Empty if the segment is gathered.
    pub(super) chunks: Vec<Option<Arc<StoredChunk>>>,
}

impl Part {
    pub(super) fn is_gathered(&self) -> bool {
        self.chunks.is_empty()
    }

    /// The live docs of the scopes that `keep` picks.
    pub(super) fn live_in(&self, keep: impl Fn(&Scope) -> bool) -> RoaringBitmap {
        let mut docs = RoaringBitmap::new();
        for slot in self.segment.slots().iter().filter(|slot| keep(&slot.scope)) {
            docs.insert_range(slot.docs());
        }
        docs & &self.live
    }

    /// Splits live docs by their chunks.
    pub(super) fn picks(&self, docs: &RoaringBitmap) -> impl Iterator<Item = (u32, ChunkPick<'_>)> {
        let mut next = docs.min();
        std::iter::from_fn(move || {
            let slot = self.segment.slot_of(next?);
            let range = self.segment.slots()[slot].docs();
            next = docs.range(range.end..).next();
            let chunk = self.chunks[slot].as_ref().expect("a live doc has its chunk");
            let ordinals = docs.range(range.clone()).map(|doc| doc - range.start);
            let ordinals = RoaringBitmap::from_sorted_iter(ordinals).expect("docs ascend");
            Some((range.start, ChunkPick { chunk, ordinals }))
        })
    }
}

/// Some records of one chunk.
pub(crate) struct ChunkPick<'a> {
    pub(crate) chunk: &'a Arc<StoredChunk>,
    /// The records' places in the chunk, from zero.
    pub(crate) ordinals: RoaringBitmap,
}

impl ChunkPick<'_> {
    /// Reads the chunk, and visits the picked records with their ordinals.
    pub(crate) fn read(&self, mut visit: impl FnMut(u32, Record<'_>) -> Result<()>) -> Result<()> {
        let chunk = self.chunk.read()?;
        let mut records = (0..).zip(chunk.records());
        let mut picked =
            self.ordinals.iter().map_while(|wanted| records.find(|(at, _)| *at == wanted));
        picked.try_for_each(|(ordinal, record)| visit(ordinal, record))
    }
}

/// The scope that has a record, and the record's grains.
pub(crate) type Claim = (Scope, Map);

/// Live docs of the snapshot that it came from: a bitmap for each part.
#[derive(Clone)]
pub(crate) struct Selection(pub(super) Vec<RoaringBitmap>);

impl Selection {
    pub(crate) fn len(&self) -> u64 {
        self.0.iter().map(RoaringBitmap::len).sum()
    }

    pub(crate) fn contains(&self, hit: &Hit<'_>) -> bool {
        self.0[hit.part].contains(hit.doc)
    }

    pub(crate) fn insert(&mut self, hit: &Hit<'_>) {
        self.0[hit.part].insert(hit.doc);
    }
}

impl BitAnd for &Selection {
    type Output = Selection;

    fn bitand(self, other: Self) -> Selection {
        Selection(self.0.iter().zip(&other.0).map(|(own, other)| own & other).collect())
    }
}

impl SubAssign<&Self> for Selection {
    fn sub_assign(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| *own -= other);
    }
}

/// Looks up ids among some docs of a snapshot, which is fastest in ascending order.
pub(crate) struct Lookup<'a> {
    snapshot: &'a Snapshot,
    among: &'a Selection,
    /// By the number of the part, for those that have any of the docs.
    parts: Vec<(usize, IdLookup<'a>)>,
}

impl<'a> Lookup<'a> {
    pub(crate) fn with_id(&mut self, id: &str) -> Result<Vec<Hit<'a>>> {
        let mut hits = Vec::new();
        for (part, lookup) in &mut self.parts {
            let (part, segment) = (*part, &*self.snapshot.parts[*part].segment);
            let docs = lookup.docs_with(id)?.into_iter();
            let docs = docs.filter(|&doc| self.among.0[part].contains(doc));
            hits.extend(docs.map(|doc| Hit { id: id.to_owned(), part, doc, segment }));
        }
        Ok(hits)
    }
}

/// Every published inventory, each of them whole. What takes a pass over all scopes is worked out
/// by the first query that needs it, so that publishing does not pay for it.
#[derive(Default)]
pub(crate) struct Snapshot {
    pub(super) parts: Vec<Arc<Part>>,
    /// The scopes that are too damaged to be indexed. A query that needs one fails.
    pub(super) lost: BTreeSet<Scope>,
    pub(super) claims: OnceLock<Claims>,
    minions: OnceLock<BTreeSet<MinionId>>,
}

impl Snapshot {
    pub(super) fn new(parts: Vec<Arc<Part>>) -> Self {
        Self { parts, ..Self::default() }
    }

    /// The minions whose own grains are published.
    pub(crate) fn minions(&self) -> &BTreeSet<MinionId> {
        self.minions.get_or_init(|| {
            let minions = self.scopes().filter(|scope| scope.rtype.is_minion());
            minions.map(|scope| scope.minion.clone()).collect()
        })
    }

    /// The grains of `type:id`, from each minion that claims it, in the order of the minions' ids.
    pub(crate) fn find(&self, rtype: &ResourceType, id: &str) -> Result<Vec<Claim>> {
        self.require(|scope| {
            scope.rtype == *rtype && (!rtype.is_minion() || scope.minion.as_str() == id)
        })?;
        let (of_type, mut claims) = (self.of_types(|it| it == rtype), self.nothing());
        self.lookup(&of_type).with_id(id)?.iter().for_each(|hit| claims.insert(hit));
        let mut found = Vec::new();
        for pick in self.picks(&claims) {
            pick.read(|_, record| {
                found.push((pick.chunk.scope().clone(), record.grains(rtype)));
                Ok(())
            })?;
        }
        found.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(found)
    }

    /// The docs that the plain matcher would select.
    pub(crate) fn select(&self, target: &Target, effort: &mut Effort) -> Result<Selection> {
        // A minion that is selected whatever its grains is found among those that have none.
        self.require(|scope| {
            let verdict = target.verdict_on_scope(scope);
            verdict.is_none_or(|is_selected| is_selected && !scope.rtype.is_minion())
        })?;
        let docs = self.parts.iter().map(|part| query::select(part, target, effort));
        docs.collect::<Result<_>>().map(Selection)
    }

    pub(crate) fn nothing(&self) -> Selection {
        Selection(vec![RoaringBitmap::new(); self.parts.len()])
    }

    /// All docs of the types that `keep` picks.
    pub(crate) fn of_types(&self, keep: impl Fn(&ResourceType) -> bool) -> Selection {
        let docs = self.parts.iter().map(|part| {
            let types = part.segment.by_type().iter().filter(|(rtype, _)| keep(rtype));
            types.fold(RoaringBitmap::new(), |all, (_, docs)| all | docs) & &part.live
        });
        Selection(docs.collect())
    }

    /// The docs of the selection whose scope and id `keep` picks.
    pub(crate) fn filter(
        &self,
        selection: &Selection,
        keep: impl Fn(&Scope, &str) -> Result<bool>,
    ) -> Result<Selection> {
        let parts = self.parts.iter().zip(&selection.0).map(|(part, docs)| {
            let segment = &*part.segment;
            let (mut ids, mut kept) = (SortedIds::new(segment, docs)?, Gather::new(segment.docs()));
            while let Some((doc, id)) = ids.next()? {
                if keep(&segment.slots()[segment.slot_of(doc)].scope, id)? {
                    kept.add(doc);
                }
            }
            Ok(kept.finish())
        });
        parts.collect::<Result<_>>().map(Selection)
    }

    pub(crate) fn lookup<'a>(&'a self, among: &'a Selection) -> Lookup<'a> {
        let parts =
            self.parts.iter().enumerate().filter(|(number, _)| !among.0[*number].is_empty());
        let parts = parts.map(|(number, part)| (number, IdLookup::new(&part.segment)));
        Lookup { snapshot: self, among, parts: parts.collect() }
    }

    pub(crate) fn in_id_order(&self, selection: &Selection) -> Result<IdOrder<'_>> {
        IdOrder::new(self.parts.iter().map(|part| &*part.segment).zip(&selection.0))
    }

    /// What is not gathered of the selection, chunk by chunk and in no particular order.
    pub(crate) fn picks(&self, selection: &Selection) -> impl Iterator<Item = ChunkPick<'_>> {
        let parts = self.parts.iter().zip(&selection.0).filter(|(part, _)| !part.is_gathered());
        parts.flat_map(|(part, docs)| part.picks(docs)).map(|(_, pick)| pick)
    }

    /// Types of which nothing is selected are left out.
    pub(crate) fn count_by_type(&self, selection: &Selection) -> BTreeMap<ResourceType, u64> {
        let mut counts = BTreeMap::new();
        for (part, selected) in self.parts.iter().zip(&selection.0) {
            for (rtype, docs) in part.segment.by_type() {
                if let count @ 1.. = docs.intersection_len(selected) {
                    *counts.entry(rtype.clone()).or_default() += count;
                }
            }
        }
        counts
    }

    /// The scope of each published chunk.
    pub(crate) fn scopes(&self) -> impl Iterator<Item = &Scope> {
        self.parts.iter().flat_map(|part| {
            let slots = part.segment.slots().iter().filter(|it| part.live.contains(it.first_doc));
            slots.map(|slot| &slot.scope)
        })
    }

    /// Whether a damaged segment has a sound chunk, which is about to be indexed again.
    pub(super) fn is_rebuilding(&self) -> bool {
        let damaged = self.parts.iter().filter(|part| part.segment.file().is_damaged());
        damaged.flat_map(|part| part.chunks.iter().flatten()).any(|chunk| !chunk.is_damaged())
    }

    /// Fails if a scope that is needed is lost.
    fn require(&self, is_needed: impl Fn(&Scope) -> bool) -> Result<()> {
        if let Some(scope) = self.lost.iter().find(|scope| is_needed(scope)) {
            bail!(
                "the answer would not be whole: {scope} is damaged on this master's disk, until \
                 its minion or a peer sends it again; a target can rule it out with T@ or M@"
            );
        }
        Ok(())
    }
}
