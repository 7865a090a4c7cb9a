//! Builds a segment (an inverted index, and the values by column) from chunks. Every registered record passes through here,
//! so packed grains are read in place, with no allocation per record.

use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use brine_matchers::PAIR_FIELDS;
use brine_runtime::python;
use brine_wire::types::packed::{Reader, Token};
use brine_wire::{Chunk, ChunkHash, ChunkRef, Record, Scope};

use super::cell::Cell;
use super::dictionary::{Dictionary, SortedDictionary, TextList, counting_sort};
use super::postings;
use super::segment::{Marker, ROOT, Segment, SegmentWriter, Slot};
use super::value_column::{self, ColumnBuilder};

/// The fixed-point value of a full segment. Shares and fills are fractions of it.
pub(super) const FULL: u64 = 1 << 30;

const MAX_CHUNKS: u64 = 16 << 10;
const MAX_UNPACKED_BYTES: u64 = 32 << 20;

/// Estimated heap overhead of each doc, dictionary entry, posting and cell while a segment is built,
/// excluding text.
const DOC_BYTES: usize = 32;
const ENTRY_BYTES: usize = 56;
const POSTING_BYTES: usize = 8;
const CELL_BYTES: usize = 8;

/// How many of a record's first keys are remembered for the next record, if they are this short.
const REMEMBERED_KEYS: usize = 256;
const REMEMBERED_KEY_BYTES: usize = 256;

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

#[derive(Default)]
struct Tables {
    slots: Vec<Slot>,
    shares: u64,
    heap_bytes: usize,
    ids: TextList,
    /// Keyed by parent path and key. Entry `n` is path `n + 1`, because 0 is the root.
    paths: Dictionary,
    /// The packed key and the path that were last seen at each position of a record.
    last_keys: Vec<(Vec<u8>, u32)>,
    terms: Dictionary,
    /// For each term, the last doc that contained it.
    last_doc: Vec<u32>,
    /// The terms of all docs in doc order. `term_counts` has the number for each doc.
    doc_terms: Vec<u32>,
    term_counts: Vec<u32>,
    /// The packed values of top-level grains, keyed by path.
    values: Dictionary,
    known_values: Vec<KnownValue>,
    /// By path. Only the root's children have cells.
    columns: Vec<ColumnBuilder>,
    /// The packed grains of the unfinished docs, which follow all others.
    records: TextList,
}

struct KnownValue {
    code: u32,
    /// Where in `doc_terms` its first doc has its terms.
    terms: Range<u32>,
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
            if self.tables.records.len() > 0
                || self.index_record(record, id_path).is_none()
            {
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
            self.tables.add_value(path, value, start);
            self.tables.heap_bytes += ENTRY_BYTES + packed.len();
        }
        let Tables { known_values, doc_terms, columns, term_counts, heap_bytes, .. } =
            &mut self.tables;
        let KnownValue { code, terms } = &known_values[value as usize];
        if !is_new {
            match terms.len() {
                1 => doc_terms.push(doc_terms[terms.start as usize]),
                _ => doc_terms.extend_from_within(terms.start as usize..terms.end as usize),
            }
            *heap_bytes += POSTING_BYTES * terms.len();
        }
        columns[path as usize].cells.push((term_counts.len() as u32, *code));
        *heap_bytes += CELL_BYTES;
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

impl Tables {
    #[inline]
    fn intern_path(&mut self, parent: u32, key: &[u8]) -> u32 {
        let (entry, is_new) = self.paths.intern(parent, key);
        if is_new {
            self.heap_bytes += ENTRY_BYTES + key.len();
        }
        entry + 1
    }

    /// The path of a record's top-level key. Most records have the keys of the one before, in the
    /// same order, which saves decoding and hashing them.
    #[inline]
    fn root_path(&mut self, position: usize, packed_key: &[u8]) -> Option<u32> {
        if let Some((_, path)) = self.last_keys.get(position).filter(|(key, _)| key == packed_key) {
            return Some(*path);
        }
        let path = self.intern_path(ROOT, Reader::new(packed_key).key().ok()?.as_bytes());
        if position < REMEMBERED_KEYS && packed_key.len() <= REMEMBERED_KEY_BYTES {
            self.last_keys.resize_with(self.last_keys.len().max(position + 1), Default::default);
            packed_key.clone_into(&mut self.last_keys[position].0);
            self.last_keys[position].1 = path;
        }
        Some(path)
    }

    /// Adds a term to the current doc.
    fn add_term(&mut self, path: u32, text: &[u8]) {
        let doc = self.term_counts.len() as u32;
        let (term, is_new) = self.terms.intern(path, text);
        if is_new {
            self.heap_bytes += ENTRY_BYTES + text.len();
            self.last_doc.push(doc);
        } else if std::mem::replace(&mut self.last_doc[term as usize], doc) == doc {
            return;
        }
        self.doc_terms.push(term);
        self.heap_bytes += POSTING_BYTES;
    }

    fn marker(&mut self, path: u32, marker: Marker) {
        self.add_term(path, &[marker as u8]);
    }

    /// Gives a new value its code. Its terms are those from `first_term` on.
    fn add_value(&mut self, path: u32, value: u32, first_term: u32) {
        if let more @ 1.. = (path as usize + 1).saturating_sub(self.columns.len()) {
            self.columns.resize_with(path as usize + 1, ColumnBuilder::default);
            self.heap_bytes += ENTRY_BYTES + more * size_of::<ColumnBuilder>();
        }
        let values = &mut self.columns[path as usize].values;
        values.push(value);
        let terms = first_term..self.doc_terms.len() as u32;
        self.known_values.push(KnownValue { code: values.len() as u32, terms });
    }

    fn keep_whole(&mut self, record: Record<'_>) {
        self.marker(ROOT, Marker::Unfinished);
        self.records.push(record.packed);
        self.heap_bytes += record.packed.len();
    }

    /// Completes the current doc, whose terms are those from `first_term` on.
    fn end_doc(&mut self, id: &str, first_term: usize) {
        self.term_counts.push((self.doc_terms.len() - first_term) as u32);
        self.ids.push(id.as_bytes());
        self.heap_bytes += DOC_BYTES + id.len();
    }

    fn write(self, writer: &mut SegmentWriter) -> io::Result<()> {
        let Self {
            ids, paths, terms, doc_terms, term_counts, values, mut columns, records, ..
        } = self;
        let values = values.into_texts();
        write_ids(writer, &ids)?;

        let path_count = paths.len() + 1;
        let paths = paths.into_sorted(path_count);
        let root_keys = paths.starts[ROOT as usize + 1] as usize;
        let keys = write_dictionary(writer, paths)?;
        writer.numbers(keys.iter().map(|entry| entry + 1))?;

        let terms = write_dictionary(writer, terms.into_sorted(path_count))?;
        let docs =
            term_counts.iter().zip(0..).flat_map(|(&count, doc)| (0..count).map(move |_| doc));
        let (starts, docs) = counting_sort(terms.len(), doc_terms.iter().copied().zip(docs));
        let mut lists = Vec::new();
        writer.numbers(terms.into_iter().map(|term| {
            let (start, end) = (starts[term as usize], starts[term as usize + 1]);
            postings::write(&mut lists, &docs[start as usize..end as usize], ids.len())
        }))?;
        writer.column([lists])?;

        let columns = keys[..root_keys].iter().map(|&entry| {
            columns.get_mut(entry as usize + 1).map(std::mem::take).unwrap_or_default()
        });
        value_column::write(writer, columns, &values)?;
        writer.texts((0..records.len() as u32).map(|record| records.get(record)))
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

pub(super) fn write_ids(writer: &mut SegmentWriter, ids: &TextList) -> io::Result<()> {
    let mut doc_of_rank: Vec<u32> = (0..ids.len() as u32).collect();
    ids.sort(&mut doc_of_rank);
    let mut rank_of_doc = vec![0; ids.len()];
    doc_of_rank.iter().zip(0..).for_each(|(&doc, rank)| rank_of_doc[doc as usize] = rank);
    writer.texts(doc_of_rank.iter().map(|&doc| ids.get(doc)))?;
    writer.numbers(doc_of_rank)?;
    writer.numbers(rank_of_doc)
}

/// Writes each path's range and the texts. Returns the entry numbers in file order.
fn write_dictionary(writer: &mut SegmentWriter, sorted: SortedDictionary) -> io::Result<Vec<u32>> {
    writer.numbers(sorted.starts)?;
    writer.texts(sorted.order.iter().map(|&entry| sorted.texts.get(entry)))?;
    Ok(sorted.order)
}

#[inline]
fn is_lower_ascii(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase())
}
