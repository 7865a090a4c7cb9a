//! The virtual table that serves one scan to SQLite.

// rusqlite's traits for virtual tables are unsafe, because they require a layout.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{CStr, CString, c_int};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use brine_index::{Doc, Docs, Hit, IdOrder, Lookup};
use rusqlite::Connection;
use rusqlite::vtab::{
    Context, DistinctMode, Filters, IndexConstraintOp, IndexInfo, Module, VTab, VTabConnection,
    VTabCursor, sqlite3_vtab, sqlite3_vtab_cursor,
};

use super::groups::{self, Group, HashIndex, KeyColumn};
use super::reader::{Reader, Source};
use crate::catalog::Field;
use crate::datum::{Datum, Form};
use crate::error::{Error, Result};

const MODULE: Module<Table> = Module::eponymous_only_module();

/// The planner's cost of a lookup, where that of reading a row is 1.
const LOOKUP_COST: f64 = 8.0;

/// One search for an id takes about as long as hashing this many rows.
const ROWS_PER_SEARCH: u64 = 500;

/// How a cursor finds its rows.
#[derive(Clone, PartialEq)]
enum Access {
    All,
    /// The argument is a value of this column, which has ids or SRNs.
    ById(usize),
    /// The arguments are values of these columns.
    ByKey(Vec<KeyColumn>),
    /// All rows, sorted by columns that are sort keys.
    Grouped(Vec<KeyColumn>),
}

pub(super) fn create(
    database: &Connection,
    index: usize,
    source: Arc<Source>,
) -> rusqlite::Result<()> {
    database.create_module(format!("t{index}").as_str(), &MODULE, Some(AssertUnwindSafe(source)))
}

#[repr(C)]
struct Table {
    base: sqlite3_vtab,
    source: Arc<Source>,
    /// The accesses that SQLite was offered. It chooses one by its index.
    accesses: RefCell<Vec<Access>>,
    /// By access.
    groups: RefCell<HashMap<usize, Arc<[Group]>>>,
    indexes: RefCell<HashMap<usize, HashIndex>>,
    /// How many more searches for an id cost less than a [`HashIndex`] of them all.
    searches_left: Cell<u64>,
}

// SAFETY: The pointers in `base` are SQLite's, and belong to the connection, as the table does.
unsafe impl Send for Table {}

// SAFETY: The struct is `repr(C)`, and starts with `sqlite3_vtab`.
unsafe impl VTab for Table {
    type Aux = AssertUnwindSafe<Arc<Source>>;
    type Cursor<'a> = Cursor<'a>;

    fn connect(
        _: &mut VTabConnection,
        source: Option<&Self::Aux>,
        _: &str,
        _: &str,
        _: &str,
        _: &[&str],
    ) -> rusqlite::Result<(Cow<'static, CStr>, Self)> {
        let source = source.expect("`create` passes it").0.clone();
        let columns =
            Vec::from_iter((0..source.scan.columns.len().max(1)).map(|at| format!("c{at}")));
        let declaration = CString::new(format!("CREATE TABLE x({})", columns.join(",")))?;
        let (base, accesses, groups, indexes) = Default::default();
        let searches_left = Cell::new(1 + source.scan.rows.len() / ROWS_PER_SEARCH);
        Ok((declaration.into(), Self { base, source, accesses, groups, indexes, searches_left }))
    }

    /// The costs depend only on the number of rows, so that every master has the same plan.
    fn best_index(&self, info: &mut IndexInfo) -> rusqlite::Result<bool> {
        let rows = self.source.scan.rows.len().max(1) as f64;
        let mut keys = self.usable_keys(info)?;
        let (access, found) =
            if let Some(id) = keys.iter().find(|(_, key)| self.is_id(*key)).copied() {
                keys = vec![id];
                (Access::ById(id.1.column), 1.0)
            } else if !keys.is_empty() {
                let found = rows.powf(0.5 / keys.len() as f64).min(10.0);
                (Access::ByKey(keys.iter().map(|(_, key)| *key).collect()), found)
            } else if let Some(columns) = self.usable_order(info) {
                info.set_order_by_consumed(true);
                (Access::Grouped(columns), rows)
            } else {
                (Access::All, rows)
            };
        for (argument, (constraint, _)) in (1..).zip(&keys) {
            info.constraint_usage(*constraint).set_argv_index(argument);
        }
        info.set_estimated_rows(found as i64);
        info.set_estimated_cost(
            found + if keys.is_empty() { 2.0 * LOOKUP_COST } else { LOOKUP_COST },
        );
        let mut accesses = self.accesses.borrow_mut();
        let index = accesses.iter().position(|it| *it == access).unwrap_or(accesses.len());
        if index == accesses.len() {
            accesses.push(access);
        }
        info.set_idx_num(index as c_int);
        Ok(true)
    }

    fn open(&self) -> rusqlite::Result<Cursor<'_>> {
        Ok(Cursor {
            base: sqlite3_vtab_cursor::default(),
            table: self,
            reader: RefCell::new(self.source.reader()),
            lookup: None,
            rows: Rows::Hits { left: Vec::new(), order: None, id: String::new() },
            doc: None,
        })
    }
}

impl Table {
    /// The equalities that a lookup can serve, by constraint. SQLite checks them again.
    fn usable_keys(&self, info: &IndexInfo) -> rusqlite::Result<Vec<(usize, KeyColumn)>> {
        let mut keys = Vec::new();
        for (at, constraint) in info.constraints().enumerate() {
            let is_equality =
                constraint.operator() == IndexConstraintOp::SQLITE_INDEX_CONSTRAINT_EQ;
            let Ok(column) = usize::try_from(constraint.column()) else { continue };
            if !is_equality || !constraint.is_usable() {
                continue;
            }
            let collation = info.collation(at)?;
            let ignores_case = collation.eq_ignore_ascii_case("NOCASE");
            let (field, form) = self.source.scan.columns[column];
            if (ignores_case || collation.eq_ignore_ascii_case("BINARY"))
                && matches!(form, Form::Text | Form::NumberOrRaw)
                && self.source.scan.fields[field] != Field::Grains
            {
                keys.push((at, KeyColumn { column, ignores_case }));
            }
        }
        Ok(keys)
    }

    fn is_id(&self, key: KeyColumn) -> bool {
        let (field, form) = self.source.scan.columns[key.column];
        let is_id = matches!(self.source.scan.fields[field], Field::Id | Field::Srn);
        is_id && form == Form::Text && !key.ignores_case
    }

    fn usable_order(&self, info: &IndexInfo) -> Option<Vec<KeyColumn>> {
        let scan = &self.source.scan;
        // SQLite copies DESC from ORDER BY to GROUP BY, where any order will do.
        let only_groups = matches!(info.distinct(), DistinctMode::Grouped);
        let columns = info.order_bys().map(|term| {
            let column = usize::try_from(term.column()).ok()?;
            let is_usable = scan.columns[column].1 == Form::Ascending
                && (only_groups || !term.is_order_by_desc());
            is_usable.then_some(KeyColumn { column, ignores_case: false })
        });
        columns.collect::<Option<Vec<_>>>().filter(|it| !it.is_empty() && !scan.is_ordered)
    }

    fn groups(&self, access: usize, columns: &[KeyColumn]) -> Result<Arc<[Group]>> {
        let mut built = self.groups.borrow_mut();
        if let Some(groups) = built.get(&access) {
            return Ok(groups.clone());
        }
        Ok(built.entry(access).or_insert(groups::sorted(&self.source, columns)?.into()).clone())
    }

    /// SQLite would keep only an error's text, so the budget keeps the error.
    fn fail(&self, cause: Error) -> rusqlite::Error {
        self.source.budget.stop(cause);
        rusqlite::Error::ModuleError("the scan failed".into())
    }
}

/// The rows that a cursor has yet to visit.
enum Rows<'a> {
    Unordered(Docs),
    /// `left` has the docs of one id, last first, and `order` the later ids.
    Hits {
        left: Vec<Hit<'a>>,
        order: Option<IdOrder<'a>>,
        id: String,
    },
    Found {
        docs: Arc<[Doc]>,
        next: usize,
    },
    /// `known` are the columns whose values are the group's keys.
    Groups {
        groups: Arc<[Group]>,
        group: usize,
        next: usize,
        known: Vec<KeyColumn>,
    },
}

#[repr(C)]
struct Cursor<'a> {
    base: sqlite3_vtab_cursor,
    table: &'a Table,
    reader: RefCell<Reader<'a>>,
    lookup: Option<Lookup<'a>>,
    rows: Rows<'a>,
    doc: Option<Doc>,
}

impl<'a> Cursor<'a> {
    fn find(&mut self, access: usize, arguments: &[Datum<'_>]) -> Result<Rows<'a>> {
        let table = self.table;
        let Source { snapshot, scan, .. } = &*table.source;
        let hits = |left, order| Rows::Hits { left, order, id: String::new() };
        Ok(match &table.accesses.borrow()[access] {
            Access::All if scan.is_ordered => {
                hits(Vec::new(), Some(snapshot.in_id_order(&scan.rows)?))
            }
            Access::All => Rows::Unordered(scan.rows.clone().into_docs()),
            Access::ById(column) if table.searches_left.get() == 0 => self.by_key(
                access,
                &[KeyColumn { column: *column, ignores_case: false }],
                arguments,
            )?,
            Access::ById(column) => {
                table.searches_left.set(table.searches_left.get() - 1);
                let text = arguments[0].text();
                let is_srn = scan.fields[scan.columns[*column].0] == Field::Srn;
                let id = text.split_once(':').filter(|_| is_srn).map_or(&*text, |(_, id)| id);
                let lookup = self.lookup.get_or_insert_with(|| snapshot.lookup(&scan.rows));
                let mut found = lookup.with_id(id)?;
                sort_claims(&mut found);
                hits(found, None)
            }
            Access::ByKey(columns) => self.by_key(access, columns, arguments)?,
            Access::Grouped(columns) => {
                let groups = table.groups(access, columns)?;
                Rows::Groups { groups, group: 0, next: 0, known: columns.clone() }
            }
        })
    }

    fn by_key(
        &mut self,
        access: usize,
        columns: &[KeyColumn],
        values: &[Datum<'_>],
    ) -> Result<Rows<'a>> {
        if values.contains(&Datum::Null) {
            return Ok(Rows::Found { docs: Arc::default(), next: 0 });
        }
        let (source, mut indexes) = (&*self.table.source, self.table.indexes.borrow_mut());
        let index = match indexes.entry(access) {
            Entry::Occupied(built) => built.into_mut(),
            Entry::Vacant(missing) => missing.insert(HashIndex::build(source, columns)?),
        };
        let keys = Vec::from_iter(columns.iter().zip(values).map(|(column, it)| column.key(it)));
        Ok(Rows::Found { docs: index.find(source, self.reader.get_mut(), &keys)?, next: 0 })
    }

    #[inline]
    fn advance(&mut self) -> Result<()> {
        self.doc = match &mut self.rows {
            Rows::Unordered(docs) => docs.next(),
            Rows::Hits { left, order, id } => {
                if let Some(order) = order.as_mut().filter(|_| left.is_empty()) {
                    order.next_id(left)?;
                    sort_claims(left);
                }
                left.pop().map(|hit| {
                    let doc = hit.doc();
                    *id = hit.id;
                    doc
                })
            }
            Rows::Found { docs, next } => docs.get(std::mem::replace(next, *next + 1)).copied(),
            Rows::Groups { groups, group, next, .. } => {
                if groups.get(*group).is_some_and(|it| it.docs.len() == *next) {
                    (*group, *next) = (*group + 1, 0);
                }
                groups.get(*group).map(|it| it.docs[std::mem::replace(next, *next + 1)])
            }
        };
        Ok(())
    }

    /// A value that the cursor has without reading the row.
    #[inline]
    fn known(&self, column: usize) -> Option<Datum<'_>> {
        let scan = &self.table.source.scan;
        match &self.rows {
            Rows::Groups { groups, group, known, .. } => {
                let key = &groups[*group].keys[known.iter().position(|it| it.column == column)?];
                Some(if key.is_empty() { Datum::Null } else { Datum::Blob(key.into()) })
            }
            Rows::Hits { id, .. } => {
                let (field, form) = scan.columns[column];
                matches!(scan.fields[field], Field::Id).then(|| form.of(Datum::Text(id.into())))
            }
            Rows::Unordered(_) | Rows::Found { .. } => None,
        }
    }
}

/// Puts the docs of one id in reverse order of their minions.
fn sort_claims(hits: &mut [Hit<'_>]) {
    hits.sort_by(|one, other| other.scope().minion.cmp(&one.scope().minion));
}

// SAFETY: The struct is `repr(C)`, and starts with `sqlite3_vtab_cursor`.
unsafe impl VTabCursor for Cursor<'_> {
    fn filter(
        &mut self,
        access: c_int,
        _: Option<&CStr>,
        arguments: &Filters<'_>,
    ) -> rusqlite::Result<()> {
        let arguments = Vec::from_iter(arguments.iter().map(Datum::from));
        self.rows = self.find(access as usize, &arguments).map_err(|it| self.table.fail(it))?;
        self.next()
    }

    fn next(&mut self) -> rusqlite::Result<()> {
        self.advance().map_err(|cause| self.table.fail(cause))
    }

    fn eof(&self) -> bool {
        self.doc.is_none()
    }

    fn column(&self, context: &mut Context, column: c_int) -> rusqlite::Result<()> {
        let (Some(doc), Some(&(field, form))) =
            (self.doc, self.table.source.scan.columns.get(column as usize))
        else {
            return Ok(());
        };
        if let Some(datum) = self.known(column as usize) {
            return context.set_result(datum);
        }
        let mut reader = self.reader.borrow_mut();
        context.set_result(form.of(reader.get(doc, field).map_err(|cause| self.table.fail(cause))?))
    }

    fn rowid(&self) -> rusqlite::Result<i64> {
        Ok(self.doc.map_or(0, |doc| doc.number() as i64))
    }
}
