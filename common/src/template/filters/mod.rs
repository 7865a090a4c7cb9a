//! Salt's filters and tests, and those of Jinja that minijinja lacks or does otherwise. Each file
//! lists its own.

pub(super) mod data;
pub(super) mod lists;
mod numbers;
mod regexes;
mod text;

use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, State, Value};

use super::Result;
use super::arguments::{Callable, adapt};

type Filters = &'static [(&'static str, Callable)];

const FILTERS: &[Filters] =
    &[data::FILTERS, lists::FILTERS, numbers::FILTERS, regexes::FILTERS, text::FILTERS];

/// Has the input and the output of one of these filters go through `then`.
pub(super) fn follow(
    dialect: &mut Environment<'static>,
    name: &'static str,
    then: impl Fn(&State<'_, '_>, &Value, Value) -> Result + Send + Sync + 'static,
) {
    let found = FILTERS.iter().copied().flatten().find(|(known, _)| *known == name);
    let &(_, filter) = found.expect("it is one of Brine's own filters");
    dialect.add_filter(name, move |state: &mut State<'_, '_>, arguments: Rest<ValueOrKwargs>| {
        let arguments = arguments.into_values();
        let output = filter(state, &arguments)?;
        then(state, &arguments.first().cloned().unwrap_or_default(), output)
    });
}

pub(super) fn install(dialect: &mut Environment<'static>) {
    for &(name, filter) in FILTERS.iter().copied().flatten() {
        dialect.add_filter(name, adapt(filter));
    }
    let is_collection = |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String};
        matches!(value.kind(), String | Seq | Map | Iterable)
    };
    dialect.add_test("iterable", is_collection);
    dialect.add_test("sequence", is_collection);
    dialect.add_test("list", lists::is_list);
    dialect
        .add_test("number", |value: &Value| value.is_number() || value.kind() == ValueKind::Bool);
    dialect.add_test("match", adapt(regexes::is_match));
}
