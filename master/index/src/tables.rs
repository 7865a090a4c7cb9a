//! What the segment builder accumulates in memory, and how that is written as a segment's columns.

use std::io;
use std::ops::Range;

use brine_wire::Record;
use brine_wire::types::packed::Reader;

use super::dictionary::{Dictionary, SortedDictionary, TextList, counting_sort};
use super::postings;
use super::segment::{Marker, ROOT, SegmentWriter, Slot};
use super::value_column::{self, ColumnBuilder};

/// Estimated heap overhead of each doc, dictionary entry, posting and cell while a segment is built,
/// excluding text.
const DOC_BYTES: usize = 32;
const ENTRY_BYTES: usize = 56;
const POSTING_BYTES: usize = 8;
const CELL_BYTES: usize = 8;

/// How many of a record's first keys are remembered for the next record, if they are this short.
const REMEMBERED_KEYS: usize = 256;
const REMEMBERED_KEY_BYTES: usize = 256;

#[derive(Default)]
pub(super) struct Tables {
    pub(super) slots: Vec<Slot>,
    pub(super) shares: u64,
    pub(super) heap_bytes: usize,
    pub(super) ids: TextList,
    /// Keyed by parent path and key. Entry `n` is path `n + 1`, because 0 is the root.
    paths: Dictionary,
    /// The packed key and the path that were last seen at each position of a record.
    last_keys: Vec<(Vec<u8>, u32)>,
    terms: Dictionary,
    /// For each term, the last doc that contained it.
    last_doc: Vec<u32>,
    /// The terms of all docs in doc order. `term_counts` has the number for each doc.
    pub(super) doc_terms: Vec<u32>,
    term_counts: Vec<u32>,
    /// The packed values of top-level grains, keyed by path.
    pub(super) values: Dictionary,
    known_values: Vec<KnownValue>,
    /// By path. Only the root's children have cells.
    columns: Vec<ColumnBuilder>,
    /// The packed grains of the unfinished docs, which follow all others.
    pub(super) records: TextList,
}

struct KnownValue {
    code: u32,
    /// Where in `doc_terms` its first doc has its terms.
    terms: Range<u32>,
}

impl Tables {
    #[inline]
    pub(super) fn intern_path(&mut self, parent: u32, key: &[u8]) -> u32 {
        let (entry, is_new) = self.paths.intern(parent, key);
        if is_new {
            self.heap_bytes += ENTRY_BYTES + key.len();
        }
        entry + 1
    }

    /// The path of a record's top-level key. Most records have the keys of the one before, in the
    /// same order, which saves decoding and hashing them.
    #[inline]
    pub(super) fn root_path(&mut self, position: usize, packed_key: &[u8]) -> Option<u32> {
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
    pub(super) fn add_term(&mut self, path: u32, text: &[u8]) {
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

    pub(super) fn marker(&mut self, path: u32, marker: Marker) {
        self.add_term(path, &[marker as u8]);
    }

    /// Gives the newest value its code. Its terms are those from `first_term` on.
    pub(super) fn add_value(&mut self, path: u32, bytes: usize, first_term: u32) {
        if let more @ 1.. = (path as usize + 1).saturating_sub(self.columns.len()) {
            self.columns.resize_with(path as usize + 1, ColumnBuilder::default);
            self.heap_bytes += ENTRY_BYTES + more * size_of::<ColumnBuilder>();
        }
        let values = &mut self.columns[path as usize].values;
        values.push(self.known_values.len() as u32);
        let terms = first_term..self.doc_terms.len() as u32;
        self.known_values.push(KnownValue { code: values.len() as u32, terms });
        self.heap_bytes += ENTRY_BYTES + bytes;
    }

    /// Gives the current doc the terms of a value that an earlier doc had.
    #[inline]
    pub(super) fn copy_terms(&mut self, value: u32) {
        let Range { start, end } = self.known_values[value as usize].terms;
        match end - start {
            1 => self.doc_terms.push(self.doc_terms[start as usize]),
            _ => self.doc_terms.extend_from_within(start as usize..end as usize),
        }
        self.heap_bytes += POSTING_BYTES * (end - start) as usize;
    }

    #[inline]
    pub(super) fn add_cell(&mut self, path: u32, value: u32) {
        let (doc, code) = (self.term_counts.len() as u32, self.known_values[value as usize].code);
        self.columns[path as usize].cells.push((doc, code));
        self.heap_bytes += CELL_BYTES;
    }

    pub(super) fn keep_whole(&mut self, record: Record<'_>) {
        self.marker(ROOT, Marker::Unfinished);
        self.records.push(record.packed);
        self.heap_bytes += record.packed.len();
    }

    /// Completes the current doc, whose terms are those from `first_term` on.
    pub(super) fn end_doc(&mut self, id: &str, first_term: usize) {
        self.term_counts.push((self.doc_terms.len() - first_term) as u32);
        self.ids.push(id.as_bytes());
        self.heap_bytes += DOC_BYTES + id.len();
    }

    pub(super) fn write(self, writer: &mut SegmentWriter) -> io::Result<()> {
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
