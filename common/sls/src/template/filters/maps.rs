//! Salt's filters that build, change and compare maps.

use std::rc::Rc;

use brine_jinja::{Argument, Arguments, Dict, Error, Result, Table, Value, fail, nested, spend};

use super::words::to_number;

pub(super) const FILTERS: Table = &[
    ("set_dict_key_value", |arguments| change(arguments, None)),
    ("update_dict_key_value", |arguments| change(arguments, Some("update"))),
    ("append_dict_key_value", |arguments| change(arguments, Some("append"))),
    ("extend_dict_key_value", |arguments| change(arguments, Some("extend"))),
    ("compare_dicts", compare_maps),
    ("compare_lists", compare_lists),
    ("to_entries", to_entries),
    ("from_entries", from_entries),
    ("mysql_to_dict", mysql_table),
    ("json_encode_dict", encode_map),
    ("json_decode_dict", encode_map),
    ("json_encode_list", encode_list),
    ("json_decode_list", encode_list),
];

pub(in crate::template) fn map_of(argument: &Argument) -> Result<&Rc<Dict>> {
    argument.value()?.as_dict().ok_or_else(|| argument.expected("a map"))
}

/// A map whose keys are names.
pub(in crate::template) fn record(
    entries: impl IntoIterator<Item = (&'static str, Value)>,
) -> Result {
    Dict::new(entries.into_iter().map(|(name, value)| (name.into(), value)), false).map(Value::from)
}

/// Sets the value at a path in place, or calls `method` on it. Missing levels are created.
fn change(arguments: Arguments, method: Option<&str>) -> Result {
    let caller = arguments.caller();
    let [root, path, value, delimiter, ordered] =
        arguments.bind(["in_dict", "keys", "value", "delimiter", "ordered_dict"])?;
    let (delimiter, is_ordered) = (delimiter.text_or(":")?, ordered.flag(false)?);
    if delimiter.is_empty() {
        fail!("the delimiter is empty");
    }
    let mut keys = Vec::from_iter(path.text()?.split(delimiter));
    let (mut map, last) = (map_of(&root)?.clone(), keys.pop().unwrap_or_default());
    for key in keys {
        let inner = match map.get_str(key) {
            Some(Value::Dict(inner)) => inner,
            _ => Rc::new(Dict::new([], is_ordered)?),
        };
        map.insert(key.into(), Value::Dict(inner.clone()))?;
        map = inner;
    }
    let Some(method) = method else {
        return map.insert(last.into(), value.take()?).and(root.take());
    };
    let target = match map.get_str(last).unwrap_or_default() {
        Value::None if method == "update" => Dict::new([], is_ordered)?.into(),
        Value::None => Value::list(Vec::new()),
        existing => existing,
    };
    map.insert(last.into(), target.clone())?;
    let Some(method) = target.attribute(method)? else {
        fail!("the last key holds {}, which has no `{method}`", target.kind());
    };
    method.call(caller.arguments(&[value.take()?])).and(root.take())
}

fn compare_maps(arguments: Arguments) -> Result {
    let [old, new] = arguments.bind(["old", "new"])?;
    let (old, new, mut changes) = (map_of(&old)?, map_of(&new)?, Vec::new());
    for (key, after) in new.iter() {
        match old.get(&key)? {
            Some(before) if before.equals(&after)? => {}
            before => {
                changes
                    .push((key, record([("old", before.unwrap_or("".into())), ("new", after)])?));
            }
        }
    }
    for (key, before) in old.iter() {
        if new.get(&key)?.is_none() {
            changes.push((key, record([("new", "".into()), ("old", before)])?));
        }
    }
    Dict::new(changes, false).map(Value::from)
}

fn compare_lists(arguments: Arguments) -> Result {
    let ([old, new], mut changes) = (arguments.bind(["old", "new"])?, Vec::new());
    for (name, own, other) in [("new", &new, &old), ("old", &old, &new)] {
        let mut only_here = Vec::new();
        for member in own.value()?.members()? {
            only_here.extend((!other.value()?.contains(&member)?).then_some(member));
        }
        changes.extend((!only_here.is_empty()).then(|| (name, Value::list(only_here))));
    }
    record(changes)
}

fn to_entries(arguments: Arguments) -> Result {
    let [data] = arguments.bind(["data"])?;
    let entries: Vec<(Value, Value)> = match data.value()? {
        Value::Dict(map) => map.iter().collect(),
        Value::List(list) => list.iter().enumerate().map(|(at, it)| (at.into(), it)).collect(),
        _ => return Err(data.expected("a list or a map")),
    };
    spend(entries.len() * 256)?;
    let entry = |(key, value)| record([("key", key), ("value", value)]);
    entries.into_iter().map(entry).collect::<Result<_>>().map(Value::list)
}

fn from_entries(arguments: Arguments) -> Result {
    let mut entries = Vec::new();
    for entry in arguments.bind(["entries"])?[0].value()?.items()? {
        let Value::Dict(entry) = entry? else { fail!("each entry must be a map") };
        let field = |name: &str| {
            let is_named =
                |key: &Value| key.as_str().is_some_and(|it| it.eq_ignore_ascii_case(name));
            entry.iter().filter(|(key, _)| is_named(key)).last().unwrap_or_default().1
        };
        let (key, name) = (field("key"), field("name"));
        let has_name = !key.is_true()? && (name.is_true()? || matches!(key, Value::None));
        match if has_name { name } else { key } {
            Value::None => {}
            key => {
                if !key.is_true()? {
                    brine_jinja::note_difference(
                        "an entry whose key is 0 or empty, which Salt drops",
                    );
                }
                entries.push((key, field("value")));
            }
        }
    }
    Dict::new(entries, false).map(Value::from)
}

/// Reads the lines of a table that the `mysql` client has drawn, into rows by one of their columns.
fn mysql_table(arguments: Arguments) -> Result {
    let [lines, key] = arguments.bind(["data", "key"])?;
    let (mut header, mut rows) = (Vec::<Value>::new(), Vec::new());
    for line in lines.value()?.items()? {
        let line = line?.text()?;
        if line.is_empty() || line.starts_with('+') {
            continue;
        }
        let mut cells = Vec::from_iter(line.split('|').skip(1).map(str::trim));
        if header.is_empty() {
            cells.pop();
            header = cells.into_iter().map(Value::from).collect();
        } else if cells.len() < header.len() {
            fail!("a row has fewer columns than the header");
        } else {
            spend(line.len() + 64 * header.len())?;
            let cells = cells.into_iter().map(|cell| to_number(&cell.into()));
            let cells = cells.collect::<Result<Vec<_>>>()?;
            let row = Dict::new(header.iter().cloned().zip(cells), false)?;
            let name =
                row.get(key.value()?)?.ok_or_else(|| Error::new("there is no such column"))?;
            rows.push((name, row.into()));
        }
    }
    Dict::new(rows, false).map(Value::from)
}

fn encode_map(arguments: Arguments) -> Result {
    let [data] = arguments.bind(["data"])?;
    map_of(&data).and_then(|_| encoded(data.value()?))
}

fn encode_list(arguments: Arguments) -> Result {
    encoded(&Value::list(arguments.bind(["data"])?[0].value()?.members()?))
}

/// A copy in which every text is UTF-8 bytes.
fn encoded(value: &Value) -> Result {
    spend(64 + value.as_str().map_or(0, str::len))?;
    nested(|| match value {
        Value::Str(text) | Value::Markup(text) => Ok(Value::bytes(text.as_bytes())),
        Value::Dict(map) => {
            let entries = map.iter().map(|(key, value)| Ok((encoded(&key)?, encoded(&value)?)));
            Dict::new(entries.collect::<Result<Vec<_>>>()?, false).map(Value::from)
        }
        _ if let Some(members) = value.as_sequence() => {
            members.iter().map(|it| encoded(&it)).collect::<Result<_>>().map(Value::list)
        }
        _ => Ok(value.clone()),
    })
}
