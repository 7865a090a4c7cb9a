//! Applies a scan's filters through the index, testing each distinct value once.

use std::cell::RefCell;
use std::cmp::Ordering;
use std::collections::{BTreeSet, HashMap};
use std::ops::Bound;

use brine_index::Selection;
use rusqlite::{Connection, Statement};

use super::explain;
use super::reader::{Source, grain};
use crate::catalog::Field;
use crate::datum::{Datum, Form, parse_number};
use crate::error::Result;
use crate::plan::{Filter, Test};

/// For more texts than this, one pass over a column is faster than a search for each.
const MAX_SEARCHED_TEXTS: usize = 16;

/// Narrows the scan's rows, and returns what they were before the filters that need numbers.
pub(super) fn apply(source: &mut Source, index: usize, database: &Connection) -> Result<Selection> {
    // The tests that are cheap for each value leave fewer values for the others.
    let scan = &mut source.scan;
    scan.filters.sort_by_key(|Filter { field, test, is_numeric }| {
        (*is_numeric, scan.fields[*field] != Field::Id, matches!(test, Test::Sql { .. }))
    });
    let mut before_numeric = None;
    for at in 0..source.scan.filters.len() {
        let filter = &source.scan.filters[at];
        if filter.is_numeric && before_numeric.is_none() {
            before_numeric = Some(source.scan.rows.clone());
        }
        let tester = Tester::new(source, filter, index, database)?;
        source.scan.rows = select(source, filter, tester)?;
    }
    Ok(before_numeric.unwrap_or_else(|| source.scan.rows.clone()))
}

fn select(source: &Source, filter: &Filter, mut tester: Tester<'_>) -> Result<Selection> {
    let Source { snapshot, scan, .. } = source;
    match (&scan.fields[filter.field], &filter.test) {
        (Field::Id, Test::OneOf { form: Form::Text, values, is_negated: false }) => {
            let (mut lookup, mut found) = (snapshot.lookup(&scan.rows), snapshot.select_none());
            for id in BTreeSet::from_iter(values) {
                source.budget.tick()?;
                lookup.with_id(id)?.iter().for_each(|hit| found.insert(hit.doc()));
            }
            Ok(found)
        }
        (Field::Id, Test::Within { form: Form::Text, from, to }) => {
            let [from, to] = [from, to].map(|bound| bound.as_ref().map(Datum::text));
            let [from, to] = [&from, &to].map(|bound| bound.as_ref().map(|text| &**text));
            Ok(snapshot.ids_between(&scan.rows, from, to)?)
        }
        (Field::Id, test) => {
            let rows = match test {
                Test::Sql { prefix, .. } => ids_near_prefix(source, prefix)?,
                _ => scan.rows.clone(),
            };
            let tester = RefCell::new(tester);
            source.in_index(|check| {
                snapshot.filter(&rows, |_, id| {
                    let passes = tester.borrow_mut().passes(Datum::Text(id.into()));
                    let keep = matches!(passes, Ok(true));
                    check(passes.map(drop)).map(|()| keep)
                })
            })
        }
        (Field::Minion, _) => {
            let mut passes = HashMap::new();
            for scope in snapshot.scopes().filter(|scope| scope.rtype == scan.rtype) {
                if !passes.contains_key(&scope.minion) {
                    let minion = Datum::Text(scope.minion.as_str().into());
                    passes.insert(&scope.minion, tester.passes(minion)?);
                }
            }
            Ok(&scan.rows & &snapshot.of_scopes(|scope| passes.get(&scope.minion) == Some(&true)))
        }
        (Field::Grain { key, path }, test) => {
            let rows = if path.is_none() { narrow(source, key, test)? } else { scan.rows.clone() };
            source.in_index(|check| {
                snapshot.filter_values(&rows, key, &mut |cell| {
                    !source.budget.is_stopped() && {
                        let passes = tester.passes(grain(cell, path.as_deref()));
                        matches!(passes, Ok(true)) & check(passes.map(drop)).is_ok()
                    }
                })
            })
        }
        (Field::Srn | Field::Grains, _) => unreachable!("their conditions stay in the statement"),
    }
}

/// Returns a superset of the rows whose id starts with the ASCII prefix in any letter case: those
/// that have it as written, and those that first differ from it by a letter's case.
fn ids_near_prefix(source: &Source, prefix: &str) -> Result<Selection> {
    let Source { snapshot, scan, .. } = source;
    let mut found = snapshot.ids_with_prefix(&scan.rows, prefix)?;
    for (at, letter) in prefix.bytes().enumerate().filter(|(_, it)| it.is_ascii_alphabetic()) {
        source.budget.check()?;
        let other = char::from(letter ^ (b'a' - b'A'));
        found |= &snapshot.ids_with_prefix(&scan.rows, &format!("{}{other}", &prefix[..at]))?;
    }
    Ok(found)
}

/// Returns a superset of the rows that pass, from the inverted index if it can tell.
fn narrow(source: &Source, key: &str, test: &Test) -> Result<Selection> {
    let Source { snapshot, scan, .. } = source;
    // The search finds only cells that are text, but numbers, lists and maps have a text too.
    let is_only_text = |text: &str| !text.starts_with(['[', '{']) && parse_number(text).is_none();
    match test {
        Test::OneOf { form: Form::Text, values, is_negated: false }
            if values.len() <= MAX_SEARCHED_TEXTS && values.iter().all(|it| is_only_text(it)) =>
        {
            let mut found = snapshot.select_none();
            for value in values {
                found |= &snapshot.narrow_to_text(&scan.rows, key, value, false)?;
            }
            Ok(found)
        }
        Test::Sql { prefix, .. } if prefix.starts_with(char::is_alphabetic) => {
            Ok(snapshot.narrow_to_text(&scan.rows, key, prefix, true)?)
        }
        _ => Ok(scan.rows.clone()),
    }
}

struct Tester<'a> {
    source: &'a Source,
    test: &'a Test,
    /// For a condition in SQL: a statement whose parameters are the value in these forms.
    statement: Option<(Statement<'a>, Vec<Form>)>,
}

impl<'a> Tester<'a> {
    fn new(
        source: &'a Source,
        filter: &'a Filter,
        index: usize,
        database: &'a Connection,
    ) -> Result<Self> {
        let mut statement = None;
        if let Test::Sql { condition, .. } = &filter.test {
            let columns = source.scan.columns.iter().enumerate();
            let columns = columns.filter(|(_, (field, _))| *field == filter.field);
            let (parameters, forms): (Vec<_>, _) =
                columns.map(|(at, (_, form))| (format!("? AS c{at}"), *form)).unzip();
            let sql = format!(
                "SELECT 1 FROM (SELECT {}) t{index} WHERE {condition}",
                parameters.join(", ")
            );
            statement =
                Some((database.prepare(&sql).map_err(|it| explain(it, &source.budget))?, forms));
        }
        Ok(Self { source, test: &filter.test, statement })
    }

    fn passes(&mut self, datum: Datum<'_>) -> Result<bool> {
        match self.test {
            Test::OneOf { form, values, is_negated } => {
                let datum = form.of(datum);
                Ok(datum != Datum::Null && values.contains(&*datum.text()) != *is_negated)
            }
            Test::Within { form, from, to } => {
                let datum = form.of(datum);
                Ok(is_beyond(&datum, from, Ordering::Greater)
                    && is_beyond(&datum, to, Ordering::Less))
            }
            Test::Sql { .. } => {
                let (statement, forms) = self.statement.as_mut().expect("`new` prepared it");
                let mut run = || {
                    for (at, form) in forms.iter().enumerate() {
                        statement.raw_bind_parameter(at + 1, form.of(datum.clone()))?;
                    }
                    Ok(statement.raw_query().next()?.is_some())
                };
                run().map_err(|error| explain(error, &self.source.budget))
            }
        }
    }
}

fn is_beyond(datum: &Datum<'_>, bound: &Bound<Datum<'static>>, side: Ordering) -> bool {
    match bound {
        Bound::Included(limit) => datum.compare(limit).is_some_and(|it| it == side || it.is_eq()),
        Bound::Excluded(limit) => datum.compare(limit) == Some(side),
        Bound::Unbounded => true,
    }
}
