//! Salt's filters, tests and functions. Each file lists its own.

pub(super) mod addresses;
mod combinations;
mod dates;
pub(super) mod digests;
mod host;
pub(super) mod json;
mod lists;
pub(super) mod load;
pub(super) mod maps;
mod markup;
mod query;
pub(super) mod random;
mod regexes;
pub(super) mod text;
mod words;
pub(super) mod yaml;

use std::sync::LazyLock;

use brine_jinja::{Arguments, Builtin, Dialect, Error, Result, Table, Value, nested, spend};

const TESTS: Table = &[("list", lists::is_list), ("match", regexes::is_match)];

const FUNCTIONS: Table = &[
    ("ifelse", |arguments| arguments.call_host("match.ifelse")),
    ("lipsum", random::placeholder_text),
    ("raise", |arguments| Err(Error::new(&*arguments.bind(["msg"])?[0].value()?.text()?))),
    ("show_full_context", host::variables),
    ("zip", lists::zip),
];

pub(super) static DIALECT: LazyLock<Dialect> = LazyLock::new(|| {
    let filters = [
        addresses::FILTERS,
        combinations::FILTERS,
        dates::FILTERS,
        digests::FILTERS,
        host::FILTERS,
        json::FILTERS,
        lists::FILTERS,
        load::FILTERS,
        maps::FILTERS,
        markup::FILTERS,
        query::FILTERS,
        random::FILTERS,
        regexes::FILTERS,
        text::FILTERS,
        words::FILTERS,
        yaml::FILTERS,
    ];
    Dialect::new(&filters, TESTS, FUNCTIONS)
});

/// Returns undefined if any part of the input is undefined, so that `default` can follow the
/// filter.
fn unless_undefined(arguments: Arguments, filter: Builtin) -> Result {
    let undefined = arguments.positional.first().map(find_undefined).transpose()?;
    undefined.flatten().map_or_else(|| filter(arguments), Ok)
}

fn find_undefined(value: &Value) -> Result<Option<Value>> {
    spend(8)?;
    let mut inside: Box<dyn Iterator<Item = Value>> = match (value, value.as_sequence()) {
        (Value::Undefined(_), _) => return Ok(Some(value.clone())),
        (Value::Dict(dict), _) => Box::new(dict.iter().map(|(_, value)| value)),
        (_, Some(members)) => Box::new(members.iter()),
        _ => return Ok(None),
    };
    nested(|| inside.find_map(|member| find_undefined(&member).transpose()).transpose())
}
