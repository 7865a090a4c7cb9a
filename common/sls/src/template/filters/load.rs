//! Filters that read JSON and YAML.

use brine_jinja::{Arguments, Error, Result, Table, Value, fail, note_difference, spend};
use brine_runtime::yaml;
use brine_wire::value::{Value as Data, text};

use super::unless_undefined;
use crate::template::convert::{self, Order};

pub(super) const FILTERS: Table = &[
    ("load_json", |arguments| unless_undefined(arguments, |arguments| load("json", arguments))),
    ("load_yaml", |arguments| unless_undefined(arguments, |arguments| load("yaml", arguments))),
    ("load_text", |arguments| {
        unless_undefined(arguments, |arguments| {
            let value = arguments.one()?;
            Ok(value.as_module().map_or(value.clone(), |(_, output)| output.into()))
        })
    }),
];

/// The input is text, or an imported file.
fn load(format: &str, arguments: Arguments) -> Result {
    let [input] = arguments.bind(["value"])?;
    match input.value()?.as_module() {
        Some((file, output)) => {
            parse(format, output).map_err(|error| Error::new(format!("in {file}: {error}")))
        }
        None => {
            if format == "yaml" && matches!(input.value()?, Value::Markup(_)) {
                note_difference(
                    "`load_yaml` of markup, such as `yaml` returns, which fails in Salt",
                );
            }
            parse(format, input.text()?)
        }
    }
}

pub(in crate::template) fn parse(format: &str, source: &str) -> Result {
    let data = parse_data(format, source)?;
    if source.contains("!!binary") && has_bytes(&data) {
        note_difference("loading `!!binary` that is not UTF-8 in a template, which fails in Salt");
    }
    convert::from_data_metered(&data, Order::Sorted)
}

fn has_bytes(data: &Data) -> bool {
    match data {
        Data::String(text) => yaml::binary::bytes_of(text).is_some(),
        Data::Array(members) => members.iter().any(has_bytes),
        Data::Object(entries) => entries.values().any(has_bytes),
        _ => false,
    }
}

pub(in crate::template) fn parse_data(format: &str, source: &str) -> Result<Data> {
    spend(source.len())?;
    match format {
        "yaml" => yaml::load(source).map_err(|error| Error::new(format!("bad YAML at {error}"))),
        "json" => text::parse(source).map_err(|error| Error::new(format!("bad JSON: {error}"))),
        _ => fail!("the serializer must be json or yaml"),
    }
}
