//! The `table` output format: an outline of maps, with each list as a table.

use std::cell::RefCell;
use std::collections::BTreeSet;

use brine_wire::value::Value;

use super::nested::Nested;
use super::{Brackets, Layout, lines, pad, sorted};
use crate::python;
use crate::terminal::sanitize;

/// A cell is wrapped at a space to stay under this width.
const CELL_WIDTH: usize = 50;

#[derive(Default)]
pub(super) struct Table {
    /// The members of a streamed list. Its width is not known before its end.
    members: RefCell<Vec<Value>>,
}

impl Layout for Table {
    fn document(&self, buf: &mut String, value: &Value) {
        match value {
            Value::Array(members) => write_table(buf, 4, members),
            other => write_value(buf, 0, other),
        }
    }

    fn map_entry(&self, buf: &mut String, _: bool, key: &str, value: &Value) {
        write_entry(buf, 0, key, value);
    }

    fn list_text(&self, _: &mut String, _: bool, text: &str) {
        self.members.borrow_mut().push(text.into());
    }

    fn end(&self, buf: &mut String, _: Brackets, _: bool) {
        write_table(buf, 4, &self.members.take());
    }

    fn inner_entry(&self, buf: &mut String, outer: &str, first: bool, key: &str, value: &Value) {
        if first {
            write_entry(buf, 0, outer, &Value::Array(Vec::new()));
        }
        write_entry(buf, 4, key, value);
    }
}

fn write_value(buf: &mut String, indent: usize, value: &Value) {
    match value {
        Value::Array(members) => write_table(buf, indent, members),
        Value::Object(entries) => {
            for (key, value) in sorted(entries) {
                write_entry(buf, indent, key, value);
            }
        }
        scalar => Nested { colour: false }.value(buf, indent, "", scalar),
    }
}

fn write_entry(buf: &mut String, indent: usize, key: &str, value: &Value) {
    write_line(buf, indent, &format!("{}:", sanitize(key)));
    write_line(buf, indent, "----------");
    write_value(buf, indent + 4, value);
}

fn write_line(buf: &mut String, indent: usize, text: &str) {
    pad(buf, indent);
    buf.extend([text, "\n"]);
}

fn write_table(buf: &mut String, indent: usize, members: &[Value]) {
    let wrapped = |row: Vec<String>| Vec::from_iter(row.iter().map(|cell| wrap(cell)));
    let rows = Vec::from_iter(rows_of(members).into_iter().map(wrapped));
    let width_of = |column: usize| {
        let texts = rows.iter().filter_map(|row| row.get(column)).flatten();
        texts.map(|text| text.chars().count()).max().unwrap_or(0)
    };
    let widths = Vec::from_iter((0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width_of));
    if widths.is_empty() {
        return;
    }
    let rule = "-".repeat(widths.iter().map(|width| width + 3).sum::<usize>() + 1);
    write_line(buf, indent, &rule);
    for row in &rows {
        for line in 0..row.iter().map(Vec::len).max().unwrap_or(0).max(1) {
            let cells = widths.iter().enumerate().map(|(column, &width)| {
                let text = row.get(column).and_then(|cell| cell.get(line));
                centre(text.map_or("", String::as_str), width)
            });
            write_line(buf, indent, &format!("| {} |", Vec::from_iter(cells).join(" | ")));
        }
        write_line(buf, indent, &rule);
    }
}

/// The cells of each row. A list of maps gets a heading, and a column for every key.
fn rows_of(members: &[Value]) -> Vec<Vec<String>> {
    let Some(maps) = members.iter().map(Value::as_object).collect::<Option<Vec<_>>>() else {
        let cells = |member: &Value| match member {
            Value::Array(cells) => cells.iter().map(python::text).collect(),
            other => vec![python::text(other)],
        };
        return members.iter().map(cells).collect();
    };
    let keys = BTreeSet::from_iter(maps.iter().flat_map(|map| map.keys()).map(|key| key.as_str()));
    let mut rows = vec![Vec::from_iter(keys.iter().map(|key| heading(key)))];
    for map in maps {
        let cell = |key: &&str| map.get(key).map(python::text).unwrap_or_default();
        rows.push(keys.iter().map(cell).collect());
    }
    rows
}

/// `mac_address` becomes `Mac Address`.
fn heading(key: &str) -> String {
    let (mut heading, mut is_in_word) = (String::new(), false);
    for c in key.replace('_', " ").chars() {
        match std::mem::replace(&mut is_in_word, c.is_alphabetic()) {
            true => heading.extend(c.to_lowercase()),
            false => heading.extend(c.to_uppercase()),
        }
    }
    heading
}

/// The lines of a cell. Unlike `terminal::wrap`, this keeps runs of spaces.
fn wrap(cell: &str) -> Vec<String> {
    let mut wrapped = Vec::<String>::new();
    for line in lines(cell) {
        for (index, word) in sanitize(line).split(' ').enumerate() {
            let fits = |last: &str| last.chars().count() + word.chars().count() < CELL_WIDTH;
            match wrapped.last_mut() {
                Some(last) if index > 0 && fits(last) => last.extend([" ", word]),
                _ => wrapped.push(word.into()),
            }
        }
    }
    wrapped
}

/// Python's `str.center`, which puts an odd space on the left if the width is odd.
fn centre(text: &str, width: usize) -> String {
    let spaces = width - text.chars().count();
    let left = spaces / 2 + (spaces & width & 1);
    format!("{}{text}{}", " ".repeat(left), " ".repeat(spaces - left))
}
