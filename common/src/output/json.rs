//! JSON as Python writes it, with escapes also for what could drive a terminal.

use std::fmt::Write;

use brine_wire::value::Value;

use super::{Brackets, Layout, pad};
use crate::{python, terminal};

pub(super) struct Json {
    /// `None` puts everything on one line.
    step: Option<usize>,
}

impl Layout for Json {
    fn document(&self, page: &mut String, value: &Value) {
        self.value(page, 0, value);
    }

    fn map_entry(&self, page: &mut String, first: bool, key: &str, value: &Value) {
        self.entry(page, 0, first, key, value);
    }

    fn list_text(&self, page: &mut String, first: bool, text: &str) {
        self.separate(page, 0, Brackets::LIST, first);
        string(page, text);
    }

    fn end(&self, page: &mut String, brackets: Brackets, empty: bool) {
        self.close(page, 0, brackets, empty);
    }

    fn inner_entry(&self, page: &mut String, outer: &str, first: bool, key: &str, value: &Value) {
        if first {
            self.key(page, 0, true, outer);
        }
        self.entry(page, 1, first, key, value);
    }

    fn end_inner(&self, page: &mut String) {
        self.close(page, 1, Brackets::MAP, false);
        self.close(page, 0, Brackets::MAP, false);
    }
}

impl Json {
    pub(super) fn new(indent: Option<i8>) -> Self {
        Self { step: usize::try_from(indent.unwrap_or(4)).ok() }
    }

    fn value(&self, page: &mut String, depth: usize, value: &Value) {
        match value {
            Value::String(text) => string(page, text),
            Value::Array(members) => {
                for (index, member) in members.iter().enumerate() {
                    self.separate(page, depth, Brackets::LIST, index == 0);
                    self.value(page, depth + 1, member);
                }
                self.close(page, depth, Brackets::LIST, members.is_empty());
            }
            Value::Object(entries) => {
                for (index, (key, value)) in entries.iter().enumerate() {
                    self.entry(page, depth, index == 0, key, value);
                }
                self.close(page, depth, Brackets::MAP, entries.is_empty());
            }
            _ if value.is_f64() && value.is_plain() => page.push_str(&python::repr(value)),
            _ => _ = write!(page, "{value}"),
        }
    }

    fn entry(&self, page: &mut String, depth: usize, first: bool, key: &str, value: &Value) {
        self.key(page, depth, first, key);
        self.value(page, depth + 1, value);
    }

    fn key(&self, page: &mut String, depth: usize, first: bool, key: &str) {
        self.separate(page, depth, Brackets::MAP, first);
        string(page, key);
        page.push_str(": ");
    }

    fn separate(&self, page: &mut String, depth: usize, brackets: Brackets, first: bool) {
        let Some(step) = self.step else { return brackets.separate(page, first) };
        page.push(if first { brackets.open } else { ',' });
        page.push('\n');
        pad(page, (depth + 1) * step);
    }

    fn close(&self, page: &mut String, depth: usize, brackets: Brackets, empty: bool) {
        if let Some(step) = self.step.filter(|_| !empty) {
            page.push('\n');
            pad(page, depth * step);
        }
        brackets.end(page, empty);
    }
}

fn string(page: &mut String, text: &str) {
    if terminal::is_plain_ascii(text) && !text.contains(['"', '\\']) {
        return page.extend(["\"", text, "\""]);
    }
    page.push('"');
    for c in text.chars() {
        match c {
            '"' | '\\' => page.extend(['\\', c]),
            '\n' => page.push_str("\\n"),
            '\r' => page.push_str("\\r"),
            '\t' => page.push_str("\\t"),
            '\x08' => page.push_str("\\b"),
            '\x0c' => page.push_str("\\f"),
            _ if terminal::is_hazard(c) => _ = write!(page, "\\u{:04x}", u32::from(c)),
            _ => page.push(c),
        }
    }
    page.push('"');
}
