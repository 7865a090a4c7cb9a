//! Docs of several segments, merged into the order of their ids.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use brine_wire::Scope;
use roaring::RoaringBitmap;

use super::columns::Texts;
use super::segment::{Segment, Slot};
use super::snapshot::Position;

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
        &self.slot().scope
    }

    pub(crate) fn position(&self) -> Position {
        let slot = self.slot();
        Position { chunk: slot.chunk.hash, ordinal: self.doc - slot.first_doc }
    }

    fn slot(&self) -> &'a Slot {
        &self.segment.slots()[self.segment.slot_of(self.doc)]
    }
}

/// Takes at most a bit of memory for each doc of the segments.
pub(crate) struct IdOrder<'a> {
    cursors: Vec<Cursor<'a>>,
    /// The next id of each cursor that has one, with the cursor's number and the id's rank.
    heads: BinaryHeap<Reverse<(&'a [u8], u32, u32)>>,
}

struct Cursor<'a> {
    segment: &'a Segment,
    ids: Texts<'a>,
    ranks: roaring::bitmap::IntoIter,
}

impl<'a> IdOrder<'a> {
    pub(super) fn new<'b>(parts: impl Iterator<Item = (&'a Segment, &'b RoaringBitmap)>) -> Self {
        let (mut cursors, mut heads) = (Vec::new(), BinaryHeap::new());
        for ((segment, docs), part) in parts.zip(0..) {
            let (ids, mut ranks) = (segment.ids(), segment.ranks(docs).into_iter());
            heads.extend(ranks.next().map(|rank| Reverse((ids.get(rank as usize), part, rank))));
            cursors.push(Cursor { segment, ids, ranks });
        }
        Self { cursors, heads }
    }

    /// Replaces `group` with all docs that have the next id. False at the end.
    pub(crate) fn next_id(&mut self, group: &mut Vec<Hit<'a>>) -> bool {
        group.clear();
        while let Some(mut head) = self.heads.peek_mut() {
            let Reverse((id, part, rank)) = *head;
            if group.first().is_some_and(|first| first.id != id) {
                break;
            }
            let Cursor { segment, ids, ranks } = &mut self.cursors[part as usize];
            let doc = segment.doc_of_rank().get(rank as usize);
            group.push(Hit { part: part as usize, doc, id, segment });
            match ranks.next() {
                Some(rank) => *head = Reverse((ids.get(rank as usize), part, rank)),
                None => drop(PeekMut::pop(head)),
            }
        }
        !group.is_empty()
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
