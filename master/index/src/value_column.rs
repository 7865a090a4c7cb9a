//! The exact values of one top-level grain in one segment, with their writer and reader.
//!
//! A column's distinct values are numbered from 1 in the order of their first docs, so a scan reads
//! them in sequence. These numbers are *codes*, and 0 means that the doc lacks the grain. A column
//! has one *entry* for each doc from its first to its last or, if few of those have the grain, only
//! for the docs that do. It is stored in four parts, each omitted when the others imply it:
//!
//! | Part | Holds | Omitted when |
//! | --- | --- | --- |
//! | docs | Each entry's doc, as a `u32` | The column is dense |
//! | codes | Each entry's code, in 1 to 3 bytes | No value repeats |
//! | starts | Each value's offset, as a `u32`, then the end | All values are equally long |
//! | bytes | The packed values | |

use std::io;

use roaring::RoaringBitmap;

use super::cell::Cell;
use super::checked_file::Reader;
use super::columns::{Numbers, partition_point};
use super::dictionary::TextList;
use super::error::Result;
use super::grain_tree::Paths;
use super::segment::{Column, Segment, SegmentWriter};

/// A column is sparse if fewer than one in this many docs of its range have the grain.
const SPARSE: usize = 4;

/// The `u32`s of a column's header: its first doc, its numbers of entries and of values, and then
/// the offsets of its four parts and of its end.
const HEADER: usize = 8;

/// A column in the segment builder.
#[derive(Default)]
pub(super) struct ColumnBuilder {
    /// For each code after 0, the value's number in the builder's dictionary.
    pub(super) values: Vec<u32>,
    /// Pairs of doc and code, by ascending doc.
    pub(super) cells: Vec<(u32, u32)>,
}

/// Writes [`Column::Values`] and [`Column::ValueHeaders`]. `columns` is in the order of the root's
/// keys.
pub(super) fn write(
    writer: &mut SegmentWriter,
    columns: impl Iterator<Item = ColumnBuilder>,
    values: &TextList,
) -> io::Result<()> {
    let (mut headers, mut offset) = (Vec::new(), 0);
    writer.column(columns.flat_map(|column| {
        let (counts, parts) = column.encode(values);
        headers.extend(counts.into_iter().chain([offset]));
        for part in &parts {
            offset += part.len() as u32;
            headers.push(offset);
        }
        parts
    }))?;
    writer.numbers(headers)
}

impl ColumnBuilder {
    fn encode(&self, values: &TextList) -> ([u32; 3], [Vec<u8>; 4]) {
        let [mut docs, mut codes, mut starts, mut bytes] = <[Vec<u8>; 4]>::default();
        let first_doc = self.cells.first().map_or(0, |&(doc, _)| doc);
        let range = self.cells.last().map_or(0, |&(doc, _)| (doc + 1 - first_doc) as usize);
        let is_sparse = self.cells.len() * SPARSE < range;
        let entries = if is_sparse { self.cells.len() } else { range };
        if is_sparse {
            docs.extend(self.cells.iter().flat_map(|(doc, _)| doc.to_le_bytes()));
        }
        if self.values.len() < entries {
            let width = self.values.len().ilog2() as usize / 8 + 1;
            codes.resize(entries * width, 0);
            for (index, &(doc, code)) in self.cells.iter().enumerate() {
                let entry = if is_sparse { index } else { (doc - first_doc) as usize };
                let slot = codes[entry * width..][..width].iter_mut();
                slot.zip(code.to_le_bytes()).for_each(|(to, byte)| *to = byte);
            }
        }
        let length = |&value: &u32| values.get(value).len();
        let is_uniform = self.values.iter().all(|value| length(value) == length(&self.values[0]));
        if !is_uniform {
            starts.extend(0u32.to_le_bytes());
        }
        for &value in &self.values {
            bytes.extend_from_slice(values.get(value));
            if !is_uniform {
                starts.extend((bytes.len() as u32).to_le_bytes());
            }
        }
        ([first_doc, entries as u32, self.values.len() as u32], [docs, codes, starts, bytes])
    }
}

/// Reads a column. It does not cover the segment's [unindexed](Segment::indexed_docs) docs.
pub(super) struct ValueColumn<'a> {
    first_doc: u32,
    entries: usize,
    values: usize,
    /// The bytes of each code, or 0 if there are no codes.
    code_width: usize,
    /// The bytes of each value, if there are no starts.
    value_width: usize,
    docs: Numbers<'a>,
    codes: Reader<'a>,
    starts: Numbers<'a>,
    bytes: Reader<'a>,
}

impl<'a> ValueColumn<'a> {
    pub(super) fn open(segment: &'a Segment, key: &str) -> Result<Option<Self>> {
        let index = Paths::of(segment).root_key(key)?;
        index.map(|index| Self::at(segment, index)).transpose()
    }

    /// Opens the column of the root's key with this index.
    pub(super) fn at(segment: &'a Segment, index: usize) -> Result<Self> {
        let (mut headers, mut header) = (segment.numbers(Column::ValueHeaders), [0; HEADER]);
        for (field, number) in header.iter_mut().zip(index * HEADER..) {
            *field = headers.get(number)? as usize;
        }
        let [first_doc, entries, values, offsets @ ..] = header;
        let all = segment.bytes(Column::Values);
        let [docs, codes, starts, bytes] =
            [0, 1, 2, 3].map(|part| all.part(offsets[part]..offsets[part + 1]).caching());
        Ok(Self {
            first_doc: first_doc as u32,
            entries,
            values,
            code_width: codes.len() / entries.max(1),
            value_width: bytes.len() / values.max(1),
            docs: Numbers(docs),
            codes,
            starts: Numbers(starts),
            bytes,
        })
    }

    /// One more than the highest code.
    pub(super) fn code_count(&self) -> usize {
        self.values + 1
    }

    #[inline]
    pub(super) fn code(&mut self, doc: u32) -> Result<u32> {
        let Some(entry) = self.entry(doc)? else { return Ok(0) };
        Ok(match self.code_width {
            0 => entry as u32 + 1,
            width => decode(self.codes.get(entry * width..(entry + 1) * width)?),
        })
    }

    /// The code of each of `docs`, in order.
    pub(super) fn codes(&mut self, docs: &RoaringBitmap) -> Result<Vec<u32>> {
        let (mut codes, mut runs) = (Vec::with_capacity(docs.len() as usize), docs.iter());
        while let Some(run) = runs.next_range() {
            let (first, last, width) = (*run.start(), *run.end(), self.code_width);
            if width > 0
                && !self.is_sparse()
                && let (Some(start), Some(end)) = (self.entry(first)?, self.entry(last)?)
            {
                let bytes = self.codes.get(start * width..(end + 1) * width)?;
                match width {
                    1 => codes.extend(bytes.iter().map(|&code| u32::from(code))),
                    _ => codes.extend(bytes.chunks_exact(width).map(decode)),
                }
            } else {
                for doc in run {
                    codes.push(self.code(doc)?);
                }
            }
        }
        Ok(codes)
    }

    #[inline]
    pub(super) fn cell(&mut self, code: u32) -> Result<Option<Cell<'_>>> {
        let Some(index) = (code as usize).checked_sub(1) else { return Ok(None) };
        let range = match self.starts.0.len() {
            0 => index * self.value_width..(index + 1) * self.value_width,
            _ => self.starts.span(index)?,
        };
        Ok(Some(Cell(self.bytes.get(range)?)))
    }

    /// Whether any of `docs` has the grain.
    pub(super) fn intersects(&mut self, docs: &RoaringBitmap) -> Result<bool> {
        if self.is_sparse() {
            for entry in 0..self.entries {
                if docs.contains(self.docs.get(entry)?) {
                    return Ok(true);
                }
            }
        } else {
            for doc in docs.range(self.first_doc..self.first_doc + self.entries as u32) {
                if self.code(doc)? != 0 {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let parts = [&self.docs.0, &self.codes, &self.starts.0, &self.bytes];
        parts.into_iter().map(Reader::heap_bytes).sum()
    }

    #[inline]
    fn is_sparse(&self) -> bool {
        self.docs.0.len() > 0
    }

    #[inline]
    fn entry(&mut self, doc: u32) -> Result<Option<usize>> {
        if self.is_sparse() {
            return self.sparse_entry(doc);
        }
        let entry = doc.wrapping_sub(self.first_doc) as usize;
        Ok((entry < self.entries).then_some(entry))
    }

    fn sparse_entry(&mut self, doc: u32) -> Result<Option<usize>> {
        let entry = partition_point(0..self.entries, |entry| Ok(self.docs.get(entry)? < doc))?;
        Ok((entry < self.entries && self.docs.get(entry)? == doc).then_some(entry))
    }
}

#[inline]
fn decode(code: &[u8]) -> u32 {
    code.iter().rev().fold(0, |sum, &byte| sum << 8 | u32::from(byte))
}
