//! Converts YAML documents to JSON records.

use std::io::Write;

use anyhow::{Result, anyhow, bail, ensure};
use brine_runtime::text;
use brine_runtime::yaml::{self, Content, MapEntry, Node};
use brine_wire::value::Value;

use crate::{Origin, write_line};

/// A document that is not empty, and how many lines precede it.
struct Document {
    root: Node,
    lines_above: usize,
}

/// Each document as a line of JSON.
pub(crate) fn to_json(input: &[u8]) -> Result<Vec<u8>> {
    let mut json = Vec::new();
    for_each_document(input, &mut |document| {
        write_json(&document.root, &mut json)?;
        json.push(b'\n');
        Ok(())
    })?;
    Ok(json)
}

/// Writes the records of each document, which is a list of records, a map by id, or one record.
pub(crate) fn write_records(input: &[u8], id_keys: &[String], out: &mut dyn Write) -> Result<()> {
    for_each_document(input, &mut |Document { root, lines_above }| {
        let line = |node: &Node| (lines_above + node.at.line) as u64;
        let mut write = |origin: Origin, record: &Node| -> Result<()> {
            write_line(out, &origin)?;
            match &record.content {
                Content::Map(_) => write_json(record, out)?,
                _ if record.is_null() && matches!(origin, Origin::Entry(..)) => {
                    out.write_all(b"{}")?
                }
                _ => bail!("line {}: expected a record, as lines of `NAME: VALUE`", line(record)),
            }
            Ok(out.write_all(b"\n")?)
        };
        match &root.content {
            Content::List(members) => {
                members.iter().try_for_each(|member| write(Origin::Member(line(member)), member))
            }
            Content::Map(entries) if is_map_by_id(entries, id_keys) => {
                entries.iter().try_for_each(|MapEntry { key, value, .. }| {
                    write(Origin::Entry(line(key), key_text(key).to_owned()), value)
                })
            }
            _ => write(Origin::Document(line(&root)), &root),
        }
    })
}

/// Whether each entry is a record. Entries that hold nothing but further records are not, as in
/// `hosts: {web1: {...}, web2: {...}}`.
fn is_map_by_id(entries: &[MapEntry], id_keys: &[String]) -> bool {
    let holds_records = |node: &Node| match &node.content {
        Content::Map(inner) => {
            let is_list_of_maps = |node: &Node| matches!(&node.content, Content::List(members) if members.first().is_some_and(is_map));
            let is_filled = inner.len() > 1 || inner.iter().any(|it| !it.value.is_null());
            let is_nested = |it: &MapEntry| may_be_record(&it.value) || is_list_of_maps(&it.value);
            is_filled && inner.iter().all(is_nested)
        }
        _ => false,
    };
    let is_id = |entry: &MapEntry| {
        id_keys.iter().any(|key| key.to_lowercase() == key_text(&entry.key).to_lowercase())
    };
    entries.is_empty()
        || entries.iter().all(|entry| may_be_record(&entry.value) && !is_id(entry))
            && !entries.iter().all(|entry| holds_records(&entry.value))
            // A lone `hosts:` is more likely a list that lost its members.
            && !matches!(entries, [only] if only.value.is_null())
}

fn is_map(node: &Node) -> bool {
    matches!(node.content, Content::Map(_))
}

fn may_be_record(node: &Node) -> bool {
    is_map(node) || node.is_null()
}

fn for_each_document(input: &[u8], visit: &mut dyn FnMut(Document) -> Result<()>) -> Result<()> {
    let text = text::decode(input).map_err(|invalid| {
        let line = invalid.line;
        anyhow!("line {line}: it is not valid UTF-8; add a line such as `encoding: windows-1252`")
    })?;
    let mut is_blank = true;
    for (lines_above, document) in split(&text) {
        let root = yaml::compose(document, 0).map_err(|error| {
            anyhow!("line {}, column {}: {}", lines_above + error.line, error.column, error.problem)
        })?;
        if !root.is_null() {
            is_blank = false;
            visit(Document { root, lines_above })?;
        }
    }
    ensure!(!is_blank, "it has only comments; for an inventory with no resources, write []");
    Ok(())
}

/// Splits a stream into documents, each with the number of lines above it. YAML allows no scalar to
/// contain a line that looks like a document's marker.
fn split(text: &str) -> Vec<(usize, &str)> {
    let (mut starts, mut offset, mut has_content) = (vec![(0, 0)], 0, false);
    for (index, line) in text.split_inclusive('\n').enumerate() {
        let is_marker = |marker: &str| {
            line.strip_prefix(marker)
                .is_some_and(|rest| rest.chars().take(1).all(char::is_whitespace))
        };
        if is_marker("---") && has_content {
            starts.push((index, offset));
        }
        offset += line.len();
        has_content |= !line.trim().is_empty() && !line.trim_start().starts_with(['#', '%']);
        if is_marker("...") {
            starts.push((index + 1, offset));
            has_content = false;
        }
    }
    let ends = starts.iter().skip(1).map(|&(_, start)| start).chain([text.len()]);
    starts.iter().zip(ends).map(|(&(lines, start), end)| (lines, &text[start..end])).collect()
}

fn key_text(key: &Node) -> &str {
    match &key.content {
        Content::Scalar(Value::String(text)) => text,
        _ => key.written.as_deref().unwrap_or_default(),
    }
}

fn write_json(node: &Node, out: &mut dyn Write) -> Result<()> {
    match &node.content {
        Content::List(members) => {
            out.write_all(b"[")?;
            for (index, member) in members.iter().enumerate() {
                out.write_all(if index == 0 { b"" } else { b"," })?;
                write_json(member, out)?;
            }
            out.write_all(b"]")?;
        }
        Content::Map(entries) => {
            out.write_all(b"{")?;
            for (index, entry) in entries.iter().enumerate() {
                out.write_all(if index == 0 { b"" } else { b"," })?;
                serde_json::to_writer(&mut *out, key_text(&entry.key))?;
                out.write_all(b":")?;
                write_json(&entry.value, out)?;
            }
            out.write_all(b"}")?;
        }
        Content::Scalar(Value::Null) => out.write_all(b"null")?,
        Content::Scalar(value) => match (value, key_text(node)) {
            (Value::Bool(flag), text) if text.eq_ignore_ascii_case(&flag.to_string()) => {
                write!(out, "{flag}")?
            }
            (Value::Number(_), text) if is_canonical(text) => out.write_all(text.as_bytes())?,
            (_, text) => serde_json::to_writer(out, text)?,
        },
    }
    Ok(())
}

/// Whether a number would be printed as it is written. Others, such as `007`, `1.10` and
/// `52:54:00:12:34:56`, are names and stay text.
fn is_canonical(number: &str) -> bool {
    let digits = number.strip_prefix('-').unwrap_or(number);
    let is_integer = !digits.starts_with('0') && digits.bytes().all(|byte| byte.is_ascii_digit());
    let is_float = |float: f64| {
        float.is_finite()
            && [format!("{float:?}"), yaml::scalar::float_text(float)].contains(&number.to_owned())
    };
    number == "0" || is_integer || number.parse().is_ok_and(is_float)
}
