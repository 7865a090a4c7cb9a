//! The filters that Salt takes from Python's `itertools`. Each returns a lazy sequence.

use std::ops::Range;

use brine_jinja::{Argument, Arguments, Result, Table, Value, nested, spend};

use super::unless_undefined;

pub(super) const FILTERS: Table = &[
    ("combinations", |arguments| {
        unless_undefined(arguments, |arguments| {
            let (pool, size) = pool_and_size(arguments, true)?;
            let choices = |chosen: &[usize]| {
                let end = (pool.len() + chosen.len() + 1).saturating_sub(size);
                chosen.last().map_or(0, |last| last + 1)..end
            };
            tuples(std::slice::from_ref(&pool), size, &choices, false)
        })
    }),
    ("combinations_with_replacement", |arguments| {
        unless_undefined(arguments, |arguments| {
            let (pool, size) = pool_and_size(arguments, true)?;
            let choices = |chosen: &[usize]| chosen.last().copied().unwrap_or(0)..pool.len();
            tuples(std::slice::from_ref(&pool), size, &choices, false)
        })
    }),
    ("permutations", |arguments| {
        unless_undefined(arguments, |arguments| {
            let (pool, size) = pool_and_size(arguments, false)?;
            let end = if size > pool.len() { 0 } else { pool.len() };
            tuples(&[pool], size, &|_| 0..end, true)
        })
    }),
    ("product", |arguments| unless_undefined(arguments, product)),
    ("compress", |arguments| unless_undefined(arguments, compress)),
    ("zip_longest", |arguments| unless_undefined(arguments, zip_longest)),
];

fn lazy(members: Vec<Value>) -> Value {
    Value::lazy(members.into_iter().map(Ok))
}

fn count(argument: &Argument) -> Result<usize> {
    usize::try_from(argument.integer()?).map_err(|_| argument.expected("at least 0"))
}

fn pool_and_size(arguments: Arguments, needs_size: bool) -> Result<(Vec<Value>, usize)> {
    let [all, size] = arguments.bind(["iterable", "r"])?;
    let pool = all.value()?.members()?;
    let size = if needs_size || size.non_none().is_some() { count(&size)? } else { pool.len() };
    Ok((pool, size))
}

/// The indexes that may follow those chosen so far.
type Choices<'a> = &'a dyn Fn(&[usize]) -> Range<usize>;

/// Every tuple of `size` members, which come from the pools in turn.
fn tuples(pools: &[Vec<Value>], size: usize, choices: Choices<'_>, is_distinct: bool) -> Result {
    let mut search = Search { pools, size, choices, is_distinct, found: Vec::new() };
    search.extend(&mut Vec::new()).map(|()| lazy(search.found))
}

struct Search<'a> {
    pools: &'a [Vec<Value>],
    size: usize,
    choices: Choices<'a>,
    is_distinct: bool,
    found: Vec<Value>,
}

impl Search<'_> {
    fn extend(&mut self, chosen: &mut Vec<usize>) -> Result<()> {
        spend((4 + chosen.len()) * size_of::<Value>())?;
        if chosen.len() == self.size {
            let members =
                self.pools.iter().cycle().zip(&*chosen).map(|(pool, at)| pool[*at].clone());
            self.found.push(Value::tuple(Vec::from_iter(members)));
            return Ok(());
        }
        for index in (self.choices)(chosen) {
            if !(self.is_distinct && chosen.contains(&index)) {
                chosen.push(index);
                nested(|| self.extend(chosen))?;
                chosen.pop();
            }
        }
        Ok(())
    }
}

fn all_members(arguments: &mut Arguments) -> Result<Vec<Vec<Value>>> {
    std::mem::take(&mut arguments.positional).iter().map(Value::members).collect()
}

fn product(mut arguments: Arguments) -> Result {
    let (pools, [repeat]) = (all_members(&mut arguments)?, arguments.bind(["repeat"])?);
    let repeat = if repeat.is_given() { count(&repeat)? } else { 1 };
    let choices = |chosen: &[usize]| 0..pools[chosen.len() % pools.len()].len();
    tuples(&pools, pools.len().saturating_mul(repeat), &choices, false)
}

fn compress(arguments: Arguments) -> Result {
    let [all, selectors] = arguments.bind(["data", "selectors"])?;
    let mut kept = Vec::new();
    for (member, selector) in all.value()?.items()?.zip(selectors.value()?.items()?) {
        kept.extend(selector?.is_true()?.then_some(member?));
    }
    Ok(lazy(kept))
}

fn zip_longest(mut arguments: Arguments) -> Result {
    let (columns, [fill]) = (all_members(&mut arguments)?, arguments.bind(["fillvalue"])?);
    let length = columns.iter().map(Vec::len).max().unwrap_or(0);
    spend(length.saturating_mul(columns.len() * size_of::<Value>()))?;
    let row = |at: usize| {
        let cells = columns.iter().map(|it| it.get(at).cloned().unwrap_or_else(|| fill.or(())));
        Value::tuple(Vec::from_iter(cells))
    };
    Ok(lazy((0..length).map(row).collect()))
}
