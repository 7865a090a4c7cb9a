//! Merges the docs of several segments in id order.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use brine_wire::{ChunkHash, Scope};
use roaring::RoaringBitmap;

use super::error::Result;
use super::ids::SortedIds;
use super::segment::Segment;
use super::selection::Doc;

/// A doc, with its id and its segment.
#[derive(Clone)]
pub struct Hit<'a> {
    pub id: String,
    pub(super) view: usize,
    pub(super) doc: u32,
    pub(super) segment: &'a Segment,
}

impl<'a> Hit<'a> {
    pub fn doc(&self) -> Doc {
        Doc::new(self.view, self.doc)
    }

    pub fn scope(&self) -> &'a Scope {
        self.scope_and_chunk().0
    }

    #[inline]
    pub fn scope_and_chunk(&self) -> (&'a Scope, ChunkHash) {
        let slot = &self.segment.slots()[self.segment.slot_of(self.doc)];
        (&slot.scope, slot.chunk.hash)
    }
}

/// A k-way merge by id. Uses a few buffers per segment, and at most one bit per doc.
pub struct IdOrder<'a> {
    cursors: Vec<(&'a Segment, SortedIds<'a>)>,
    heads: BinaryHeap<Reverse<Head>>,
}

/// A cursor's next doc.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Head {
    /// The first 16 bytes of the id, zero-padded, which decide most comparisons. Ids contain no
    /// zero bytes.
    prefix: u128,
    id: Box<str>,
    view: u32,
    doc: u32,
}

impl Head {
    #[inline]
    fn next(cursor: &mut SortedIds<'_>, view: u32) -> Result<Option<Reverse<Self>>> {
        Ok(cursor.next()?.map(|(doc, id)| {
            let prefix = id.as_bytes().first_chunk().copied().unwrap_or_else(|| {
                let mut padded = [0; 16];
                padded[..id.len()].copy_from_slice(id.as_bytes());
                padded
            });
            Reverse(Self { prefix: u128::from_be_bytes(prefix), id: id.into(), view, doc })
        }))
    }
}

impl<'a> IdOrder<'a> {
    pub(super) fn new<'b>(
        views: impl Iterator<Item = (&'a Segment, &'b RoaringBitmap)>,
    ) -> Result<Self> {
        let mut order = Self { cursors: Vec::new(), heads: BinaryHeap::new() };
        for ((segment, docs), view) in views.zip(0..) {
            let mut cursor = SortedIds::new(segment, docs)?;
            order.heads.extend(Head::next(&mut cursor, view)?);
            order.cursors.push((segment, cursor));
        }
        Ok(order)
    }

    /// Replaces `group` with all docs that have the next id. Returns false at the end.
    pub fn next_id(&mut self, group: &mut Vec<Hit<'a>>) -> Result<bool> {
        group.clear();
        let Some(prefix) = self.heads.peek().map(|head| head.0.prefix) else { return Ok(false) };
        while let Some(mut head) = self.heads.peek_mut() {
            if group.first().is_some_and(|first| head.0.prefix != prefix || *head.0.id != *first.id)
            {
                break;
            }
            let (segment, cursor) = &mut self.cursors[head.0.view as usize];
            let Reverse(Head { id, view, doc, .. }) = match Head::next(cursor, head.0.view)? {
                Some(next) => std::mem::replace(&mut *head, next),
                None => PeekMut::pop(head),
            };
            group.push(Hit { id: id.into(), view: view as usize, doc, segment });
        }
        Ok(true)
    }

    pub fn duplicate_names(self) -> DuplicateNames<'a> {
        DuplicateNames { order: self, pending: Vec::new() }
    }
}

/// Yields the docs of each `type:id` that occurs more than once, ordered by minion.
pub struct DuplicateNames<'a> {
    order: IdOrder<'a>,
    /// The remaining docs with the current id, in reverse order.
    pending: Vec<Hit<'a>>,
}

impl<'a> DuplicateNames<'a> {
    fn next_name(&mut self) -> Result<Option<Vec<Hit<'a>>>> {
        let hits = &mut self.pending;
        loop {
            while hits.len() < 2 {
                if !self.order.next_id(hits)? {
                    return Ok(None);
                }
            }
            hits.sort_by_key(|hit| Reverse((&hit.scope().rtype, &hit.scope().minion)));
            let rtype = &hits[hits.len() - 1].scope().rtype;
            let first = hits.partition_point(|hit| hit.scope().rtype != *rtype);
            let claims = Vec::from_iter(hits.drain(first..).rev());
            if claims.len() > 1 {
                return Ok(Some(claims));
            }
        }
    }
}

impl<'a> Iterator for DuplicateNames<'a> {
    type Item = Result<Vec<Hit<'a>>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_name().transpose()
    }
}
