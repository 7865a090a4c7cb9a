//! Python's two ways to format text. The engine does the work, once it is paid for and known to
//! be safe.

use std::sync::LazyLock;

use minijinja::value::{Rest, ValueOrKwargs};
use minijinja::{State, Value};
use regex::Regex;

use super::arguments::split;
use super::error::{fault, undefined};
use super::{Result, convert};

/// `pattern % values`
pub(super) fn percent(state: &mut State<'_, '_>, pattern: &str, values: &[Value]) -> Result {
    values.iter().try_for_each(|value| pay_for(state, value))?;
    state.apply_filter("format", &[&[pattern.into()], values].concat())
}

/// The filter `format`, which pays for widths itself, and for values only once it has printed them.
pub(super) fn filter(
    state: &mut State<'_, '_>,
    pattern: Value,
    values: Rest<ValueOrKwargs>,
) -> Result {
    static KEY: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"%%|%\([^)]*").expect("a fixed pattern"));
    for field in KEY.find_iter(pattern.as_str().unwrap_or_default()) {
        let Some(key) = field.as_str().strip_prefix("%(") else { continue };
        check_key(key)?;
        if let Some(value) = values.first().and_then(|map| map.get_attr(key).ok()) {
            convert::weigh(state, &value)?;
        }
    }
    minijinja::filters::format(state, &pattern, values)
}

/// Pays in advance for the value and the width of each field of `pattern.format(values)`.
pub(super) fn pay_for_fields(state: &State<'_, '_>, pattern: &str, values: &[Value]) -> Result<()> {
    static FIELD: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?s)\{\{|\{((?:\[[^\]]*\]?|[^:}\[])*)(?::(?:.?[<>^=])?([^}]*))?")
            .expect("a fixed pattern")
    });
    let (positional, named) = split(values);
    let mut all = positional.iter().chain(named.iter().map(|(_, value)| value));
    all.try_for_each(|value| pay_for(state, value))?;
    for field in FIELD.captures_iter(pattern) {
        let [path, spec] = [1, 2].map(|group| field.get(group).map_or("", |found| found.as_str()));
        path.split('[').skip(1).try_for_each(check_key)?;
        if let Some(value) = find(path, values) {
            convert::weigh(state, &value)?;
        }
        for width in spec.split(|c: char| !c.is_ascii_digit()).filter(|width| !width.is_empty()) {
            state.consume_fuel(u64::from(width.parse().unwrap_or(u32::MAX)) / 64)?;
        }
    }
    Ok(())
}

/// What a path such as `0[a].b` names. A field without a name takes a value that no other does.
fn find(path: &str, values: &[Value]) -> Option<Value> {
    let mut steps = path.split(['[', '.']).map(|step| step.trim_end_matches(']'));
    let root = match steps.next()? {
        place if let Ok(place) = place.parse::<usize>() => values.get(place)?.clone(),
        name => values.last().filter(|last| last.is_kwargs())?.get_attr(name).ok()?,
    };
    // Where a step is not understood, all of the value is paid for.
    Some(steps.fold(root, |value, step| {
        let key = step.parse::<u64>().map_or_else(|_| step.into(), Value::from);
        value.get_item(&key).ok().filter(|inner| !inner.is_undefined()).unwrap_or(value)
    }))
}

fn pay_for(state: &State<'_, '_>, value: &Value) -> Result<()> {
    if value.is_undefined() { Err(undefined(value)) } else { convert::weigh(state, value) }
}

/// The engine panics on any other.
fn check_key(key: &str) -> Result<()> {
    if key.is_ascii() { Ok(()) } else { Err(fault("a key in a format must be ASCII")) }
}
