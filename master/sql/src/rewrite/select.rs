//! Rewrites `SELECT`, with its `WITH`, compounds and grouping.

use sqlite3_parser::ast::{
    CommonTableExpr, CompoundOperator, Distinctness, Expr, Materialized, OneSelect, ResultColumn,
    Select, SortedColumn,
};

use super::joins::alias;
use super::names::{Columns, CommonTable, MAX_COLUMNS, Scope};
use super::operand::Operand;
use super::order::clause;
use super::{Column, Rewriter};
use crate::datum::Form;
use crate::error::{Result, refuse};
use crate::syntax::unquote;

/// What a `SELECT` is for. Its columns are always `c0`, `c1` and so on.
#[derive(Clone, Copy)]
pub(super) enum Purpose<'p> {
    /// The statement's result, with the text of each result column.
    Result(&'p [&'p str]),
    /// A table. It also has each column as text, named `k0` and so on, because SQLite builds an
    /// index for a join only on a column.
    Table,
    /// A table of `WITH`, with its name in the SQL. It may refer to itself.
    CommonTable(&'p CommonTableExpr<'p>, &'p str),
    /// The value of its first row.
    Value,
    /// The operand of `IN` or `EXISTS`, where the order of rows means nothing.
    Set,
}

impl Purpose<'_> {
    fn has_texts(self) -> bool {
        matches!(self, Self::Table | Self::CommonTable(..))
    }
}

type Rewritten<'a> = (String, Vec<Column<'a>>);

impl<'a> Rewriter<'a> {
    pub(super) fn select(
        &mut self,
        select: &'a Select<'a>,
        purpose: Purpose<'_>,
    ) -> Result<Rewritten<'a>> {
        let known_tables = self.common_tables.len();
        let purpose = if matches!(purpose, Purpose::Set) && select.limit.is_some() {
            Purpose::Value
        } else {
            purpose
        };
        let (mut sql, columns) = self.nested(|this| {
            let with = this.with(select.with.as_ref().map_or(&[], |with| with.ctes))?;
            let (body, columns) = this.body(select, purpose)?;
            Ok((with + &body, columns))
        })?;
        if let Some(limit) = select.limit {
            self.scopes.push(Scope::default());
            for (keyword, expr) in [("LIMIT", Some(&limit.expr)), ("OFFSET", limit.offset.as_ref())]
            {
                if let Some(expr) = expr {
                    sql += &format!(" {keyword} {}", self.expression(expr)?.sql);
                }
            }
            self.scopes.pop();
        }
        self.common_tables.truncate(known_tables);
        self.count_written(&sql)?;
        Ok((sql, columns))
    }

    fn with(&mut self, tables: &'a [CommonTableExpr<'a>]) -> Result<String> {
        let mut definitions = Vec::new();
        for table in tables {
            let sql_name = self.generate_name();
            let (sql, columns) =
                self.select(table.select, Purpose::CommonTable(table, &sql_name))?;
            let hint = match table.materialized {
                Materialized::Any => "",
                Materialized::Yes => "MATERIALIZED",
                Materialized::No => "NOT MATERIALIZED",
            };
            definitions.push(format!("{sql_name} AS {hint} ({sql})"));
            self.define(table, &sql_name, columns)?;
        }
        Ok(clause("WITH RECURSIVE", &definitions) + " ")
    }

    fn define(
        &mut self,
        table: &CommonTableExpr<'_>,
        sql_name: &str,
        mut columns: Vec<Column<'a>>,
    ) -> Result<()> {
        let name = unquote(table.tbl_name.0);
        if let Some(names) = table.columns {
            if names.len() != columns.len() {
                refuse!("table {name} has {} values for {} columns", columns.len(), names.len())
            }
            columns.iter_mut().zip(names).for_each(|(it, name)| it.name = unquote(name.col_name.0));
        }
        self.common_tables.push(CommonTable {
            name,
            sql_name: sql_name.into(),
            columns,
            is_used: false,
        });
        Ok(())
    }

    fn body(&mut self, select: &'a Select<'a>, purpose: Purpose<'_>) -> Result<Rewritten<'a>> {
        let (first, order) = (&select.body.select, select.order_by.unwrap_or_default());
        let Some(compounds) = &select.body.compounds else {
            return self.core(first, order, purpose);
        };
        let (sql, mut columns) = self.core(first, &[], purpose)?;
        let mut parts = vec![sql];
        let own_table = self.common_tables.len();
        if let Purpose::CommonTable(table, sql_name) = purpose {
            // The later parts may give other kinds of value.
            let unknown = columns
                .iter()
                .map(|it| Column { name: it.name.clone(), value: Operand::default() });
            self.define(table, sql_name, unknown.collect())?;
        }
        for part in compounds {
            let purpose = if let Purpose::Result(_) = purpose { Purpose::Value } else { purpose };
            let (more, others) = self.core(&part.select, &[], purpose)?;
            if others.len() != columns.len() {
                refuse!(
                    "the two sides of {} have {} and {} columns",
                    part.operator,
                    columns.len(),
                    others.len()
                )
            }
            for (Column { value, .. }, other) in columns.iter_mut().zip(others) {
                *value = value.union(&other.value);
            }
            parts.push(more);
        }
        let is_recursive = self.common_tables.get(own_table).is_some_and(|it| it.is_used);
        if !is_recursive && compounds.iter().any(|it| it.operator != CompoundOperator::UnionAll) {
            let list = self.comparable_list(&columns, purpose)?;
            parts.iter_mut().for_each(|part| *part = format!("SELECT {list} FROM ({part})"));
        }
        let mut sql = parts.remove(0);
        for (compound, part) in compounds.iter().zip(parts) {
            sql += &format!(" {} {part}", compound.operator);
        }
        if order.is_empty() {
            return Ok((sql, columns));
        }
        let results = columns.iter().enumerate().map(|(at, column)| Column {
            name: column.name.clone(),
            value: column.value.through(format!("c{at}")),
        });
        self.scopes.push(Scope { results: results.collect(), ..Scope::default() });
        // A compound's own ORDER BY takes only columns. In a recursive one, it steers the recursion.
        let order = self.result_order(order, !is_recursive)?;
        self.scopes.pop();
        Ok((
            if is_recursive { sql + &order } else { format!("SELECT * FROM ({sql}){order}") },
            columns,
        ))
    }

    /// Selects the columns of a compound's part. Where the parts could have both 16 and `'16'`,
    /// both become the number, so that `UNION`, `EXCEPT` and `INTERSECT` find them equal.
    fn comparable_list(&self, columns: &[Column<'a>], purpose: Purpose<'_>) -> Result<String> {
        let mut list = Vec::new();
        for (at, column) in columns.iter().enumerate() {
            list.push(match self.may_mix_types(&column.value)? {
                true => format!("brine_from_key({}(c{at})) AS c{at}", Form::Ascending.function()),
                false => format!("c{at}"),
            });
        }
        list.extend((0..columns.len()).filter(|_| purpose.has_texts()).map(|at| format!("k{at}")));
        Ok(list.join(", "))
    }

    fn core(
        &mut self,
        core: &'a OneSelect<'a>,
        order: &'a [SortedColumn<'a>],
        purpose: Purpose<'_>,
    ) -> Result<Rewritten<'a>> {
        let OneSelect::Select {
            distinctness,
            columns,
            from,
            where_clause,
            group_by,
            having,
            window_clause,
        } = core
        else {
            return self.values(core, purpose);
        };
        self.scopes.push(Scope { windows: window_clause.unwrap_or_default(), ..Scope::default() });
        let (mut rest, mut filterable) = (String::new(), Vec::new());
        if let Some(from) = from {
            (rest, filterable) = self.joined_tables(from)?;
            rest.insert_str(0, " FROM ");
        }
        let by_result = self.results(columns, purpose)?;
        let results = self.scope().results.clone();
        if let Some(condition) = where_clause {
            rest += &format!(" WHERE {}", self.conditions(condition, &filterable)?);
        }

        let mut groups = Vec::new();
        for term in group_by.unwrap_or_default() {
            groups.push(self.term(term, false)?);
        }
        let mut is_distinct = *distinctness == Some(Distinctness::Distinct);
        // As groups, 16 and '16' are one value, and distinct cells come from the index.
        let is_by_row =
            !self.scope().has_aggregate && !by_result.iter().flatten().any(String::is_empty);
        if is_distinct && groups.is_empty() && is_by_row {
            (groups, is_distinct) = (results.iter().map(|it| it.value.clone()).collect(), false);
        }
        let keys =
            groups.iter().map(|group| self.group_key(group).map(|key| self.by_position(key)));
        rest += &clause("GROUP BY", &keys.collect::<Result<Vec<_>>>()?);
        self.scope().ungrouped.clear();
        if let Some(condition) = having {
            rest += &format!(" HAVING {}", self.expression_as(condition, Form::Boolean)?);
        }
        rest += &self.result_order(order, true)?;

        let scope = self.scopes.pop().expect("it was pushed above");
        let is_grouped =
            |sql: &String| groups.iter().any(|it| it.sql == *sql && it.collation.is_none());
        let is_order_hidden = if scope.has_aggregate || !groups.is_empty() {
            let mut results = results.iter().zip(&by_result);
            scope.ungrouped.iter().all(is_grouped)
                && results
                    .all(|(it, parts)| is_grouped(&it.value.sql) || parts.iter().all(is_grouped))
        } else {
            matches!(purpose, Purpose::Set) && !by_result.iter().flatten().any(String::is_empty)
        };
        for source in &scope.sources {
            if let Columns::Scan(scan, _) = source.columns {
                self.plan.scans[scan].is_ordered = !is_order_hidden;
            }
        }
        for origin in groups.iter().flat_map(Operand::origins) {
            self.plan.scans[origin.scan].grouped.push(origin.field);
        }
        let distinct = if is_distinct { "DISTINCT " } else { "" };
        Ok((format!("SELECT {distinct}{}{rest}", self.result_list(&results, purpose)?), results))
    }

    fn values(&mut self, core: &'a OneSelect<'a>, purpose: Purpose<'_>) -> Result<Rewritten<'a>> {
        let OneSelect::Values(rows) = core else { unreachable!("`core` handles the rest") };
        self.scopes.push(Scope::default());
        let (mut columns, mut rewritten) = (Vec::<Column<'a>>::new(), Vec::new());
        for row in rows {
            let mut cells = Vec::new();
            for (at, expr) in row.iter().enumerate() {
                let Operand { sql, kind, .. } = self.expression(expr)?;
                if at == columns.len() {
                    let name = format!("column{}", at + 1);
                    columns.push(Column { value: Operand::new(name.clone(), kind), name });
                }
                columns[at].value.kind = columns[at].value.kind.or(kind);
                cells.push(sql);
            }
            rewritten.push(format!("({})", cells.join(", ")));
        }
        self.scopes.pop();
        let list = self.result_list(&columns, purpose)?;
        Ok((format!("SELECT {list} FROM (VALUES {})", rewritten.join(", ")), columns))
    }

    /// Sets the scope's results, and returns what each leaves ungrouped.
    fn results(
        &mut self,
        columns: &'a [ResultColumn<'a>],
        purpose: Purpose<'_>,
    ) -> Result<Vec<Vec<String>>> {
        let (mut results, mut ungrouped, mut long_names) = (Vec::new(), Vec::new(), Vec::new());
        for (at, column) in columns.iter().enumerate() {
            self.scope().ungrouped.clear();
            let ResultColumn::Expr(expr, name) = column else {
                let table =
                    if let ResultColumn::TableStar(table) = column { Some(table.0) } else { None };
                let all = self.all_columns(table)?;
                ungrouped.extend(all.iter().map(|it| vec![it.value.sql.clone()]));
                results.extend(all);
                if results.len() > MAX_COLUMNS {
                    break;
                }
                continue;
            };
            let value = self.expression(expr)?;
            let written = || match purpose {
                Purpose::Result(texts) if at < texts.len() => texts[at].to_owned(),
                _ => expr.to_string(),
            };
            let name = alias(name).unwrap_or_else(|| match expr {
                Expr::Id(name) => unquote(name.0),
                Expr::Qualified(_, name) => {
                    long_names.push((results.len(), written()));
                    unquote(name.0)
                }
                _ => written(),
            });
            results.push(Column { name, value });
            ungrouped.push(std::mem::take(&mut self.scope().ungrouped));
        }
        if results.len() > MAX_COLUMNS {
            refuse!("a SELECT has more columns than the limit of {MAX_COLUMNS}")
        }
        // `a.id` is named `id`, unless there is another.
        if let Purpose::Result(_) = purpose {
            long_names.retain(|(at, _)| {
                results.iter().filter(|it| it.name == results[*at].name).count() > 1
            });
            long_names.into_iter().for_each(|(at, name)| results[at].name = name);
        }
        self.scope().results = results;
        Ok(ungrouped)
    }

    fn result_list(&mut self, columns: &[Column<'a>], purpose: Purpose<'_>) -> Result<String> {
        let mut list = Vec::from_iter(
            columns.iter().enumerate().map(|(at, it)| format!("{} AS c{at}", it.value.sql)),
        );
        for (at, column) in columns.iter().enumerate().filter(|_| purpose.has_texts()) {
            list.push(format!("{} AS k{at}", self.convert(&column.value, Form::Text)?));
        }
        Ok(list.join(", "))
    }
}
