//! Posting lists: the docs that contain a term.
//!
//! Each term has one `u32`. If its top bit is set, the rest is the term's only doc. Otherwise it is
//! the offset of a list, which is either a count and the deltas between docs, all as varints, or a
//! zero count and a bitmap over all docs of the segment.

use std::ops::Range;

use roaring::RoaringBitmap;

use super::checked_file::Reader;
use super::columns::Numbers;
use super::error::Result;
use super::segment::{Column, Segment};

const INLINE: u32 = 1 << 31;

/// A term that occurs in more than one in this many docs is stored as a bitmap.
const DENSE: usize = 16;

/// Maximum length of a varint.
const VARINT_BYTES: usize = 5;

/// Up to this many docs are collected in a list before switching to a bitmap.
const MAX_SPARSE_DOCS: usize = 256;

/// Encodes the ascending `docs`, appending to `lists` unless there is only one, and returns the
/// term's `u32`.
pub(super) fn write(lists: &mut Vec<u8>, docs: &[u32], segment_docs: usize) -> u32 {
    let offset = lists.len();
    match docs {
        [only] => return INLINE | only,
        _ if docs.len() * DENSE > segment_docs => {
            lists.resize(offset + 1 + segment_docs.div_ceil(8), 0);
            docs.iter().for_each(|&doc| set(&mut lists[offset + 1..], doc));
        }
        _ => {
            write_varint(lists, docs.len() as u32);
            let mut previous = 0;
            for &doc in docs {
                write_varint(lists, doc - std::mem::replace(&mut previous, doc));
            }
        }
    }
    offset as u32
}

/// Reads the postings of a segment.
pub(super) struct Postings<'a> {
    of_term: Numbers<'a>,
    lists: Reader<'a>,
}

impl<'a> Postings<'a> {
    pub(super) fn of(segment: &'a Segment) -> Self {
        Self {
            of_term: segment.numbers(Column::PostingsOfTerm),
            lists: segment.bytes(Column::Lists),
        }
    }

    /// Returns the term's doc if it has exactly one.
    pub(super) fn only_doc(&mut self, term: usize) -> Result<Option<u32>> {
        Ok(only_doc(self.of_term.get(term)?))
    }

    pub(super) fn collect_into(
        &mut self,
        terms: Range<usize>,
        docs: &mut BitmapBuilder,
    ) -> Result<()> {
        for term in terms {
            let number = self.of_term.get(term)?;
            if let Some(doc) = only_doc(number) {
                docs.add(doc);
                continue;
            }
            // A list's length in bytes is not stored, so read the maximum that its count allows.
            let (start, end) = (number as usize, self.lists.len());
            let count = read_varint(&mut self.lists.get(start..end.min(start + VARINT_BYTES))?);
            let max_len =
                if count == 0 { 1 + docs.bytes } else { VARINT_BYTES * (1 + count as usize) };
            docs.add_list(self.lists.get(start..end.min(start + max_len))?);
        }
        Ok(())
    }
}

fn only_doc(term: u32) -> Option<u32> {
    (term & INLINE != 0).then_some(term & !INLINE)
}

/// Collects doc numbers or ranks, in any order, into a bitmap.
pub(super) struct BitmapBuilder {
    bytes: usize,
    sparse: Vec<u32>,
    bits: Vec<u8>,
}

impl BitmapBuilder {
    pub(super) fn new(segment_docs: u32) -> Self {
        Self { bytes: (segment_docs as usize).div_ceil(8), sparse: Vec::new(), bits: Vec::new() }
    }

    #[inline]
    pub(super) fn add(&mut self, doc: u32) {
        if self.bits.is_empty() && self.sparse.len() < MAX_SPARSE_DOCS {
            self.sparse.push(doc);
        } else {
            set(self.bits(), doc);
        }
    }

    /// Adds the posting list at the start of `list`.
    #[inline]
    fn add_list(&mut self, mut list: &[u8]) {
        let (count, mut doc) = (read_varint(&mut list), 0);
        if count == 0 {
            self.bits().iter_mut().zip(list).for_each(|(byte, more)| *byte |= more);
        }
        for _ in 0..count {
            doc += read_varint(&mut list);
            self.add(doc);
        }
    }

    pub(super) fn finish(mut self) -> RoaringBitmap {
        if self.bits.is_empty() {
            self.sparse.sort_unstable();
            return self.sparse.into_iter().collect();
        }
        self.sparse.iter().for_each(|&doc| set(&mut self.bits, doc));
        RoaringBitmap::from_lsb0_bytes(0, &self.bits)
    }

    #[inline]
    fn bits(&mut self) -> &mut [u8] {
        if self.bits.is_empty() {
            self.bits = vec![0; self.bytes];
        }
        &mut self.bits
    }
}

#[inline]
fn set(bits: &mut [u8], doc: u32) {
    bits[doc as usize / 8] |= 1 << (doc % 8);
}

fn write_varint(bytes: &mut Vec<u8>, mut number: u32) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

#[inline]
fn read_varint(bytes: &mut &[u8]) -> u32 {
    let (mut number, mut shift) = (0, 0);
    while let Some(&byte) = bytes.split_off_first() {
        number |= u32::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            break;
        }
        shift += 7;
    }
    number
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn postings_of_every_density_read_back_alone_and_together() {
        let (segment_docs, mut random) = (70_001, fastrand::Rng::with_seed(1));
        let (mut lists, mut together) = (Vec::new(), BitmapBuilder::new(segment_docs));
        let mut all = RoaringBitmap::new();
        for count in [1, 2, 256, 257, 4096, 4097, 9000] {
            let mut docs = random.choose_multiple(0..segment_docs, count);
            docs.sort_unstable();
            let term = write(&mut lists, &docs, segment_docs as usize);
            let add = |builder: &mut BitmapBuilder| match only_doc(term) {
                Some(doc) => builder.add(doc),
                None => builder.add_list(&lists[term as usize..]),
            };
            let mut alone = BitmapBuilder::new(segment_docs);
            add(&mut alone);
            assert_eq!(Vec::from_iter(alone.finish()), docs);
            add(&mut together);
            all.extend(docs);
        }
        assert_eq!(together.finish(), all);
    }

    #[test]
    fn bitmaps_are_valid_around_the_container_size_threshold() {
        for count in 4095..=4097 {
            let mut builder = BitmapBuilder::new(65_536);
            (0..count).for_each(|n| builder.add(n * 3));
            let (docs, expected) =
                (builder.finish(), RoaringBitmap::from_iter((0..count).map(|n| n * 3)));
            assert_eq!(docs.internal_validate(), Ok(()));
            assert_eq!(docs, expected);
        }
    }
}
