//! Builds a segment (an inverted index) from chunks. Every registered record passes through here,
//! so packed grains are read in place, with no allocation per record.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use brine_runtime::python;
use brine_wire::types::packed::{Reader, Token};
use brine_wire::{Chunk, Record, Scope};

use super::dictionary::{Dictionary, SortedDictionary, TextList, counting_sort};
use super::postings;
use super::segment::{Marker, ROOT, Segment, SegmentWriter, Slot};

/// The fixed-point value of a full segment. Shares and fills are fractions of it.
pub(super) const FULL: u64 = 1 << 30;

const MAX_CHUNKS: u64 = 16 << 10;
const MAX_UNPACKED_BYTES: u64 = 32 << 20;

/// Estimated heap overhead of each doc, dictionary entry and posting while a segment is built,
/// excluding text.
const DOC_BYTES: usize = 32;
const ENTRY_BYTES: usize = 56;
const POSTING_BYTES: usize = 8;

/// The limits at which a segment is full. The chunk that reaches a limit is its last.
#[derive(Clone, Copy)]
pub(super) struct Capacity {
    pub(super) docs: u64,
    /// Within one chunk, the builder may use up to three times this. Docs that still do not fit are
    /// marked [unfinished](Marker::Unfinished), and each query checks them one by one.
    pub(super) heap_bytes: usize,
}

impl Capacity {
    pub(super) const DEFAULT: Self = Self { docs: 128 << 10, heap_bytes: 32 << 20 };
}

#[derive(Default)]
struct Tables {
    slots: Vec<Slot>,
    shares: u64,
    heap_bytes: usize,
    ids: TextList,
    /// Keyed by parent path and key. Entry `n` is path `n + 1`, because 0 is the root.
    paths: Dictionary,
    terms: Dictionary,
    /// For each term, the last doc that contained it.
    last_doc: Vec<u32>,
    /// The terms of all docs in doc order. `term_counts` has the number for each doc.
    doc_terms: Vec<u32>,
    term_counts: Vec<u32>,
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
        let share = (FULL * u64::from(chunk.name().records) / self.capacity.docs)
            .max(FULL * chunk.unpacked_len() as u64 / MAX_UNPACKED_BYTES)
            .max(FULL / MAX_CHUNKS);
        let first_doc = self.tables.ids.len() as u32;
        self.tables.slots.push(Slot {
            scope: scope.clone(),
            chunk: chunk.name(),
            first_doc,
            share,
        });
        self.tables.shares += share;
        let id_grain = scope.rtype.id_grain();
        let id_path = self.tables.intern_path(ROOT, id_grain.as_bytes());
        for record in chunk.records() {
            let before = self.tables.doc_terms.len();
            if self.index_record(record, id_grain, id_path).is_none() {
                self.tables.marker(ROOT, Marker::Unfinished);
            }
            self.tables.term_counts.push((self.tables.doc_terms.len() - before) as u32);
            self.tables.ids.push(record.id.as_bytes());
            self.tables.heap_bytes += DOC_BYTES + record.id.len();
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

    fn fill(&self) -> u64 {
        let by_heap = FULL * self.tables.heap_bytes as u64 / self.capacity.heap_bytes as u64;
        self.tables.shares.max(by_heap)
    }

    /// Indexes a record's grains as [`Record::grains`] returns them. Returns `None` if it could not
    /// finish.
    fn index_record(&mut self, record: Record<'_>, id_grain: &str, id_path: u32) -> Option<()> {
        let mut reader = Reader::new(record.packed);
        let Token::Map(len) = self.next_token(&mut reader)? else { return None };
        self.tables.marker(ROOT, Marker::NonEmptyMap);
        if is_lower_ascii(record.id) {
            self.tables.marker(id_path, Marker::SameAsId);
        } else {
            self.index_text(id_path, record.id);
        }
        (0..len).try_for_each(|_| match reader.key().ok()? {
            key if key == id_grain => reader.skip().ok(),
            key => self.index_entry(ROOT, key.as_bytes(), &mut reader),
        })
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
                (0..len).try_for_each(|_| self.index_value(members, reader))?;
            }
        }
        Some(())
    }

    /// Reads the next token, or returns `None` once the heap limit is reached.
    #[inline]
    fn next_token<'a>(&self, reader: &mut Reader<'a>) -> Option<Token<'a>> {
        reader.token().ok().filter(|_| self.tables.heap_bytes < 3 * self.capacity.heap_bytes)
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

    fn write(self, writer: &mut SegmentWriter) -> io::Result<()> {
        let Self { ids, paths, terms, doc_terms, term_counts, .. } = self;
        write_ids(writer, &ids)?;

        let path_count = paths.len() + 1;
        let keys = write_dictionary(writer, paths.into_sorted(path_count))?;
        writer.numbers(keys.into_iter().map(|entry| entry + 1))?;

        let terms = write_dictionary(writer, terms.into_sorted(path_count))?;
        let docs =
            term_counts.iter().zip(0..).flat_map(|(&count, doc)| (0..count).map(move |_| doc));
        let (starts, docs) = counting_sort(terms.len(), doc_terms.iter().copied().zip(docs));
        let mut lists = Vec::new();
        writer.numbers(terms.into_iter().map(|term| {
            let (start, end) = (starts[term as usize], starts[term as usize + 1]);
            postings::write(&mut lists, &docs[start as usize..end as usize], ids.len())
        }))?;
        writer.column([lists])
    }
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
