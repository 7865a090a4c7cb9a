//! Reads a selection's exact grains: from the index's columns where it can, and else from the chunks.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use brine_index::{Cell, Doc, IndexError, IsDamaged, MAX_KEYS, Rows};
use brine_matchers::{first_step, value_at};
use brine_runtime::python;
use brine_wire::types::packed;
use brine_wire::value::{Map, Value};
use brine_wire::{Record, Scope};

use super::{Resolved, distributed};

/// Memory limit for the distinct values of one count.
const MAX_COUNT_BYTES: usize = 64 << 20;

/// Memory overhead per distinct value, excluding its text.
const ENTRY_BYTES: usize = 64;

type RecordVisitor<'a> = &'a mut dyn FnMut(&Scope, Record<'_>) -> Result<()>;

/// How many selected entities have each value of a grain.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct GrainCounts {
    /// Values are formatted as in Python. A list counts once for each distinct member.
    pub(crate) values: BTreeMap<String, u64>,
    /// How many do not have the grain, or have an empty list.
    pub(crate) missing: u64,
    bytes: usize,
}

/// An entity's id, and some of its top-level grains.
#[derive(Default)]
pub(crate) struct Row {
    pub(crate) id: String,
    packed: Vec<u8>,
    ends: Vec<usize>,
}

impl Resolved {
    /// Visits each entity once, in no particular order, with only a few chunks in memory at a time.
    /// A minion that has sent no grains has an empty record. Stops at the first error from `visit`.
    pub(crate) fn for_each_record(
        &self,
        mut visit: impl FnMut(&Scope, Record<'_>) -> Result<()>,
    ) -> Result<()> {
        self.for_each_unindexed(&mut visit)?;
        let mut picks = self.snapshot.picks(&self.selection);
        picks.try_for_each(|pick| pick.read(|_, record| visit(pick.chunk.scope(), record)))
    }

    /// Like [`for_each_record`](Self::for_each_record), but reads only the top-level grains `keys`.
    pub(crate) fn for_each_row(
        &self,
        keys: &[String],
        mut visit: impl FnMut(&Scope, &Row) -> Result<()>,
    ) -> Result<()> {
        let (mut row, mut rows) = (Row::default(), self.snapshot.rows(keys));
        self.for_each_unindexed(&mut |scope, record| {
            row.read_record(scope, record, keys);
            visit(scope, &row)
        })?;
        for doc in self.snapshot.local(&self.selection).into_docs() {
            let scope = self.snapshot.scope_of(doc);
            match row.read_columns(&mut rows, doc, keys.len()) {
                Err(error) if error.is_damaged() => row.read_record(scope, rows.record(doc)?, keys),
                other => other?,
            }
            visit(scope, &row)?;
        }
        Ok(())
    }

    /// Like [`Snapshot::keys`](brine_index::Snapshot::keys), for all entities.
    pub(crate) fn grain_keys(&self) -> Result<BTreeSet<String>> {
        let (mut keys, is_intact) = match self.snapshot.keys(&self.snapshot.local(&self.selection))
        {
            Err(error) if error.is_damaged() => (BTreeSet::new(), false),
            keys => (keys?, true),
        };
        let mut add = |scope: &Scope, record: Record<'_>| {
            for key in record.entries().map(|(key, _)| key).chain([scope.rtype.id_grain()]) {
                if keys.len() < MAX_KEYS && !keys.contains(key) {
                    keys.insert(key.to_owned());
                }
            }
            Ok(())
        };
        if is_intact {
            self.for_each_unindexed(&mut add)?
        } else {
            self.for_each_record(add)?
        }
        Ok(keys)
    }

    /// Counts by the grain at a path such as `owner:team`.
    pub(crate) fn count_by_grain(&self, path: &str) -> Result<GrainCounts> {
        let (mut counts, local) = (GrainCounts::default(), self.snapshot.local(&self.selection));
        let mut add = |cell: Option<Cell<'_>>, count| {
            counts.add(path, cell.map(Cell::value), count).map_err(IndexError::Other)
        };
        match self.snapshot.count_values(&local, first_step(path).0, &mut add) {
            Err(error) if error.is_damaged() => return self.count_records_by_grain(path),
            other => other?,
        }
        self.for_each_unindexed(&mut |scope, record| counts.add_record(path, scope, record))?;
        Ok(counts)
    }

    /// Like [`count_by_grain`](Self::count_by_grain), but reads only the chunks.
    pub(super) fn count_records_by_grain(&self, path: &str) -> Result<GrainCounts> {
        let mut counts = GrainCounts::default();
        self.for_each_record(|scope, record| counts.add_record(path, scope, record))?;
        Ok(counts)
    }

    /// Visits the entities that are not in this master's index: minions that have sent no grains,
    /// and records on other masters.
    fn for_each_unindexed(&self, visit: RecordVisitor<'_>) -> Result<()> {
        let packed = &packed::pack(&Map::new());
        for scope in &self.unindexed.selected {
            visit(scope, Record { id: scope.minion.as_str(), packed })?;
        }
        if let Some(scatter) = &self.scatter {
            distributed::read_remote(scatter, (&self.snapshot, &self.selection), visit)?;
        }
        Ok(())
    }
}

impl GrainCounts {
    fn add_record(&mut self, path: &str, scope: &Scope, record: Record<'_>) -> Result<()> {
        let top = match first_step(path).0 {
            key if key == scope.rtype.id_grain() => Some(record.id.into()),
            key => record.entries().find(|it| it.0 == key).map(|(_, it)| Cell(it).value()),
        };
        self.add(path, top, 1)
    }

    /// Adds `count` entities that have the value `top` for the path's first key.
    fn add(&mut self, path: &str, top: Option<Value>, count: u64) -> Result<()> {
        let mut values =
            match top.as_ref().and_then(|top| value_at(top, first_step(path).1)).as_deref() {
                Some(Value::Array(members)) => members.iter().map(python::text).collect(),
                other => Vec::from_iter(other.map(python::text)),
            };
        values.sort_unstable();
        values.dedup();
        if values.is_empty() {
            self.missing += count;
        }
        for value in values {
            *self.values.entry(value).or_insert_with_key(|value| {
                self.bytes += ENTRY_BYTES + value.len();
                0
            }) += count;
        }
        ensure!(
            self.bytes <= MAX_COUNT_BYTES,
            "the grain {path:?} has too many different values to count them; narrow the target, \
             or list them with resource.list"
        );
        Ok(())
    }
}

impl Row {
    /// The grain at this position of the keys, if the entity has it.
    pub(crate) fn cell(&self, column: usize) -> Option<Cell<'_>> {
        let start = column.checked_sub(1).map_or(0, |before| self.ends[before]);
        Some(Cell(&self.packed[start..self.ends[column]])).filter(|cell| !cell.0.is_empty())
    }

    fn read_columns(
        &mut self,
        rows: &mut Rows<'_>,
        doc: Doc,
        keys: usize,
    ) -> Result<(), IndexError> {
        self.start(rows.id(doc)?);
        for column in 0..keys {
            self.push(rows.cell(doc, column)?.map_or(&[], |cell| cell.0));
        }
        Ok(())
    }

    fn read_record(&mut self, scope: &Scope, record: Record<'_>, keys: &[String]) {
        self.start(record.id);
        let mut entries = Vec::from_iter(record.entries());
        entries.sort_unstable_by_key(|&(key, _)| key);
        for key in keys {
            if key == scope.rtype.id_grain() {
                self.push(&packed::pack_value(&record.id.into()));
            } else {
                let found = entries.binary_search_by_key(&key.as_str(), |&(key, _)| key);
                self.push(found.map_or(&[], |at| entries[at].1));
            }
        }
    }

    fn start(&mut self, id: &str) {
        id.clone_into(&mut self.id);
        self.packed.clear();
        self.ends.clear();
    }

    fn push(&mut self, packed: &[u8]) {
        self.packed.extend_from_slice(packed);
        self.ends.push(self.packed.len());
    }
}
