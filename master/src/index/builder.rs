//! Inverts chunks into a segment. Every registered record passes through here, so it reads the
//! packed grains in place and allocates nothing for a record.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use brine_common::python;
use brine_wire::packed::{Reader, Token};
use brine_wire::{Chunk, Record, Scope};

use super::dictionary::{Dictionary, Sorted, TextList, group};
use super::postings;
use super::segment::{Draft, Mark, ROOT, Segment, Slot};

/// The measure of a full segment, in which shares and fills are given.
pub(super) const FULL: u64 = 1 << 30;

const MAX_CHUNKS: u64 = 16 << 10;
const MAX_UNPACKED_BYTES: u64 = 32 << 20;

/// The heap that each thing takes, beside its text, until its segment is written.
const DOC_BYTES: usize = 32;
const ENTRY_BYTES: usize = 56;
const USE_BYTES: usize = 8;

/// When a segment is full. It then ends with the chunk that filled it.
#[derive(Clone, Copy)]
pub(super) struct Capacity {
    pub(super) docs: u64,
    /// Within one chunk the builder goes on to three times this. Docs that have no room even then
    /// are marked [unfinished](Mark::Unfinished), and are checked one by one in each query.
    pub(super) heap_bytes: usize,
}

impl Capacity {
    pub(super) const USUAL: Self = Self { docs: 128 << 10, heap_bytes: 32 << 20 };
}

#[derive(Default)]
struct Tables {
    slots: Vec<Slot>,
    shares: u64,
    heap_bytes: usize,
    ids: TextList,
    /// A path is its parent's number and a key. Entry `n` is path `n + 1`, since 0 is the root.
    paths: Dictionary,
    terms: Dictionary,
    /// For each term, the last doc that had it.
    last_doc: Vec<u32>,
    /// The terms of each doc in turn, and how many each doc has.
    uses: Vec<u32>,
    use_counts: Vec<u32>,
}

pub(super) struct Builder {
    capacity: Capacity,
    tables: Tables,
    scratch: Vec<u8>,
}

impl Builder {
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
        let id_path = self.tables.path(ROOT, id_grain.as_bytes());
        for record in chunk.records() {
            let before = self.tables.uses.len();
            if self.record(record, id_grain, id_path).is_none() {
                self.tables.mark(ROOT, Mark::Unfinished);
            }
            self.tables.use_counts.push((self.tables.uses.len() - before) as u32);
            self.tables.ids.push(record.id.as_bytes());
            self.tables.heap_bytes += DOC_BYTES + record.id.len();
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.fill() >= FULL
    }

    /// Writes what has been added, if anything has. The builder is empty afterwards in any case.
    pub(super) fn finish(&mut self, dir: &Path) -> Result<Option<Segment>> {
        let fill = self.fill();
        let mut tables = std::mem::replace(self, Self::new(self.capacity)).tables;
        let slots = std::mem::take(&mut tables.slots);
        if slots.is_empty() {
            return Ok(None);
        }
        Draft::write(dir, slots, fill, |draft| tables.write(draft)).map(Some)
    }

    fn fill(&self) -> u64 {
        let by_heap = FULL * self.tables.heap_bytes as u64 / self.capacity.heap_bytes as u64;
        self.tables.shares.max(by_heap)
    }

    /// Indexes the grains as [`Record::grains`] shows them. `None` if it stopped short.
    fn record(&mut self, record: Record<'_>, id_grain: &str, id_path: u32) -> Option<()> {
        let mut reader = Reader::new(record.packed);
        let Token::Map(len) = self.token(&mut reader)? else { return None };
        self.tables.mark(ROOT, Mark::FilledMap);
        if is_lower_ascii(record.id) {
            self.tables.mark(id_path, Mark::SameAsId);
        } else {
            self.text(id_path, record.id);
        }
        (0..len).try_for_each(|_| match reader.key().ok()? {
            key if key == id_grain => reader.skip().ok(),
            key => self.entry(ROOT, key.as_bytes(), &mut reader),
        })
    }

    fn entry(&mut self, parent: u32, key: &[u8], reader: &mut Reader<'_>) -> Option<()> {
        let path = self.tables.path(parent, key);
        self.value(path, reader)
    }

    fn value(&mut self, path: u32, reader: &mut Reader<'_>) -> Option<()> {
        match self.token(reader)? {
            Token::Text(text) => self.text(path, text),
            Token::Null => self.tables.term(path, b"none"),
            Token::Bool(true) => self.tables.term(path, b"true"),
            Token::Bool(false) => self.tables.term(path, b"false"),
            Token::Unsigned(number) => self.whole_number(path, number)?,
            Token::Signed(number) => self.whole_number(path, number)?,
            Token::Float(number) => self.text(path, &python::float(number)),
            Token::Map(0) => self.tables.mark(path, Mark::EmptyMap),
            Token::Map(len) => {
                self.tables.mark(path, Mark::FilledMap);
                for _ in 0..len {
                    self.entry(path, reader.key().ok()?.as_bytes(), reader)?;
                }
            }
            Token::List(len) => {
                self.tables.mark(path, Mark::List);
                let members = self.tables.path(path, &[Mark::Member as u8]);
                (0..len).try_for_each(|_| self.value(members, reader))?;
            }
        }
        Some(())
    }

    /// The next token, while there is room for it.
    #[inline]
    fn token<'a>(&self, reader: &mut Reader<'a>) -> Option<Token<'a>> {
        reader.token().ok().filter(|_| self.tables.heap_bytes < 3 * self.capacity.heap_bytes)
    }

    #[inline]
    fn text(&mut self, path: u32, text: &str) {
        if is_lower_ascii(text) {
            self.tables.term(path, text.as_bytes());
        } else if text.is_ascii() {
            self.scratch.clear();
            self.scratch.extend(text.bytes().map(|byte| byte.to_ascii_lowercase()));
            self.tables.term(path, &self.scratch);
        } else {
            self.tables.term(path, text.to_lowercase().as_bytes());
        }
    }

    fn whole_number(&mut self, path: u32, number: impl std::fmt::Display) -> Option<()> {
        self.scratch.clear();
        write!(self.scratch, "{number}").ok()?;
        self.tables.term(path, &self.scratch);
        Some(())
    }
}

impl Tables {
    #[inline]
    fn path(&mut self, parent: u32, key: &[u8]) -> u32 {
        let (entry, is_new) = self.paths.intern(parent, key);
        if is_new {
            self.heap_bytes += ENTRY_BYTES + key.len();
        }
        entry + 1
    }

    /// Notes that the doc which is being added has a term.
    fn term(&mut self, path: u32, text: &[u8]) {
        let doc = self.use_counts.len() as u32;
        let (term, is_new) = self.terms.intern(path, text);
        if is_new {
            self.heap_bytes += ENTRY_BYTES + text.len();
            self.last_doc.push(doc);
        } else if std::mem::replace(&mut self.last_doc[term as usize], doc) == doc {
            return;
        }
        self.uses.push(term);
        self.heap_bytes += USE_BYTES;
    }

    fn mark(&mut self, path: u32, mark: Mark) {
        self.term(path, &[mark as u8]);
    }

    fn write(self, draft: &mut Draft) -> io::Result<()> {
        let Self { ids, paths, terms, uses, use_counts, .. } = self;
        write_ids(draft, &ids)?;

        let path_count = paths.len() + 1;
        let keys = write_dictionary(draft, paths.into_sorted(path_count))?;
        draft.numbers(keys.into_iter().map(|entry| entry + 1))?;

        let terms = write_dictionary(draft, terms.into_sorted(path_count))?;
        let docs =
            use_counts.iter().zip(0..).flat_map(|(&count, doc)| (0..count).map(move |_| doc));
        let (starts, docs) = group(terms.len(), uses.iter().copied().zip(docs));
        let mut lists = Vec::new();
        draft.numbers(terms.into_iter().map(|term| {
            let (start, end) = (starts[term as usize], starts[term as usize + 1]);
            postings::write(&mut lists, &docs[start as usize..end as usize], ids.len())
        }))?;
        draft.column([lists])
    }
}

pub(super) fn write_ids(draft: &mut Draft, ids: &TextList) -> io::Result<()> {
    let mut doc_of_rank: Vec<u32> = (0..ids.len() as u32).collect();
    ids.sort(&mut doc_of_rank);
    let mut rank_of_doc = vec![0; ids.len()];
    doc_of_rank.iter().zip(0..).for_each(|(&doc, rank)| rank_of_doc[doc as usize] = rank);
    draft.texts(doc_of_rank.iter().map(|&doc| ids.get(doc)))?;
    draft.numbers(doc_of_rank)?;
    draft.numbers(rank_of_doc)
}

/// Writes each path's range and the texts. Returns the entries in the order of the file.
fn write_dictionary(draft: &mut Draft, sorted: Sorted) -> io::Result<Vec<u32>> {
    draft.numbers(sorted.starts)?;
    draft.texts(sorted.order.iter().map(|&entry| sorted.texts.get(entry)))?;
    Ok(sorted.order)
}

#[inline]
fn is_lower_ascii(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase())
}
