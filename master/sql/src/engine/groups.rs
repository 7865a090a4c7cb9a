//! A scan's rows by the values of some columns, for joins and for `GROUP BY`.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use brine_index::Doc;

use super::memory;
use super::reader::Source;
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
    /// The same docs, once a lookup has needed them in this order.
    pub(super) by_id: OnceLock<Vec<Doc>>,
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

/// Returns the groups in the order of their keys. There must be at least one column.
pub(super) fn build(source: &Source, columns: &[KeyColumn]) -> Result<Vec<Group>> {
    let mut groups = BTreeMap::<Vec<Vec<u8>>, Vec<Doc>>::new();
    let mut add = |keys: &[Vec<u8>], docs: &[Doc]| {
        let mut bytes = 2 * size_of_val(docs);
        let group = match groups.get_mut(keys) {
            Some(group) => group,
            None => {
                bytes += 2 * OVERHEAD + keys.iter().map(|key| OVERHEAD + key.len()).sum::<usize>();
                groups.entry(keys.to_vec()).or_default()
            }
        };
        group.extend_from_slice(docs);
        memory::reserve(bytes as i64)
            .then_some(())
            .ok_or(Error::Memory(source.budget.limits.memory))
    };
    let (first, others) = columns.split_first().expect("there is a column");
    let (field, form) = source.scan.columns[first.column];
    let mut reader = source.reader();
    source.group(&source.scan.rows, field, &mut |datum, docs| {
        let mut keys = vec![first.key(&form.of(datum))];
        if others.is_empty() {
            return add(&keys, docs);
        }
        docs.iter().try_for_each(|&doc| {
            source.budget.tick()?;
            keys.truncate(1);
            for other in others {
                let (field, form) = source.scan.columns[other.column];
                keys.push(other.key(&form.of(reader.get(doc, field)?)));
            }
            add(&keys, &[doc])
        })
    })?;
    Ok(groups
        .into_iter()
        .map(|(keys, docs)| Group { keys, docs, by_id: OnceLock::new() })
        .collect())
}
