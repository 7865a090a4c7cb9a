//! Resolves the names of columns.

use std::ops::Range;
use std::rc::Rc;

use sqlite3_parser::ast::{Expr, Literal, WindowDef};

use super::operand::{Kind, Operand, index_or_push};
use super::{Column, Read, Rewriter};
use crate::catalog::{Field, Table, hint, same_name};
use crate::datum::{Datum, Form, boolean};
use crate::error::{Result, refuse};
use crate::plan::Origin;
use crate::syntax::unquote;

/// SQLite's limit for a result.
pub(super) const MAX_COLUMNS: usize = 2000;

/// One `SELECT`.
#[derive(Default)]
pub(super) struct Scope<'a> {
    pub(super) sources: Vec<Source<'a>>,
    /// The result columns, once they are rewritten. Later clauses may use their names.
    pub(super) results: Vec<Column<'a>>,
    pub(super) windows: &'a [WindowDef<'a>],
    pub(super) has_aggregate: bool,
    pub(super) is_in_aggregate: bool,
    /// The SQL of the columns outside aggregates, whose values depend on the order of a group's rows
    /// unless they are grouped by. An empty string stands for anything else that depends on it.
    pub(super) ungrouped: Vec<String>,
}

/// An item of a `FROM` clause.
pub(super) struct Source<'a> {
    pub(super) name: Option<String>,
    pub(super) columns: Columns<'a>,
    /// The columns that `USING` joins to those of an earlier source.
    pub(super) merged: Vec<String>,
    /// Whether it has rows in which the earlier sources are NULL.
    pub(super) is_right_joined: bool,
}

pub(super) enum Columns<'a> {
    Scan(usize, Rc<Table>),
    Listed(Vec<Column<'a>>),
}

/// A table that `WITH` defines.
pub(super) struct CommonTable<'a> {
    pub(super) name: String,
    pub(super) sql_name: String,
    pub(super) columns: Vec<Column<'a>>,
    pub(super) is_used: bool,
}

impl Source<'_> {
    pub(super) fn names(&self) -> Vec<String> {
        match &self.columns {
            Columns::Scan(_, table) => table.columns().into_iter().map(|(name, _)| name).collect(),
            Columns::Listed(columns) => columns.iter().map(|it| it.name.clone()).collect(),
        }
    }

    fn is_named(&self, name: &str) -> bool {
        self.name.as_deref().is_some_and(|own| same_name(own, name))
    }

    fn merges(&self, name: &str) -> bool {
        self.merged.iter().any(|merged| same_name(merged, name))
    }
}

/// Finds a column by its exact name, or else in any letter case.
pub(super) fn named<'c, 'a>(columns: &'c [Column<'a>], name: &str) -> Option<&'c Column<'a>> {
    let exact = columns.iter().find(|it| it.name == name);
    exact.or_else(|| columns.iter().find(|it| same_name(&it.name, name)))
}

impl<'a> Rewriter<'a> {
    pub(super) fn scope(&mut self) -> &mut Scope<'a> {
        self.scopes.last_mut().expect("an expression is in a SELECT")
    }

    /// Resolves `table.column` or `column`, given as they are written.
    pub(super) fn column(&mut self, table: Option<&str>, token: &str) -> Result<Operand<'a>> {
        let (table, name) = (table.map(unquote), unquote(token));
        for level in (0..self.scopes.len()).rev() {
            let sources = &self.scopes[level].sources;
            let all = 0..sources.len();
            let among = all.filter(|&at| table.as_ref().is_none_or(|it| sources[at].is_named(it)));
            if let Some((_, found)) = self.find_among(level, among.collect(), &name)? {
                return Ok(self.note_read(found));
            }
            if let Some(result) =
                named(&self.scopes[level].results, &name).filter(|_| table.is_none())
            {
                let found = result.value.clone();
                return Ok(if found.is_column {
                    self.note_read(found)
                } else {
                    self.note_other(found)
                });
            }
        }
        if let Some(flag) = boolean(token).filter(|_| table.is_none()) {
            let literal = Some(Datum::Integer(flag.into()));
            return Ok(Operand { literal, ..Operand::new(flag.to_string(), Kind::Boolean) });
        }
        self.refuse_column(table.as_deref(), &name, token.starts_with('"'))
    }

    /// Resolves `grains ->> 'KEY'` to that grain's column, which is far quicker than the JSON.
    pub(super) fn grain_column(
        &mut self,
        json: &'a Expr<'a>,
        path: &Expr<'_>,
    ) -> Result<Option<Operand<'a>>> {
        let (Expr::Id(_) | Expr::Qualified(..), Expr::Literal(Literal::String(path))) =
            (json, path)
        else {
            return Ok(None);
        };
        let (reads, ungrouped) = (self.reads.len(), self.scope().ungrouped.len());
        let json = self.expression(json)?;
        self.reads.truncate(reads);
        self.scope().ungrouped.truncate(ungrouped);
        let Some(Origin { scan, field }) = json.origin.filter(|_| json.is_column) else {
            return Ok(None);
        };
        let (path, table) = (unquote(path), &self.plan.scans[scan]);
        let key = path.strip_prefix("$.").unwrap_or(&path);
        let is_plain = !key.contains(['$', '.', '[', '"', '\\']);
        if table.fields[field] != Field::Grains || !is_plain || !table.keys.contains(key) {
            return Ok(None);
        }
        let grain = self.cell(scan, Field::Grain { key: key.into(), path: None });
        Ok(Some(self.note_read(grain)))
    }

    /// Finds a column in some sources of the innermost scope, and returns its source too.
    pub(super) fn find_in(
        &mut self,
        sources: Range<usize>,
        name: &str,
    ) -> Result<Option<(usize, Operand<'a>)>> {
        self.find_among(self.scopes.len() - 1, sources.collect(), name)
    }

    /// The columns of `*` or `table.*`.
    pub(super) fn all_columns(&mut self, table: Option<&str>) -> Result<Vec<Column<'a>>> {
        let (table, count) = (table.map(unquote), self.scope().sources.len());
        let mut all = Vec::new();
        for at in 0..count {
            let source = &self.scope().sources[at];
            if table.as_ref().is_some_and(|name| !source.is_named(name)) {
                continue;
            }
            let columns = match &source.columns {
                Columns::Listed(columns) => columns.clone(),
                Columns::Scan(scan, table) => {
                    let (scan, fields) = (*scan, table.columns());
                    if fields.len() > MAX_COLUMNS {
                        refuse!(
                            "* would give {} columns of {}, and the limit is {MAX_COLUMNS}; name them, or select `grains`",
                            fields.len(),
                            table.rtype
                        )
                    }
                    let columns = fields
                        .into_iter()
                        .map(|(name, field)| Column { name, value: self.cell(scan, field) });
                    columns.collect()
                }
            };
            for mut column in columns {
                let sources = &self.scope().sources;
                if table.is_none() && sources[at].merges(&column.name) {
                    continue;
                }
                if table.is_none() && sources[at..].iter().any(|it| it.merges(&column.name)) {
                    column.value =
                        self.find_in(at..count, &column.name)?.map_or(column.value, |it| it.1);
                }
                all.push(Column { value: self.note_read(column.value), ..column });
            }
        }
        if all.is_empty() {
            return self.refuse_column(table.as_deref(), "*", false);
        }
        Ok(all)
    }

    /// Notes that the current expression cannot be a filter.
    fn note_other(&mut self, operand: Operand<'a>) -> Operand<'a> {
        self.reads.push(Read::Other);
        operand
    }

    fn note_read(&mut self, operand: Operand<'a>) -> Operand<'a> {
        self.reads
            .push(operand.origin.filter(|_| operand.is_column).map_or(Read::Other, Read::Cell));
        if !self.scope().is_in_aggregate {
            self.scope().ungrouped.push(operand.sql.clone());
        }
        operand
    }

    fn find_among(
        &mut self,
        level: usize,
        sources: Vec<usize>,
        name: &str,
    ) -> Result<Option<(usize, Operand<'a>)>> {
        let mut found: Option<(usize, Operand<'a>)> = None;
        for at in sources {
            let Some(column) = self.find(level, at, name)? else { continue };
            let source = &self.scopes[level].sources[at];
            match &mut found {
                None => found = Some((at, column)),
                Some((_, first)) if source.merges(name) && source.is_right_joined => {
                    let sql = format!("coalesce({}, {})", first.sql, column.sql);
                    *first = Operand::new(sql, first.kind.or(column.kind));
                }
                Some(_) if source.merges(name) => {}
                Some(_) => {
                    let table = source.name.as_deref().unwrap_or("TABLE");
                    refuse!("ambiguous column name: {name}; name its table, as in {table}.{name}")
                }
            }
        }
        Ok(found)
    }

    fn find(&mut self, level: usize, source: usize, name: &str) -> Result<Option<Operand<'a>>> {
        let (scan, table) = match &self.scopes[level].sources[source].columns {
            Columns::Listed(columns) => return Ok(named(columns, name).map(|it| it.value.clone())),
            Columns::Scan(scan, table) => (*scan, table.clone()),
        };
        let Some(field) = table.field(name)? else { return Ok(None) };
        if let Field::Grain { key, path } = &field
            && !self.plan.scans[scan].fields.contains(&field)
        {
            if let Some(path) = path {
                table.check_path(&self.tables.snapshot, key, path)?;
            }
            self.plan.warnings.extend(table.other_spellings(key).map(|other| {
                format!(
                    "{} has both `{key}` and `{other}`, which are separate columns",
                    table.rtype
                )
            }));
        }
        Ok(Some(self.cell(scan, field)))
    }

    fn cell(&mut self, scan: usize, field: Field) -> Operand<'a> {
        let origin =
            Origin { scan, field: index_or_push(&mut self.plan.scans[scan].fields, field) };
        let sql = self.scan_column(origin, Form::Raw);
        Operand { sql, origin: Some(origin), is_column: true, ..Operand::default() }
    }

    fn refuse_column<T>(&self, table: Option<&str>, name: &str, is_quoted: bool) -> Result<T> {
        let sources = Vec::from_iter(self.scopes.iter().flat_map(|scope| &scope.sources));
        if let Some(table) = table.filter(|table| !sources.iter().any(|it| it.is_named(table))) {
            if sources.iter().flat_map(|it| it.names()).any(|it| it.eq_ignore_ascii_case(table)) {
                refuse!("{table} is a column; for a key inside it, write \"{table}:{name}\"")
            }
            let known = Vec::from_iter(sources.iter().filter_map(|it| it.name.as_deref()));
            refuse!("no such table in FROM: {table}; {}", hint(table, &known))
        }
        let mut known = Vec::new();
        for source in sources.iter().filter(|it| table.is_none_or(|table| it.is_named(table))) {
            known.extend(source.names());
            known.extend(matches!(source.columns, Columns::Scan(..)).then(|| "grains".into()));
        }
        if table.is_none() {
            known.extend(self.scopes.iter().flat_map(|it| &it.results).map(|it| it.name.clone()));
        }
        known.sort();
        known.dedup();
        let known = Vec::from_iter(known.iter().map(String::as_str));
        let quotes = if is_quoted { " (text needs single quotes)" } else { "" };
        let table = table.map_or(String::new(), |table| format!("{table}."));
        refuse!("no such column: {table}{name}{quotes}; {}", hint(name, &known))
    }
}
