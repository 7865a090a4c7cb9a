//! Rewrites `FROM`, and turns conditions on one column into filters.

use std::rc::Rc;

use sqlite3_parser::ast::{
    As, Expr, FromClause, JoinConstraint, JoinOperator, JoinType, JoinedSelectTable, Operator,
    QualifiedName, SelectTable,
};

use super::names::{Columns, Source};
use super::operand::Operand;
use super::select::Purpose;
use super::{Column, Read, Rewriter};
use crate::catalog::{Field, hint, same_name};
use crate::datum::Form;
use crate::error::{Result, refuse};
use crate::plan::{Filter, Scan, Test};
use crate::syntax::unquote;

const MAX_SCANS: usize = 200;

const TABLE_FUNCTIONS: [&str; 2] = ["json_each", "json_tree"];
const JSON_COLUMNS: [&str; 8] = ["key", "value", "type", "atom", "id", "parent", "fullkey", "path"];

pub(super) fn alias(alias: &Option<As<'_>>) -> Option<String> {
    alias.as_ref().map(|(As::As(name) | As::Elided(name))| unquote(name.0))
}

fn join_type(join: &JoinedSelectTable<'_>) -> JoinType {
    if let JoinOperator::TypedJoin(Some(kind)) = join.operator { kind } else { JoinType::INNER }
}

impl<'a> Rewriter<'a> {
    /// Also returns the scans that no outer join fills with NULL. Only those can be filtered first.
    pub(super) fn joined_tables(
        &mut self,
        from: &'a FromClause<'a>,
    ) -> Result<(String, Vec<usize>)> {
        let Some(first) = from.select else { refuse!("FROM needs a table") };
        let start = self.scope().sources.len();
        let (mut sql, mut filterable) = self.table(first)?;
        for join in from.joins.iter().flatten() {
            let (kind, middle) = (join_type(join), self.scope().sources.len());
            let (table, added) = self.table(&join.table)?;
            let (is_left, is_right) =
                (kind.contains(JoinType::LEFT), kind.contains(JoinType::RIGHT));
            // ON cannot remove the rows of a side that the join keeps, and WHERE sees the NULLs
            // that it adds to the other.
            let (operator, for_on, for_where) = match (is_left, is_right) {
                (true, true) => ("FULL", Vec::new(), Vec::new()),
                (true, false) => ("LEFT", added, filterable),
                (false, true) => ("RIGHT", filterable, added),
                (false, false) => {
                    let both = [filterable, added].concat();
                    (if kind.contains(JoinType::CROSS) { "CROSS" } else { "" }, both.clone(), both)
                }
            };
            let condition = match &join.constraint {
                Some(JoinConstraint::On(condition)) => self.conditions(condition, &for_on)?,
                Some(JoinConstraint::Using(names)) => {
                    self.using(names.iter().map(|name| unquote(name.0)).collect(), start, middle)?
                }
                None if kind.contains(JoinType::NATURAL) => {
                    let sources = &self.scope().sources;
                    let left =
                        Vec::from_iter(sources[start..middle].iter().flat_map(Source::names));
                    let right = sources[middle..].iter().flat_map(Source::names);
                    let shared =
                        right.filter(|name| left.iter().any(|it| same_name(it, name))).collect();
                    self.using(shared, start, middle)?
                }
                None => "1".into(),
            };
            self.scope().sources[middle..].iter_mut().for_each(|it| it.is_right_joined |= is_right);
            sql += &format!(" {operator} JOIN {table} ON {condition}");
            filterable = for_where;
        }
        Ok((sql, filterable))
    }

    /// Rewrites `WHERE` or `ON`. Its parts that can be filters of the scans are left out.
    pub(super) fn conditions(&mut self, expr: &'a Expr<'a>, scans: &[usize]) -> Result<String> {
        let (mut pending, mut kept) = (vec![expr], vec!["1".to_owned()]);
        while let Some(expr) = pending.pop() {
            match expr {
                Expr::Binary(left, Operator::And, right) => pending.extend([*right, *left]),
                Expr::Parenthesized(inner) if inner.len() == 1 => pending.push(&inner[0]),
                _ => kept.extend(self.filter_or_condition(expr, scans)?),
            }
        }
        Ok(kept.join(" AND "))
    }

    /// The source for a name in `FROM` or after `IN`, with its SQL.
    pub(super) fn named_table(
        &mut self,
        name: &QualifiedName<'_>,
    ) -> Result<(String, Columns<'a>)> {
        if name.db_name.is_some() {
            refuse!("no such table: {name}; a name with a dot needs double quotes")
        }
        let name = unquote(name.name.0);
        if let Some(common) = self.common_tables.iter_mut().rfind(|it| same_name(&it.name, &name)) {
            common.is_used = true;
            let (sql, columns) = (common.sql_name.clone(), common.columns.clone());
            return Ok(self.subquery_source(sql, columns));
        }
        let others = Vec::from_iter(self.common_tables.iter().map(|it| &*it.name));
        let rtype = self.tables.find(&name, &others)?;
        let table = match self.opened.iter().find(|table| table.rtype == rtype) {
            Some(table) => table.clone(),
            None => {
                self.opened.push(Rc::new(self.tables.open(rtype.clone())?));
                self.opened[self.opened.len() - 1].clone()
            }
        };
        let scan = self.plan.scans.len();
        if scan == MAX_SCANS {
            refuse!("the query mentions tables more than {MAX_SCANS} times")
        }
        let (fields, columns, filters, numeric_uses, grouped) = Default::default();
        let (rows, keys) = (table.rows.clone(), table.keys.clone());
        self.plan.scans.push(Scan {
            rtype,
            rows,
            keys,
            fields,
            columns,
            filters,
            numeric_uses,
            is_ordered: true,
            grouped,
        });
        Ok((format!("t{scan}"), Columns::Scan(scan, table)))
    }

    fn filter_or_condition(
        &mut self,
        expr: &'a Expr<'a>,
        scans: &[usize],
    ) -> Result<Option<String>> {
        let first_read = self.reads.len();
        let operand = self.expression(expr)?;
        let condition = self.convert(&operand, Form::Boolean)?;
        let reads = &self.reads[first_read..];
        let Some(&first @ Read::Cell(origin)) = reads.first() else { return Ok(Some(condition)) };
        if !scans.contains(&origin.scan)
            || reads.iter().any(|it| ![first, Read::AsNumber].contains(it))
        {
            return Ok(Some(condition));
        }
        let scan = &mut self.plan.scans[origin.scan];
        // The index has nothing to offer where every row has a value of its own.
        match (&scan.fields[origin.field], &operand.test) {
            (Field::Srn | Field::Grains, _) | (Field::Id, None) => return Ok(Some(condition)),
            _ => {}
        }
        let test = operand.test.unwrap_or(Test::Sql { condition, prefix: String::new() });
        scan.filters.push(Filter {
            field: origin.field,
            test,
            is_numeric: reads.contains(&Read::AsNumber),
        });
        Ok(None)
    }

    fn table(&mut self, table: &'a SelectTable<'a>) -> Result<(String, Vec<usize>)> {
        let (name, (sql, columns)) = match table {
            SelectTable::Table(name, other_name, _) => {
                (alias(other_name).or(Some(unquote(name.name.0))), self.named_table(name)?)
            }
            SelectTable::TableCall(name, arguments, other_name) => {
                let name = unquote(name.name.0).to_lowercase();
                let source = self.table_function(&name, arguments.unwrap_or_default())?;
                (alias(other_name).or(Some(name)), source)
            }
            SelectTable::Select(select, name) => {
                // It cannot see the other sources of its own FROM.
                let scope = std::mem::take(self.scope());
                let (sql, columns) = self.select(select, Purpose::Table)?;
                *self.scope() = scope;
                (alias(name), self.subquery_source(format!("({sql})"), columns))
            }
            SelectTable::Sub(from, None) => {
                let (sql, scans) = self.nested(|this| this.joined_tables(from))?;
                return Ok((format!("({sql})"), scans));
            }
            SelectTable::Sub(_, Some(_)) => {
                refuse!("a join in parentheses cannot have an alias; write (SELECT ...) instead")
            }
        };
        let scans = if let Columns::Scan(scan, _) = columns { vec![scan] } else { Vec::new() };
        self.scope().sources.push(Source {
            name,
            columns,
            merged: Vec::new(),
            is_right_joined: false,
        });
        Ok((sql, scans))
    }

    fn subquery_source(
        &mut self,
        sql: String,
        mut columns: Vec<Column<'a>>,
    ) -> (String, Columns<'a>) {
        let name = self.generate_name();
        for (at, Column { value, .. }) in columns.iter_mut().enumerate() {
            let text_sql = Some(format!("{name}.k{at}"));
            *value = Operand { text_sql, ..value.through(format!("{name}.c{at}")) };
        }
        (format!("{sql} {name}"), Columns::Listed(columns))
    }

    fn table_function(
        &mut self,
        function: &str,
        arguments: &'a [Expr<'a>],
    ) -> Result<(String, Columns<'a>)> {
        if !TABLE_FUNCTIONS.contains(&function) {
            refuse!("no such table function: {function}; {}", hint(function, &TABLE_FUNCTIONS))
        }
        let arguments = self.json_arguments(arguments.iter())?;
        let name = self.generate_name();
        let columns = JSON_COLUMNS.map(|column| {
            let value = Operand { sql: format!("{name}.{column}"), ..Operand::default() };
            Column { name: column.into(), value }
        });
        Ok((
            format!("{function}({}) {name}", arguments.join(", ")),
            Columns::Listed(columns.into()),
        ))
    }

    /// Joins the sources before `middle` to those from it, by columns of the same name.
    fn using(&mut self, names: Vec<String>, start: usize, middle: usize) -> Result<String> {
        let (mut conditions, end) = (vec!["1".to_owned()], self.scope().sources.len());
        for name in names {
            let sides = (self.find_in(start..middle, &name)?, self.find_in(middle..end, &name)?);
            let (Some((_, left)), Some((source, right))) = sides else {
                refuse!("cannot join using {name}, because it is not a column of both tables")
            };
            conditions.push(self.compare(&left, Operator::Equals, &right)?.sql);
            self.scope().sources[source].merged.push(name);
        }
        Ok(conditions.join(" AND "))
    }
}
