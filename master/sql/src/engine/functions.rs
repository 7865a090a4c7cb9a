//! The functions and collations that a rewritten statement uses.

use std::cell::RefCell;
use std::cmp::Ordering;
use std::sync::Arc;

use regex::{Regex, RegexBuilder};
use rusqlite::Connection;
use rusqlite::functions::{Context, FunctionFlags};

use super::json;
use super::warnings::Probes;
use crate::budget::Budget;
use crate::datum::{Datum, Form};

const MAX_REGEX_BYTES: usize = 1 << 20;
const CACHED_REGEXES: usize = 8;

type Collation = fn(&str, &str) -> Ordering;

const COLLATIONS: [(&str, Collation); 3] = [
    ("deb", brine_versions::debian::compare),
    ("rpm", brine_versions::rpm::compare),
    ("version", brine_versions::general::compare),
];

type Math = fn(&[f64]) -> f64;

/// The usual ones of SQLite's math functions, which only some of its builds have. Each with its
/// number of arguments.
const MATH: [(&str, i32, Math); 6] = [
    ("ceil", 1, |x| x[0].ceil()),
    ("ceiling", 1, |x| x[0].ceil()),
    ("floor", 1, |x| x[0].floor()),
    ("pow", 2, |x| x[0].powf(x[1])),
    ("power", 2, |x| x[0].powf(x[1])),
    ("sqrt", 1, |x| x[0].sqrt()),
];

type Function = Box<dyn Fn(&[Datum<'_>]) -> rusqlite::Result<Datum<'static>> + Send>;

pub(super) fn register(
    database: &Connection,
    budget: &Arc<Budget>,
    probes: &Arc<Probes>,
) -> rusqlite::Result<()> {
    for form in Form::CONVERSIONS {
        // The second argument, if any, is the probe that counts the value.
        let probes = probes.clone();
        add(
            database,
            form.function(),
            -1,
            Box::new(move |arguments| {
                if let [datum, Datum::Integer(probe)] = arguments {
                    probes.add(*probe as usize, datum);
                }
                Ok(form.of(arguments[0].clone()).into_owned())
            }),
        )?;
    }
    let probes = probes.clone();
    add(
        database,
        "brine_compare",
        3,
        Box::new(move |arguments| {
            let [one, other, Datum::Integer(probe)] = arguments else { return Ok(Datum::Null) };
            let order = compare(one, other, |datum| probes.add(*probe as usize, datum));
            Ok(order.map_or(Datum::Null, |order| Datum::Integer(order as i64)))
        }),
    )?;
    add(
        database,
        "brine_from_key",
        1,
        Box::new(|arguments| match arguments {
            [Datum::Blob(key)] => Ok(Datum::of_sort_key(key).into_owned()),
            _ => Ok(Datum::Null),
        }),
    )?;
    add(
        database,
        "brine_json",
        -1,
        Box::new(|arguments| {
            Ok(match arguments {
                [Datum::Text(cell), Datum::Text(path)] => {
                    Datum::Text(json::for_path(cell, path).into())
                }
                [Datum::Text(cell), ..] => Datum::Text(json::of_cell(cell).into()),
                _ => arguments[0].clone().into_owned(),
            })
        }),
    )?;
    for (name, arity, math) in MATH {
        add(database, name, arity, Box::new(move |arguments| Ok(calculate(math, arguments))))?;
    }
    let regexes = RefCell::new(Vec::new());
    add(
        database,
        "regexp",
        2,
        Box::new(move |arguments| {
            if arguments.contains(&Datum::Null) {
                return Ok(Datum::Null);
            }
            let mut regexes = regexes.borrow_mut();
            let regex = compiled(&mut regexes, &arguments[0].text())?;
            Ok(Datum::Integer(regex.is_match(&arguments[1].text()).into()))
        }),
    )?;
    for (name, compare) in COLLATIONS {
        // SQLite cannot interrupt a sort, so this makes the rest of one quick.
        let budget = budget.clone();
        database.create_collation(name, move |one, other| {
            budget.tick().unwrap_or_else(|cause| budget.stop(cause));
            if budget.is_stopped() { Ordering::Equal } else { compare(one, other) }
        })?;
    }
    Ok(())
}

fn add(database: &Connection, name: &str, arity: i32, function: Function) -> rusqlite::Result<()> {
    let flags = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC;
    database.create_scalar_function(name, arity, flags, move |context: &mut Context<'_>| {
        let argument =
            |at| if at < context.len() { context.get_raw(at).into() } else { Datum::Null };
        let arguments: [Datum<'_>; 3] = std::array::from_fn(argument);
        function(&arguments[..context.len().clamp(1, 3)])
    })
}

/// A whole result is an integer, so that `floor(mem / 8.0)` prints as one.
fn calculate(math: Math, arguments: &[Datum<'_>]) -> Datum<'static> {
    let numbers = arguments.iter().map(|it| match *it {
        Datum::Integer(n) => Some(n as f64),
        Datum::Real(n) => Some(n),
        _ => None,
    });
    match numbers.collect::<Option<Vec<_>>>().map(|numbers| math(&numbers)) {
        Some(n) if n as i64 as f64 == n => Datum::Integer(n as i64),
        Some(n) if n.is_finite() => Datum::Real(n),
        _ => Datum::Null,
    }
}

/// Orders two values of which either may be a number: two numbers by value, and two other texts as
/// text. A number has no order with other text, which is passed to `report`, except that a year
/// has one with a date.
fn compare(one: &Datum<'_>, other: &Datum<'_>, report: impl Fn(&Datum<'_>)) -> Option<Ordering> {
    if *one == Datum::Null || *other == Datum::Null {
        return None;
    }
    let (number, text) = match (one.number(), other.number()) {
        (Some(one), Some(other)) => return one.compare(&other),
        (None, None) => return Some(one.text().cmp(&other.text())),
        (Some(_), None) => (one, other),
        (None, Some(_)) => (other, one),
    };
    let shape = |datum: &Datum<'_>| {
        String::from_iter(
            datum.text().chars().take(8).map(|it| if it.is_ascii_digit() { '0' } else { it }),
        )
    };
    if shape(number) == "0000" && shape(text) == "0000-00-" {
        return Some(one.text().cmp(&other.text()));
    }
    report(text);
    None
}

fn compiled<'a>(cache: &'a mut Vec<Regex>, pattern: &str) -> rusqlite::Result<&'a Regex> {
    if let Some(at) = cache.iter().position(|regex| regex.as_str() == pattern) {
        return Ok(&cache[at]);
    }
    let regex = RegexBuilder::new(pattern).size_limit(MAX_REGEX_BYTES).build();
    cache.truncate(CACHED_REGEXES - 1);
    cache.insert(0, regex.map_err(|error| rusqlite::Error::UserFunctionError(error.into()))?);
    Ok(&cache[0])
}
