//! Filters, counts and groups a selection by the exact values of a top-level grain.
//!
//! The callbacks run once for each distinct value in each segment, so a value may be visited several
//! times. They get `None` for the docs that lack the grain.

use std::collections::{BTreeMap, BTreeSet};

use brine_wire::Record;
use roaring::RoaringBitmap;

use super::cell::{Cell, Kind};
use super::error::Result;
use super::grain_tree::{Paths, Terms};
use super::postings::{BitmapBuilder, Postings};
use super::segment::{ROOT, Segment};
use super::segment_rows::SegmentRows;
use super::selection::{Doc, Selection};
use super::snapshot::Snapshot;
use super::value_column::ValueColumn;

/// The most keys that [`Snapshot::keys`] returns.
pub const MAX_KEYS: usize = 1 << 16;

/// Docs of one segment whose values are in one column, with the code of each.
struct Coded<'a> {
    view: usize,
    docs: RoaringBitmap,
    codes: Vec<u32>,
    /// `None` if no doc of the segment has the grain.
    column: Option<ValueColumn<'a>>,
}

impl Coded<'_> {
    fn cell(&mut self, code: u32) -> Result<Option<Cell<'_>>> {
        self.column.as_mut().map_or(Ok(None), |column| column.cell(code))
    }

    fn code_count(&self) -> usize {
        self.column.as_ref().map_or(1, ValueColumn::code_count)
    }
}

enum Batch<'a> {
    Coded(Box<Coded<'a>>),
    /// A doc whose value is not in a column.
    Single(Doc, Option<Cell<'a>>),
}

/// Receives a value, and docs that have it.
type VisitGroup<'a> = dyn FnMut(Option<Cell<'_>>, &[Doc]) -> Result<()> + 'a;

impl Snapshot {
    /// The top-level grains that any selected record has, including its id grain. Beyond
    /// [`MAX_KEYS`], the last in order are omitted.
    pub fn keys(&self, selection: &Selection) -> Result<BTreeSet<String>> {
        let types = self.count_by_type(selection).into_keys();
        let mut keys = BTreeSet::from_iter(types.map(|it| it.id_grain().to_owned()));
        let add = |keys: &mut BTreeSet<String>, key| {
            keys.insert(key);
            if keys.len() > MAX_KEYS {
                keys.pop_last();
            }
        };
        for (view, docs) in self.views.iter().zip(&selection.0).filter(|(_, it)| !it.is_empty()) {
            let segment = &*view.segment;
            let mut rows = SegmentRows::new(segment, 0);
            for doc in docs.range(segment.indexed_docs()..) {
                for (key, _) in (Record { id: "", packed: rows.unindexed(doc)? }).entries() {
                    if !keys.contains(key) {
                        add(&mut keys, key.to_owned());
                    }
                }
            }
            for (index, (key, _)) in Paths::of(segment).children(ROOT)?.into_iter().enumerate() {
                if !keys.contains(&key) && ValueColumn::at(segment, index)?.intersects(docs)? {
                    add(&mut keys, key);
                }
            }
        }
        Ok(keys)
    }

    /// Counts the selected records that have each kind of value for `key`.
    pub fn kinds(&self, selection: &Selection, key: &str) -> Result<BTreeMap<Kind, u64>> {
        let mut kinds = BTreeMap::new();
        self.count_values(selection, key, &mut |cell, count| {
            if let Some(cell) = cell {
                *kinds.entry(cell.kind()).or_default() += count;
            }
            Ok(())
        })?;
        Ok(kinds)
    }

    pub fn filter_values(
        &self,
        selection: &Selection,
        key: &str,
        keep: &mut dyn FnMut(Option<Cell<'_>>) -> bool,
    ) -> Result<Selection> {
        let views = self.views.iter();
        let mut kept = Vec::from_iter(views.map(|view| BitmapBuilder::new(view.segment.docs())));
        self.for_each_batch(selection, key, &mut |batch| {
            match batch {
                Batch::Single(doc, cell) if keep(cell) => kept[doc.view()].add(doc.doc),
                Batch::Single(..) => {}
                Batch::Coded(mut coded) => {
                    let mut answers = vec![None; coded.code_count()];
                    let (docs, codes) =
                        (std::mem::take(&mut coded.docs), std::mem::take(&mut coded.codes));
                    for (doc, code) in docs.iter().zip(codes) {
                        let is_kept = match &mut answers[code as usize] {
                            Some(known) => *known,
                            unknown => *unknown.insert(keep(coded.cell(code)?)),
                        };
                        if is_kept {
                            kept[coded.view].add(doc);
                        }
                    }
                }
            }
            Ok(())
        })?;
        Ok(Selection(kept.into_iter().map(BitmapBuilder::finish).collect()))
    }

    pub fn count_values(
        &self,
        selection: &Selection,
        key: &str,
        visit: &mut dyn FnMut(Option<Cell<'_>>, u64) -> Result<()>,
    ) -> Result<()> {
        self.for_each_batch(selection, key, &mut |batch| match batch {
            Batch::Single(_, cell) => visit(cell, 1),
            Batch::Coded(mut coded) => {
                let mut counts = vec![0u32; coded.code_count()];
                coded.codes.iter().for_each(|&code| counts[code as usize] += 1);
                let mut used = (0..).zip(counts).filter(|&(_, count)| count > 0);
                used.try_for_each(|(code, count)| visit(coded.cell(code)?, count.into()))
            }
        })
    }

    pub fn group_values(
        &self,
        selection: &Selection,
        key: &str,
        visit: &mut VisitGroup<'_>,
    ) -> Result<()> {
        let mut docs = Vec::new();
        self.for_each_batch(selection, key, &mut |batch| match batch {
            Batch::Single(doc, cell) => visit(cell, &[doc]),
            Batch::Coded(mut coded) => {
                let mut pairs = Vec::from_iter(coded.codes.iter().copied().zip(&coded.docs));
                pairs.sort_by_key(|&(code, _)| code);
                pairs.chunk_by(|a, b| a.0 == b.0).try_for_each(|group| {
                    docs.clear();
                    docs.extend(group.iter().map(|&(_, doc)| Doc::new(coded.view, doc)));
                    visit(coded.cell(group[0].0)?, &docs)
                })
            }
        })
    }

    /// Returns a superset of the docs whose value for `key` is the string `text`, or starts with it,
    /// in any letter case. It reads the postings, so it is quick however many values there are.
    pub fn narrow_to_text(
        &self,
        selection: &Selection,
        key: &str,
        text: &str,
        is_prefix: bool,
    ) -> Result<Selection> {
        // The lower case of a sigma depends on what follows it.
        let text = text.split_once('Σ').filter(|_| is_prefix).map_or(text, |(start, _)| start);
        let (text, mut found) = (text.to_lowercase(), selection.clone());
        for (view, docs) in self.views.iter().zip(&mut found.0).filter(|(_, it)| !it.is_empty()) {
            let segment = &*view.segment;
            let mut matches = BitmapBuilder::new(segment.docs());
            if !view.is_remote()
                && let Some(path) = Paths::of(segment).child(ROOT, key.as_bytes())?
            {
                let mut terms = Terms::of(segment);
                let all = terms.scalars_at(path)?;
                let range = match is_prefix {
                    true => terms.texts.starting_with(all, text.as_bytes())?,
                    false => terms.texts.equal_to(all, text.as_bytes())?,
                };
                Postings::of(segment).collect_into(range, &mut matches)?;
            }
            *docs &= matches.finish() | outside_column(segment, key);
        }
        Ok(found)
    }

    fn for_each_batch(
        &self,
        selection: &Selection,
        key: &str,
        visit: &mut dyn FnMut(Batch<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut rows = self.rows(&[key.to_owned()]);
        for (view, docs) in selection.0.iter().enumerate().filter(|(_, it)| !it.is_empty()) {
            let segment = &*self.views[view].segment;
            let singles = docs & outside_column(segment, key);
            let docs = docs - &singles;
            if !docs.is_empty() {
                let mut column = ValueColumn::open(segment, key)?;
                let codes = match &mut column {
                    Some(column) => column.codes(&docs)?,
                    None => vec![0; docs.len() as usize],
                };
                visit(Batch::Coded(Coded { view, docs, codes, column }.into()))?;
            }
            for doc in singles.iter().map(|doc| Doc::new(view, doc)) {
                visit(Batch::Single(doc, rows.cell(doc, 0)?))?;
            }
        }
        Ok(())
    }
}

/// The docs whose value for `key` is not in a column: those that are unindexed, and those for which
/// it is the id.
fn outside_column(segment: &Segment, key: &str) -> RoaringBitmap {
    let mut docs = RoaringBitmap::new();
    docs.insert_range(segment.indexed_docs()..segment.docs());
    let by_id = segment.by_type().iter().filter(|(rtype, _)| rtype.id_grain() == key);
    by_id.fold(docs, |all, (_, docs)| all | docs)
}
