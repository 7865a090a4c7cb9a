//! A scan's rows by the values of some columns, for joins and for `GROUP BY`.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use brine_index::Doc;

use super::memory;
use super::reader::{Reader, Source};
use crate::datum::Datum;
use crate::error::{Error, Result};

/// An estimate of the bytes that a group or one of its keys takes, besides the content.
const OVERHEAD: usize = 80;

/// A column to group by.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct KeyColumn {
    pub(super) column: usize,
    /// As in the collation NOCASE.
    pub(super) ignores_case: bool,
}

pub(super) struct Group {
    pub(super) keys: Vec<Vec<u8>>,
    pub(super) docs: Vec<Doc>,
}

impl KeyColumn {
    /// Equal values have equal keys. A sort key is its own key, and NULL has the empty one.
    pub(super) fn key(self, datum: &Datum<'_>) -> Vec<u8> {
        let mut key = match datum {
            Datum::Null => Vec::new(),
            Datum::Blob(bytes) => bytes.to_vec(),
            _ => [b"'", datum.text().as_bytes()].concat(),
        };
        if self.ignores_case {
            key.make_ascii_lowercase();
        }
        key
    }
}

/// A scan's rows by the hash of their keys. SQLite compares the values of the rows that it finds.
pub(super) struct HashIndex {
    hasher: RandomState,
    /// Sorted.
    entries: Vec<(u64, Doc)>,
    /// The docs of each hash that has several, once they have been looked up.
    found: HashMap<u64, Arc<[Doc]>>,
}

impl HashIndex {
    pub(super) fn build(source: &Source, columns: &[KeyColumn]) -> Result<Self> {
        let rows = source.scan.rows.len() as usize;
        reserve(source, rows * size_of::<(u64, Doc)>())?;
        let (hasher, mut entries) = (RandomState::new(), Vec::with_capacity(rows));
        for_each_key(source, columns, &mut |keys, docs| {
            let hash = hasher.hash_one(keys);
            entries.extend(docs.iter().map(|&doc| (hash, doc)));
            Ok(())
        })?;
        entries.sort_unstable();
        Ok(Self { hasher, entries, found: HashMap::new() })
    }

    pub(super) fn find(
        &mut self,
        source: &Source,
        reader: &mut Reader<'_>,
        keys: &[Vec<u8>],
    ) -> Result<Arc<[Doc]>> {
        let hash = self.hasher.hash_one(keys);
        if let Some(docs) = self.found.get(&hash) {
            return Ok(docs.clone());
        }
        let from = &self.entries[self.entries.partition_point(|it| it.0 < hash)..];
        let docs = Vec::from_iter(from.iter().take_while(|it| it.0 == hash).map(|it| it.1));
        if docs.len() < 2 {
            return Ok(docs.into());
        }
        reserve(source, OVERHEAD + size_of_val(&*docs))?;
        let docs = if source.scan.is_ordered { reader.sorted(&docs)? } else { docs };
        Ok(self.found.entry(hash).or_insert(docs.into()).clone())
    }
}

/// Returns the groups in the order of their keys.
pub(super) fn sorted(source: &Source, columns: &[KeyColumn]) -> Result<Vec<Group>> {
    let mut groups = BTreeMap::<Vec<Vec<u8>>, Vec<Doc>>::new();
    for_each_key(source, columns, &mut |keys, docs| {
        let mut bytes = 2 * size_of_val(docs);
        if let Some(group) = groups.get_mut(keys) {
            group.extend_from_slice(docs);
        } else {
            bytes += 2 * OVERHEAD + keys.iter().map(|key| OVERHEAD + key.len()).sum::<usize>();
            groups.insert(keys.to_vec(), docs.to_vec());
        }
        reserve(source, bytes)
    })?;
    Ok(groups.into_iter().map(|(keys, docs)| Group { keys, docs }).collect())
}

type Visitor<'a> = &'a mut dyn FnMut(&[Vec<u8>], &[Doc]) -> Result<()>;

/// Visits all rows with their keys. There must be at least one column.
fn for_each_key(source: &Source, columns: &[KeyColumn], visit: Visitor<'_>) -> Result<()> {
    let (first, others) = columns.split_first().expect("there is a column");
    let (field, form) = source.scan.columns[first.column];
    let (mut reader, mut keys) = (source.reader(), Vec::new());
    source.group(&source.scan.rows, field, &mut |datum, docs| {
        keys.clear();
        keys.push(first.key(&form.of(datum)));
        if others.is_empty() {
            return visit(&keys, docs);
        }
        docs.iter().try_for_each(|&doc| {
            source.budget.tick()?;
            keys.truncate(1);
            for other in others {
                let (field, form) = source.scan.columns[other.column];
                keys.push(other.key(&form.of(reader.get(doc, field)?)));
            }
            visit(&keys, &[doc])
        })
    })
}

fn reserve(source: &Source, bytes: usize) -> Result<()> {
    memory::reserve(bytes as i64).then_some(()).ok_or(Error::Memory(source.budget.limits.memory))
}
