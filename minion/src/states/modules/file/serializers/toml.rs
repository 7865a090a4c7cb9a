//! Writes TOML in the layout of Python's `toml`, so that a file that Salt wrote needs no change.

use std::collections::VecDeque;

use anyhow::{Context, Result, bail};
use brine_runtime::{output, python};
use brine_wire::value::{Map, Value};

/// Tables that are still to be written, shallowest first, each with its dotted name.
type Tables<'a> = VecDeque<(String, &'a Map)>;

pub(super) fn write(document: &Map) -> Result<String> {
    let mut tables = Tables::new();
    let mut text = body("", document, &mut tables)?;
    while let Some((name, table)) = tables.pop_front() {
        if let Some(section) = section(&name, table, &mut tables)? {
            let is_separated = text.is_empty() || text.ends_with("\n\n");
            text.extend([if is_separated { "" } else { "\n" }, &section]);
        }
    }
    Ok(text)
}

/// A table with its header, or `None` if the headers of its own tables imply it.
fn section<'a>(name: &str, table: &'a Map, tables: &mut Tables<'a>) -> Result<Option<String>> {
    let before = tables.len();
    let body = body(&format!("{name}."), table, tables)?;
    Ok((!body.is_empty() || tables.len() == before).then(|| format!("[{name}]\n{body}")))
}

/// Writes a table's values and its arrays of tables, and queues its tables. TOML has no null, so
/// such a key is left out.
fn body<'a>(prefix: &str, table: &'a Map, tables: &mut Tables<'a>) -> Result<String> {
    let (mut values, mut arrays) = (String::new(), String::new());
    for (key, value) in table {
        let key = quoted_key(key);
        match value {
            Value::Null => {}
            Value::Object(inner) => tables.push_back((format!("{prefix}{key}"), inner)),
            Value::Array(members)
                if !members.is_empty() && members.iter().all(Value::is_object) =>
            {
                for member in members.iter().filter_map(Value::as_object) {
                    let mut own = Tables::new();
                    let body = body(&format!("{prefix}{key}."), member, &mut own)?;
                    arrays += &format!("[[{prefix}{key}]]\n{body}\n");
                    while let Some((name, inner)) = own.pop_front() {
                        arrays.extend(section(&name, inner, &mut own)?);
                    }
                }
            }
            _ => {
                let value = inline(value).with_context(|| format!("cannot write {prefix}{key}"))?;
                values += &format!("{key} = {value}\n");
            }
        }
    }
    Ok(values + &arrays)
}

fn inline(value: &Value) -> Result<String> {
    Ok(match value {
        Value::Null => bail!("TOML has no null"),
        Value::Bool(flag) => flag.to_string(),
        Value::Number(_) => python::repr(value),
        Value::String(text) => quoted(text),
        Value::Array(members) => {
            let members = members.iter().map(|it| Ok(format!(" {},", inline(it)?)));
            format!("[{}]", members.collect::<Result<String>>()?)
        }
        Value::Object(entries) => {
            let pairs = entries
                .iter()
                .map(|(key, it)| Ok(format!("{} = {}", quoted_key(key), inline(it)?)));
            format!("{{ {} }}", pairs.collect::<Result<Vec<_>>>()?.join(", "))
        }
    })
}

fn quoted_key(key: &str) -> String {
    let is_bare =
        !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    if is_bare { key.into() } else { quoted(key) }
}

/// JSON's escapes are also TOML's.
fn quoted(text: &str) -> String {
    output::json_text(&text.into(), -1).replace('\u{7f}', "\\u007f")
}
