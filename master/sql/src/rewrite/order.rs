//! Rewrites the terms of `ORDER BY` and `GROUP BY`.

use sqlite3_parser::ast::{Expr, NullsOrder, SortOrder, SortedColumn};

use super::Rewriter;
use super::names::named;
use super::operand::Operand;
use crate::datum::Form;
use crate::error::{Result, refuse};
use crate::syntax::unquote;

impl<'a> Rewriter<'a> {
    /// Rewrites an `ORDER BY` that cannot name result columns.
    pub(super) fn order(
        &mut self,
        terms: &'a [SortedColumn<'a>],
        is_by_distance: bool,
    ) -> Result<String> {
        let mut rewritten = Vec::new();
        for term in terms {
            let form = if is_by_distance { Form::Number } else { sort_form(term) };
            rewritten.push(self.expression_as(&term.expr, form)? + &direction(term));
        }
        Ok(clause("ORDER BY", &rewritten))
    }

    pub(super) fn result_order(
        &mut self,
        terms: &'a [SortedColumn<'a>],
        converts: bool,
    ) -> Result<String> {
        let mut rewritten = Vec::new();
        for term in terms {
            let operand = self.term(&term.expr, true)?;
            let key = self.convert(&operand, if converts { sort_form(term) } else { Form::Raw })?;
            rewritten.push(self.by_position(key) + &direction(term));
        }
        Ok(clause("ORDER BY", &rewritten))
    }

    /// Resolves a term of `GROUP BY` or `ORDER BY`, which may be the position of a result column.
    pub(super) fn term(
        &mut self,
        expr: &'a Expr<'a>,
        prefers_results: bool,
    ) -> Result<Operand<'a>> {
        let results = &self.scopes[self.scopes.len() - 1].results;
        let name = match expr {
            Expr::Parenthesized(inner) if inner.len() == 1 => {
                return self.nested(|this| this.term(&inner[0], prefers_results));
            }
            Expr::Collate(inner, collation) => {
                let operand = self.nested(|this| this.term(inner, prefers_results))?;
                return self.collate(operand, collation);
            }
            Expr::Literal(_) if let Some(position) = expr.is_integer() => {
                let found = usize::try_from(position - 1).ok().and_then(|at| results.get(at));
                let Some(column) = found else { refuse!("there is no result column {position}") };
                return Ok(column.value.clone());
            }
            Expr::Id(name) if prefers_results => Some(unquote(name.0)),
            // A compound has no sources, so its terms can only repeat its first part's columns.
            _ if self.scopes[self.scopes.len() - 1].sources.is_empty() => {
                let same = results.iter().find(|it| it.value.source == Some(expr));
                same.map(|column| column.name.clone())
            }
            _ => None,
        };
        match name.and_then(|name| named(results, &name)) {
            Some(column) => Ok(column.value.clone()),
            None => self.expression(expr),
        }
    }

    /// Refers to a result column by position, since SQLite would take a constant one for that.
    pub(super) fn by_position(&mut self, sql: String) -> String {
        let position = self.scope().results.iter().position(|it| it.value.sql == sql);
        position.map_or(sql, |at| (at + 1).to_string())
    }
}

/// Empty if there are no items.
pub(super) fn clause(keyword: &str, items: &[String]) -> String {
    if items.is_empty() { String::new() } else { format!(" {keyword} {}", items.join(", ")) }
}

fn sort_form(term: &SortedColumn<'_>) -> Form {
    if term.order == Some(SortOrder::Desc) { Form::Descending } else { Form::Ascending }
}

fn direction(term: &SortedColumn<'_>) -> String {
    let order = if term.order == Some(SortOrder::Desc) { " DESC" } else { "" };
    let nulls = term
        .nulls
        .map_or("", |it| if it == NullsOrder::First { " NULLS FIRST" } else { " NULLS LAST" });
    [order, nulls].concat()
}
