//! Filters that read and write JSON and YAML.

use std::fmt::Write;

use brine_wire::limits::DEPTH;
use brine_wire::value::Value as Json;
use minijinja::{State, Value};

use super::Filters;
use crate::template::arguments::{Argument, bind};
use crate::template::error::fault;
use crate::template::{Result, convert};
use crate::{data, output, yaml};

pub(super) const FILTERS: Filters = &[
    ("json", |state, args| json(state, args, true)),
    ("load_json", |state, args| load_value(state, "json", args)),
    ("load_text", |state, args| load_value(state, "text", args)),
    ("load_yaml", |state, args| load_value(state, "yaml", args)),
    ("tojson", to_json),
    ("traverse", traverse),
    ("yaml", yaml),
    ("yaml_dquote", |_, args| Ok(double_quoted(&convert::text(bind(args, ["text"])?[0].value()?)))),
    ("yaml_encode", |state, args| {
        let [value] = bind(args, ["value"])?;
        match value.value()?.as_str() {
            Some(text) => Ok(double_quoted(text)),
            None if value.value()?.as_object().is_some() => Err(value.expected("a single value")),
            None => yaml(state, args),
        }
    }),
    ("yaml_squote", |_, args| {
        let text = convert::text(bind(args, ["text"])?[0].value()?);
        // Single quotes would fold the lines.
        let quoted = || format!("'{}'", text.replace('\'', "''")).into();
        Ok(if text.contains(char::is_control) { double_quoted(&text) } else { quoted() })
    }),
];

fn load_value(state: &State<'_, '_>, format: &str, args: &[Value]) -> Result {
    load(state, format, &bind(args, ["text"])?[0].value()?.to_string())
}

pub(in crate::template) fn load(state: &State<'_, '_>, format: &str, text: &str) -> Result {
    let value = match format {
        "text" => text.into(),
        "yaml" => {
            let node =
                yaml::compose(text, 0).map_err(|error| fault(format!("bad YAML at {error}")))?;
            convert::from_yaml(0, &node)
        }
        "json" => match serde_json::from_str(text) {
            Ok(json) if data::depth(&json) <= DEPTH => convert::from_json(&json),
            Ok(_) => return Err(fault(format!("JSON is nested deeper than {DEPTH} levels"))),
            Err(error) => return Err(fault(format!("bad JSON: {error}"))),
        },
        _ => return Err(fault("the serializer must be json or yaml")),
    };
    convert::weigh(state, &value).map(|()| value)
}

pub(in crate::template) fn json(state: &State<'_, '_>, args: &[Value], sorted: bool) -> Result {
    let [value, sort_keys, indent] = bind(args, ["value", "sort_keys", "indent"])?;
    dump(state, &value, sort_keys.flag(sorted), &indent).map(Value::from)
}

/// Jinja's own filter writes only ASCII, and nothing that means something in HTML.
fn to_json(state: &mut State<'_, '_>, args: &[Value]) -> Result {
    let names = ["value", "indent", "sort_keys", "ensure_ascii"];
    let [value, indent, sort_keys, ascii] = bind(args, names)?;
    let mut safe = String::new();
    for c in dump(state, &value, sort_keys.flag(false), &indent)?.chars() {
        if "<>&'".contains(c) || !c.is_ascii() && ascii.flag(true) {
            c.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(safe, "\\u{unit:04x}"));
        } else {
            safe.push(c);
        }
    }
    Ok(safe.into())
}

fn dump(
    state: &State<'_, '_>,
    value: &Argument,
    sorted: bool,
    indent: &Argument,
) -> Result<String> {
    let mut json = convert::to_json(state, value.value()?)?;
    if sorted {
        json.sort_all_objects();
    }
    Ok(output::json_text(&json, indent.integer_or(-1)?.clamp(-1, 16) as i8))
}

pub(in crate::template) fn yaml(state: &mut State<'_, '_>, args: &[Value]) -> Result {
    // Either form of a character that is not ASCII reads back the same.
    let [value, flow, serializers_flow, _] =
        bind(args, ["value", "flow_style", "default_flow_style", "allow_unicode"])?;
    let indent = if flow.flag(true) && serializers_flow.flag(true) { -1 } else { 2 };
    Ok(output::yaml_text(&convert::to_json(state, value.value()?)?, indent).into())
}

fn double_quoted(text: &str) -> Value {
    output::json_text(&Json::from(text), -1).into()
}

fn traverse(_: &mut State<'_, '_>, args: &[Value]) -> Result {
    let [data, path, default, delimiter] = bind(args, ["data", "key", "default", "delimiter"])?;
    let path = convert::text(path.value()?);
    let found =
        path.split(delimiter.text_or(":")?).try_fold(data.value()?.clone(), |value, part| {
            let item = |value: &Value, key: Value| {
                value.as_object().and(value.get_item(&key).ok()).filter(|item| !item.is_undefined())
            };
            // A key may be a number, and a list of maps is searched for the first that has the key.
            item(&value, part.into())
                .or_else(|| item(&value, convert::from_json(&yaml::scalar::resolve(part)?)))
                .or_else(|| {
                    let members = super::lists::is_list(&value).then(|| value.try_iter().ok())?;
                    members?.find_map(|member| item(&member, part.into()))
                })
        });
    Ok(found.unwrap_or_else(|| default.or(())))
}
