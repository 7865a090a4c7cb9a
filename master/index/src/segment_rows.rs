//! Reads the ids and records of one segment's docs.

use anyhow::anyhow;
use brine_wire::Record;

use super::columns::{Numbers, Texts};
use super::error::{IndexError, Result};
use super::segment::{Column, Segment};
use super::value_column::ValueColumn;

/// The readers of one segment.
pub(super) struct SegmentRows<'a> {
    pub(super) segment: &'a Segment,
    pub(super) indexed_docs: u32,
    rank_of_doc: Numbers<'a>,
    ids: Texts<'a>,
    /// `None` in a segment of remote ids.
    records: Option<Texts<'a>>,
    /// For each key, `None` until it is first read, and then its column if the segment has one.
    pub(super) columns: Vec<Option<Option<ValueColumn<'a>>>>,
}

impl<'a> SegmentRows<'a> {
    pub(super) fn new(segment: &'a Segment, keys: usize) -> Self {
        let records = || segment.texts(Column::RecordStarts, Column::RecordBytes);
        Self {
            segment,
            indexed_docs: segment.indexed_docs(),
            rank_of_doc: Numbers(segment.bytes(Column::RankOfDoc).caching()),
            ids: segment.ids().caching(),
            records: segment.has_grains().then(records),
            columns: (0..keys).map(|_| None).collect(),
        }
    }

    /// The packed grains of a doc that is not [indexed](Segment::indexed_docs).
    pub(super) fn unindexed(&mut self, doc: u32) -> Result<&[u8]> {
        self.records.as_mut().ok_or_else(remote_error)?.get((doc - self.indexed_docs) as usize)
    }

    pub(super) fn scratch_record(&mut self, doc: u32) -> Result<Record<'_>> {
        let id = self.ids.text(self.rank_of_doc.get(doc as usize)? as usize)?;
        Ok(Record {
            id,
            packed: self.records.as_mut().ok_or_else(remote_error)?.get(doc as usize)?,
        })
    }

    #[inline]
    pub(super) fn id(&mut self, doc: u32) -> Result<&str> {
        self.ids.text(self.rank_of_doc.get(doc as usize)? as usize)
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let texts = [&self.ids].into_iter().chain(&self.records).map(Texts::heap_bytes);
        let columns = self.columns.iter().flatten().flatten().map(ValueColumn::heap_bytes);
        let fixed = size_of_val(&*self.columns) + self.rank_of_doc.0.heap_bytes();
        fixed + texts.chain(columns).sum::<usize>()
    }
}

pub(super) fn remote_error() -> IndexError {
    IndexError::Other(anyhow!("the record is on another master"))
}
