//! What is published at one moment, and sets of docs within it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{BitAnd, SubAssign};
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use brine_common::target::Target;
use brine_wire::{MinionId, Record, ResourceType, Scope};
use roaring::RoaringBitmap;
use serde_json::{Map, Value};

use super::claims::Claims;
use super::id_order::{Hit, IdOrder};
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
pub(crate) type Claim = (Scope, Map<String, Value>);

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

/// Every published inventory, each of them whole. What takes a pass over all scopes is worked out
/// by the first query that needs it, so that publishing does not pay for it.
#[derive(Default)]
pub(crate) struct Snapshot {
    pub(super) parts: Vec<Arc<Part>>,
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
        let (mut claims, mut found) = (self.nothing(), Vec::new());
        self.with_id(id)
            .filter(|hit| hit.scope().rtype == *rtype)
            .for_each(|hit| claims.insert(&hit));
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
        let docs = self.parts.iter().map(|part| query::select(part, target, effort));
        docs.collect::<Result<_>>().map(Selection)
    }

    pub(crate) fn nothing(&self) -> Selection {
        Selection(vec![RoaringBitmap::new(); self.parts.len()])
    }

    pub(crate) fn with_id(&self, id: &str) -> impl Iterator<Item = Hit<'_>> {
        self.parts.iter().enumerate().flat_map(move |(number, part)| {
            let ranks = part.segment.ids().equal_to(0..part.segment.docs() as usize, id.as_bytes());
            let hits = ranks.map(move |rank| Hit::new(number, &part.segment, rank));
            hits.filter(|hit| part.live.contains(hit.doc))
        })
    }

    pub(crate) fn in_id_order(&self, selection: &Selection) -> IdOrder<'_> {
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
}
