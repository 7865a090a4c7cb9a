//! Builds a segment (an inverted index, and the values by column) from chunks. Every registered record passes through here,
//! so packed grains are read in place, with no allocation per record.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use brine_matchers::PAIR_FIELDS;
use brine_runtime::python;
use brine_wire::types::packed::{Reader, Token};
use brine_wire::{Chunk, ChunkHash, ChunkRef, Record, Scope};

use super::cell::Cell;
use super::segment::{Marker, ROOT, Segment, SegmentWriter, Slot};
use super::tables::Tables;

/// The fixed-point value of a full segment. Shares and fills are fractions of it.
pub(super) const FULL: u64 = 1 << 30;

const MAX_CHUNKS: u64 = 16 << 10;
const MAX_UNPACKED_BYTES: u64 = 32 << 20;

/// The limits at which a segment is full. The chunk that reaches a limit is its last.
#[derive(Clone, Copy)]
pub(super) struct Capacity {
    pub(super) docs: u64,
    /// Within one chunk, the builder may use up to twice this. Docs that still do not fit are
    /// marked [unfinished](Marker::Unfinished), and each query checks them one by one.
    pub(super) heap_bytes: usize,
}

impl Capacity {
    pub(super) const DEFAULT: Self = Self { docs: 128 << 10, heap_bytes: 44 << 20 };
}

pub(super) struct SegmentBuilder {
    capacity: Capacity,
    tables: Tables,
    scratch: Vec<u8>,
}

impl SegmentBuilder {
    pub(super) fn new(capacity: Capacity) -> Self {
        Self { capacity, tables: Tables::default(), scratch: Vec::new() }
    }

    pub(super) fn add(&mut self, scope: &Scope, chunk: &Chunk) {
        self.add_slot(scope, chunk.name(), chunk.unpacked_len());
        let id_path = self.tables.intern_path(ROOT, scope.rtype.id_grain().as_bytes());
        for record in chunk.records() {
            let before = self.tables.doc_terms.len();
            if self.tables.records.len() > 0 || self.index_record(record, id_path).is_none() {
                self.tables.keep_whole(record);
            }
            self.tables.end_doc(record.id, before);
        }
    }

    /// Adds records without indexing their grains. No chunk may be [added](Self::add) afterwards.
    pub(super) fn add_unindexed(
        &mut self,
        scope: &Scope,
        hash: ChunkHash,
        records: &mut dyn Iterator<Item = Record<'_>>,
    ) {
        let first_doc = self.tables.ids.len();
        for record in records {
            let before = self.tables.doc_terms.len();
            self.tables.keep_whole(record);
            self.tables.end_doc(record.id, before);
        }
        if let records @ 1.. = (self.tables.ids.len() - first_doc) as u32 {
            self.add_slot(scope, ChunkRef { hash, records }, 0);
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.fill() >= FULL
    }

    /// Writes a segment if any chunk was added. Always leaves the builder empty.
    pub(super) fn finish(&mut self, dir: &Path) -> Result<Option<Segment>> {
        let fill = self.fill();
        let mut tables = std::mem::replace(self, Self::new(self.capacity)).tables;
        let slots = std::mem::take(&mut tables.slots);
        if slots.is_empty() {
            return Ok(None);
        }
        SegmentWriter::write(dir, slots, fill, |writer| tables.write(writer)).map(Some)
    }

    fn add_slot(&mut self, scope: &Scope, chunk: ChunkRef, unpacked_len: usize) {
        let share = (FULL * u64::from(chunk.records) / self.capacity.docs)
            .max(FULL * unpacked_len as u64 / MAX_UNPACKED_BYTES)
            .max(FULL / MAX_CHUNKS);
        let first_doc = self.tables.slots.last().map_or(0, |slot| slot.docs().end);
        self.tables.slots.push(Slot { scope: scope.clone(), chunk, first_doc, share });
        self.tables.shares += share;
    }

    fn fill(&self) -> u64 {
        let by_heap = FULL * self.tables.heap_bytes as u64 / self.capacity.heap_bytes as u64;
        self.tables.shares.max(by_heap)
    }

    /// Indexes a record's grains as [`Record::grains`] returns them. Returns `None` if it could not
    /// finish.
    fn index_record(&mut self, record: Record<'_>, id_path: u32) -> Option<()> {
        let mut reader = Reader::new(record.packed);
        let Token::Map(len) = self.next_token(&mut reader)? else { return None };
        self.tables.marker(ROOT, Marker::NonEmptyMap);
        if is_lower_ascii(record.id) {
            self.tables.marker(id_path, Marker::SameAsId);
        } else {
            self.index_text(id_path, record.id);
        }
        (0..len as usize).try_for_each(|position| {
            let path = self.tables.root_path(position, reader.packed_value().ok()?)?;
            let packed = reader.packed_value().ok()?;
            if path == id_path { Some(()) } else { self.index_grain(path, packed) }
        })
    }

    /// Adds a top-level grain to its column. A value that an earlier doc had is not parsed again:
    /// that doc's terms are copied.
    #[inline]
    fn index_grain(&mut self, path: u32, packed: &[u8]) -> Option<()> {
        self.has_room().then_some(())?;
        let (value, is_new) = self.tables.values.intern(path, packed);
        if is_new {
            let start = self.tables.doc_terms.len() as u32;
            self.index_value(path, &mut Reader::new(packed))?;
            self.tables.add_value(path, packed.len(), start);
        } else {
            self.tables.copy_terms(value);
        }
        self.tables.add_cell(path, value);
        Some(())
    }

    fn index_entry(&mut self, parent: u32, key: &[u8], reader: &mut Reader<'_>) -> Option<()> {
        let path = self.tables.intern_path(parent, key);
        self.index_value(path, reader)
    }

    fn index_value(&mut self, path: u32, reader: &mut Reader<'_>) -> Option<()> {
        match self.next_token(reader)? {
            Token::Text(text) => self.index_text(path, text),
            Token::Null => self.tables.add_term(path, b"none"),
            Token::Bool(true) => self.tables.add_term(path, b"true"),
            Token::Bool(false) => self.tables.add_term(path, b"false"),
            Token::Unsigned(number) => self.index_integer(path, number)?,
            Token::Signed(number) => self.index_integer(path, number)?,
            Token::Float(number) => self.index_text(path, &python::float(number)),
            Token::Map(0) => self.tables.marker(path, Marker::EmptyMap),
            Token::Map(len) => {
                self.tables.marker(path, Marker::NonEmptyMap);
                for _ in 0..len {
                    self.index_entry(path, reader.key().ok()?.as_bytes(), reader)?;
                }
            }
            Token::List(len) => {
                self.tables.marker(path, Marker::List);
                let members = self.tables.intern_path(path, &[Marker::Member as u8]);
                for _ in 0..len {
                    let member = *reader;
                    self.index_value(members, reader)?;
                    if let Some((key, value)) = pair(member) {
                        self.index_pair(path, key, value)?;
                    }
                }
            }
        }
        Some(())
    }

    /// Only a scalar is indexed under the pair's key. Nested pairs would otherwise double the work
    /// at each level.
    fn index_pair(&mut self, list: u32, key: &str, value: Cell<'_>) -> Option<()> {
        let pairs = self.tables.intern_path(list, &[Marker::Pair as u8]);
        let path = self.tables.intern_path(pairs, key.as_bytes());
        match value.token() {
            Token::List(_) | Token::Map(_) => self.tables.marker(path, Marker::List),
            _ => self.index_value(path, &mut Reader::new(value.0))?,
        }
        Some(())
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.tables.heap_bytes < 2 * self.capacity.heap_bytes
    }

    /// Reads the next token, or returns `None` once the heap limit is reached.
    #[inline]
    fn next_token<'a>(&self, reader: &mut Reader<'a>) -> Option<Token<'a>> {
        reader.token().ok().filter(|_| self.has_room())
    }

    #[inline]
    fn index_text(&mut self, path: u32, text: &str) {
        if is_lower_ascii(text) {
            self.tables.add_term(path, text.as_bytes());
        } else if text.is_ascii() {
            self.scratch.clear();
            self.scratch.extend(text.bytes().map(|byte| byte.to_ascii_lowercase()));
            self.tables.add_term(path, &self.scratch);
        } else {
            self.tables.add_term(path, text.to_lowercase().as_bytes());
        }
    }

    fn index_integer(&mut self, path: u32, number: impl std::fmt::Display) -> Option<()> {
        self.scratch.clear();
        write!(self.scratch, "{number}").ok()?;
        self.tables.add_term(path, &self.scratch);
        Some(())
    }
}

/// Like [`brine_matchers::pair`], for the packed value at `member`.
#[inline]
fn pair(mut member: Reader<'_>) -> Option<(&str, Cell<'_>)> {
    let Ok(Token::Map(len @ 2..)) = member.token() else { return None };
    let field = |name: &str| {
        let mut reader = member;
        let mut entries = (0..len).map_while(|_| reader.key().ok().zip(reader.packed_value().ok()));
        entries.find(|(key, _)| *key == name).map(|(_, packed)| Cell(packed))
    };
    PAIR_FIELDS.iter().find_map(|(key, value)| Some((field(key)?.as_str()?, field(value)?)))
}

#[inline]
fn is_lower_ascii(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase())
}
