//! Reads the id, chosen top-level grains or the whole record of any doc.

use brine_wire::Record;
use brine_wire::types::packed;

use super::cell::Cell;
use super::dictionary::TextList;
use super::error::{IndexError, Result};
use super::segment_rows::{SegmentRows, remote_error};
use super::selection::Doc;
use super::snapshot::Snapshot;
use super::value_column::ValueColumn;

/// The most that stays buffered for segments other than the one being read.
const CACHE_BYTES: usize = 16 << 20;

/// Random access to docs. It is fastest in the order of [`Selection::docs`](crate::Selection::docs).
pub struct Rows<'a> {
    snapshot: &'a Snapshot,
    keys: Vec<String>,
    /// For each segment, its readers and what they buffered when it was last left.
    segments: Vec<Option<(SegmentRows<'a>, usize)>>,
    current: usize,
    cached_bytes: usize,
    chunk: Option<OpenChunk>,
    packed_id: Vec<u8>,
}

/// The records of the chunk that was read last.
struct OpenChunk {
    view: usize,
    docs: std::ops::Range<u32>,
    /// Each record's id, followed by its grains.
    fields: TextList,
}

impl Snapshot {
    /// Creates a reader whose columns are the top-level grains `keys`. Does no I/O.
    pub fn rows(&self, keys: &[String]) -> Rows<'_> {
        Rows {
            snapshot: self,
            keys: keys.to_vec(),
            segments: self.views.iter().map(|_| None).collect(),
            current: 0,
            cached_bytes: 0,
            chunk: None,
            packed_id: Vec::new(),
        }
    }
}

impl Rows<'_> {
    #[inline]
    pub fn id(&mut self, doc: Doc) -> Result<&str> {
        self.enter(doc.view());
        entered(&mut self.segments, doc).id(doc.doc)
    }

    /// Returns `None` if the record lacks the grain. The id grain is the id, as in
    /// [`Record::grains`].
    #[inline]
    pub fn cell(&mut self, doc: Doc, column: usize) -> Result<Option<Cell<'_>>> {
        self.enter(doc.view());
        let (rows, key) = (entered(&mut self.segments, doc), self.keys[column].as_str());
        if key.ends_with("id") && key == self.snapshot.scope_of(doc).rtype.id_grain() {
            self.packed_id = packed::pack_value(&rows.id(doc.doc)?.into());
            return Ok(Some(Cell(&self.packed_id)));
        }
        if doc.doc >= rows.indexed_docs {
            let record = Record { id: "", packed: rows.unindexed(doc.doc)? };
            return Ok(record.entries().find(|(found, _)| *found == key).map(|(_, it)| Cell(it)));
        }
        let values = match &mut rows.columns[column] {
            Some(opened) => opened,
            unopened => unopened.insert(ValueColumn::open(rows.segment, key)?),
        };
        let Some(values) = values else { return Ok(None) };
        let code = values.code(doc.doc)?;
        values.cell(code)
    }

    /// Reads the record from its chunk, so it works even if the segment is damaged.
    pub fn record(&mut self, doc: Doc) -> Result<Record<'_>> {
        let view = &self.snapshot.views[doc.view()];
        if view.is_remote() {
            return Err(remote_error());
        }
        if view.is_scratch {
            self.enter(doc.view());
            return entered(&mut self.segments, doc).scratch_record(doc.doc);
        }
        self.chunk.take_if(|open| open.view != doc.view() || !open.docs.contains(&doc.doc));
        let open = match &mut self.chunk {
            Some(open) => open,
            closed => {
                let slot = view.segment.slot_of(doc.doc);
                let stored = view.chunks[slot].as_ref().expect("a live doc has its chunk");
                let mut fields = TextList::default();
                for record in stored.read().map_err(IndexError::Other)?.records() {
                    fields.push(record.id.as_bytes());
                    fields.push(record.packed);
                }
                let docs = view.segment.slots()[slot].docs();
                closed.insert(OpenChunk { view: doc.view(), docs, fields })
            }
        };
        let field = 2 * (doc.doc - open.docs.start);
        Ok(Record {
            id: str::from_utf8(open.fields.get(field))?,
            packed: open.fields.get(field + 1),
        })
    }

    #[inline]
    fn enter(&mut self, view: usize) {
        if view != self.current || self.segments[view].is_none() {
            self.switch_to(view);
        }
    }

    fn switch_to(&mut self, view: usize) {
        if let Some((rows, bytes)) = &mut self.segments[self.current] {
            self.cached_bytes -= std::mem::replace(bytes, rows.heap_bytes());
            self.cached_bytes += *bytes;
        }
        if self.cached_bytes > CACHE_BYTES {
            self.segments.fill_with(|| None);
            self.cached_bytes = 0;
        }
        let segment = &self.snapshot.views[view].segment;
        self.segments[view].get_or_insert_with(|| (SegmentRows::new(segment, self.keys.len()), 0));
        self.current = view;
    }
}

#[inline]
fn entered<'s, 'a>(
    segments: &'s mut [Option<(SegmentRows<'a>, usize)>],
    doc: Doc,
) -> &'s mut SegmentRows<'a> {
    &mut segments[doc.view()].as_mut().expect("the segment was entered").0
}
