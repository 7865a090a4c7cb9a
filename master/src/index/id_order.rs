//! Docs of several segments, merged into the order of their ids.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use brine_wire::{ChunkHash, Scope};
use roaring::RoaringBitmap;

use super::columns::{Numbers, Texts};
use super::segment::Segment;

/// One doc.
#[derive(Clone, Copy)]
pub(crate) struct Hit<'a> {
    pub(super) part: usize,
    pub(super) doc: u32,
    id: &'a [u8],
    segment: &'a Segment,
}

impl<'a> Hit<'a> {
    #[inline]
    pub(super) fn new(part: usize, segment: &'a Segment, rank: usize) -> Self {
        Self { part, doc: segment.doc_of_rank().get(rank), id: segment.ids().get(rank), segment }
    }

    pub(crate) fn id(&self) -> &'a str {
        str::from_utf8(self.id).unwrap_or_default()
    }

    pub(crate) fn scope(&self) -> &'a Scope {
        self.place().0
    }

    #[inline]
    pub(crate) fn place(&self) -> (&'a Scope, ChunkHash) {
        let slot = &self.segment.slots()[self.segment.slot_of(self.doc)];
        (&slot.scope, slot.chunk.hash)
    }
}

/// Takes at most a bit of memory for each doc of the segments.
pub(crate) struct IdOrder<'a> {
    cursors: Vec<Cursor<'a>>,
    heads: BinaryHeap<Reverse<Head<'a>>>,
}

/// A cursor's next doc.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Head<'a> {
    /// The start of the id, which settles most comparisons. No id holds a zero byte.
    start: u128,
    id: &'a [u8],
    part: u32,
    doc: u32,
}

struct Cursor<'a> {
    segment: &'a Segment,
    ids: Texts<'a>,
    doc_of_rank: Numbers<'a>,
    ranks: roaring::bitmap::IntoIter,
}

impl<'a> Cursor<'a> {
    #[inline]
    fn next(&mut self, part: u32) -> Option<Reverse<Head<'a>>> {
        let rank = self.ranks.next()? as usize;
        let (id, doc) = (self.ids.get(rank), self.doc_of_rank.get(rank));
        let start = id.first_chunk().copied().unwrap_or_else(|| {
            let mut padded = [0; 16];
            padded[..id.len()].copy_from_slice(id);
            padded
        });
        Some(Reverse(Head { start: u128::from_be_bytes(start), id, part, doc }))
    }
}

impl<'a> IdOrder<'a> {
    pub(super) fn new<'b>(parts: impl Iterator<Item = (&'a Segment, &'b RoaringBitmap)>) -> Self {
        let cursors = parts.map(|(segment, docs)| {
            let ranks = segment.ranks(docs).into_iter();
            Cursor { segment, ids: segment.ids(), doc_of_rank: segment.doc_of_rank(), ranks }
        });
        let mut cursors: Vec<_> = cursors.collect();
        let heads =
            cursors.iter_mut().zip(0..).filter_map(|(cursor, part)| cursor.next(part)).collect();
        Self { cursors, heads }
    }

    /// Replaces `group` with all docs that have the next id. False at the end.
    pub(crate) fn next_id(&mut self, group: &mut Vec<Hit<'a>>) -> bool {
        group.clear();
        let Some(&Reverse(first)) = self.heads.peek() else { return false };
        while let Some(mut head) = self.heads.peek_mut() {
            let Head { start, id, part, doc } = head.0;
            if !group.is_empty() && (start, id) != (first.start, first.id) {
                break;
            }
            let cursor = &mut self.cursors[part as usize];
            group.push(Hit { part: part as usize, doc, id, segment: cursor.segment });
            match cursor.next(part) {
                Some(next) => *head = next,
                None => drop(PeekMut::pop(head)),
            }
        }
        true
    }

    /// For each `type:id` that several docs have, those docs in the order of their minions.
    pub(crate) fn shared_names(mut self) -> impl Iterator<Item = Vec<Hit<'a>>> {
        let mut group = Vec::new();
        let shared_ids = std::iter::from_fn(move || {
            while self.next_id(&mut group) {
                if group.len() > 1 {
                    group.sort_by_cached_key(|hit| (&hit.scope().rtype, &hit.scope().minion));
                    let names = group.chunk_by(|a, b| a.scope().rtype == b.scope().rtype);
                    return Some(Vec::from_iter(
                        names.filter(|docs| docs.len() > 1).map(Vec::from),
                    ));
                }
            }
            None
        });
        shared_ids.flatten()
    }
}
