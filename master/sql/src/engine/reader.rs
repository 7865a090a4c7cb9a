//! Reads the fields of a scan, by row or by distinct value.

use std::sync::Arc;

use brine_index::{Cell, Doc, Kind, Rows, Selection, Snapshot};
use brine_matchers::value_at;
use brine_wire::types::packed;
use brine_wire::value::{Map, Value};

use crate::budget::Budget;
use crate::catalog::Field;
use crate::datum::Datum;
use crate::error::{Error, Result};
use crate::plan::Scan;

/// `grains` is put together from at most this many columns, and is otherwise read from the chunks.
/// That costs a whole chunk for each row, unless the rows are in the order of their source.
const MAX_JOINED_KEYS: usize = 1000;

const SAMPLED_ROWS: usize = 32;

/// A scan, with what it needs to run.
pub(super) struct Source {
    pub(super) snapshot: Arc<Snapshot>,
    pub(super) scan: Scan,
    pub(super) budget: Arc<Budget>,
}

/// The kinds of value in a column that SQLite cannot tell apart.
#[derive(Clone, Copy, Default)]
pub(super) struct Kinds {
    pub(super) has_booleans: bool,
    pub(super) has_integers: bool,
    pub(super) has_containers: bool,
}

pub(super) struct Reader<'a> {
    source: &'a Source,
    rows: Rows<'a>,
    /// For each field, the index of its first key among those of `rows`.
    key_indexes: Vec<usize>,
}

impl Source {
    pub(super) fn reader(&self) -> Reader<'_> {
        let (mut keys, mut key_indexes) = (Vec::new(), Vec::new());
        for field in &self.scan.fields {
            key_indexes.push(keys.len());
            match field {
                Field::Grain { key, .. } => keys.push(key.clone()),
                Field::Grains => keys.extend(self.scan.keys.iter().take(MAX_JOINED_KEYS).cloned()),
                Field::Id | Field::Srn | Field::Minion => {}
            }
        }
        Reader { source: self, rows: self.snapshot.rows(&keys), key_indexes }
    }

    /// Visits a field's values with their docs. A value may come several times.
    pub(super) fn group(
        &self,
        rows: &Selection,
        field: usize,
        visit: &mut dyn FnMut(Datum<'_>, &[Doc]) -> Result<()>,
    ) -> Result<()> {
        if let Field::Grain { key, path } = &self.scan.fields[field] {
            return self.in_index(|check| {
                self.snapshot.group_values(rows, key, &mut |cell, docs| {
                    check(visit(grain(cell, path.as_deref()), docs))
                })
            });
        }
        let mut reader = self.reader();
        rows.docs().try_for_each(|doc| {
            self.budget.tick()?;
            visit(reader.get(doc, field)?, &[doc])
        })
    }

    /// Like [`group`](Self::group), but faster, with only the number of docs.
    pub(super) fn count(
        &self,
        rows: &Selection,
        field: usize,
        visit: &mut dyn FnMut(Datum<'_>, u64),
    ) -> Result<()> {
        let Field::Grain { key, path } = &self.scan.fields[field] else {
            return self.group(rows, field, &mut |datum, docs| {
                visit(datum, docs.len() as u64);
                Ok(())
            });
        };
        self.in_index(|check| {
            self.snapshot.count_values(rows, key, &mut |cell, count| {
                visit(grain(cell, path.as_deref()), count);
                check(Ok(()))
            })
        })
    }

    pub(super) fn add_kinds(&self, field: usize, kinds: &mut Kinds) -> Result<()> {
        let mut add = |kind| {
            kinds.has_booleans |= kind == Kind::Bool;
            kinds.has_integers |= kind == Kind::Integer;
            kinds.has_containers |= matches!(kind, Kind::List | Kind::Map);
        };
        match &self.scan.fields[field] {
            Field::Grain { key, path } => self.in_index(|check| {
                self.snapshot.count_values(&self.scan.rows, key, &mut |cell, _| {
                    match (cell, path) {
                        (Some(cell), Some(path)) => add(Cell(&follow(cell, path)).kind()),
                        (Some(cell), None) => add(cell.kind()),
                        (None, _) => {}
                    }
                    check(Ok(()))
                })
            })?,
            Field::Grains => add(Kind::Map),
            Field::Id | Field::Srn | Field::Minion => {}
        }
        Ok(())
    }

    /// Whether one of the first rows has a list or a map in the field. Reading all rows would cost
    /// more than the lookup that this precedes.
    pub(super) fn seems_to_hold_containers(&self, field: usize) -> Result<bool> {
        let Field::Grain { key, path } = &self.scan.fields[field] else { return Ok(false) };
        let mut rows = self.snapshot.rows(std::slice::from_ref(key));
        for doc in self.scan.rows.docs().take(SAMPLED_ROWS) {
            let kind = rows.cell(doc, 0)?.map(|cell| match path {
                Some(path) => Cell(&follow(cell, path)).kind(),
                None => cell.kind(),
            });
            if matches!(kind, Some(Kind::List | Kind::Map)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether a group could have both 16 and `'16'`, so that the order of its rows would show.
    pub(super) fn may_mix_types_in_a_group(&self) -> Result<bool> {
        for &field in &self.scan.grouped {
            let mut types = [false; 3];
            if let Field::Grain { .. } = self.scan.fields[field] {
                self.count(&self.scan.rows, field, &mut |datum, _| match datum {
                    Datum::Integer(_) => types[0] = true,
                    Datum::Real(_) => types[1] = true,
                    _ => types[2] |= datum.number().is_some(),
                })?;
            }
            if types.iter().filter(|&&is_present| is_present).count() > 1 {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Runs a pass of the index, whose callback passes its outcome through the given function. That
    /// checks the budget, and carries an error out of the index.
    pub(super) fn in_index<T>(
        &self,
        pass: impl FnOnce(&dyn Fn(Result<()>) -> IndexResult<()>) -> IndexResult<T>,
    ) -> Result<T> {
        let outcome = pass(&|outcome| {
            outcome.and_then(|()| self.budget.tick()).map_err(|cause| {
                self.budget.stop(cause);
                brine_index::IndexError::Other(Error::Cancelled.into())
            })
        });
        self.budget.take_cause()?;
        Ok(outcome?)
    }
}

type IndexResult<T> = Result<T, brine_index::IndexError>;

impl Reader<'_> {
    #[inline]
    pub(super) fn get(&mut self, doc: Doc, field: usize) -> Result<Datum<'_>> {
        let Source { snapshot, scan, .. } = self.source;
        Ok(Datum::Text(match &scan.fields[field] {
            Field::Grain { path, .. } => {
                return Ok(grain(self.rows.cell(doc, self.key_indexes[field])?, path.as_deref()));
            }
            Field::Id => self.rows.id(doc)?.into(),
            Field::Srn => format!("{}:{}", scan.rtype, self.rows.id(doc)?).into(),
            Field::Minion => snapshot.scope_of(doc).minion.as_str().into(),
            Field::Grains if scan.keys.len() <= MAX_JOINED_KEYS => {
                let mut grains = Map::new();
                for (column, key) in (self.key_indexes[field]..).zip(&*scan.keys) {
                    if let Some(cell) = self.rows.cell(doc, column)? {
                        grains.insert(key.clone(), cell.value());
                    }
                }
                Value::Object(grains).to_string().into()
            }
            Field::Grains => {
                Value::Object(self.rows.record(doc)?.grains(&scan.rtype)).to_string().into()
            }
        }))
    }

    /// Sorts by id, and then by minion.
    pub(super) fn sorted(&mut self, docs: &[Doc]) -> Result<Vec<Doc>> {
        let mut keyed = Vec::with_capacity(docs.len());
        for &doc in docs {
            self.source.budget.tick()?;
            keyed.push((
                self.rows.id(doc)?.to_owned(),
                &self.source.snapshot.scope_of(doc).minion,
                doc,
            ));
        }
        keyed.sort_unstable();
        Ok(keyed.into_iter().map(|(_, _, doc)| doc).collect())
    }
}

/// The value of a grain's cell, or of a path in it.
#[inline]
pub(super) fn grain<'a>(cell: Option<Cell<'a>>, path: Option<&str>) -> Datum<'a> {
    match (cell, path) {
        (Some(cell), Some(path)) => Datum::of_cell(Some(Cell(&follow(cell, path)))).into_owned(),
        _ => Datum::of_cell(cell),
    }
}

/// Returns the packed value at the path.
fn follow(cell: Cell<'_>, path: &str) -> Vec<u8> {
    packed::pack_value(&value_at(&cell.value(), Some(path)).unwrap_or_default())
}
