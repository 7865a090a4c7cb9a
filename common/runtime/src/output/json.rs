//! JSON as Python writes it, with terminal control characters escaped too.

use std::fmt::Write;

use brine_wire::value::Value;

use super::{Brackets, Layout, pad};
use crate::{python, terminal};

pub(super) struct Json {
    /// `None` puts everything on one line.
    step: Option<usize>,
}

impl Layout for Json {
    fn document(&self, buf: &mut String, value: &Value) {
        self.value(buf, 0, value);
    }

    fn map_entry(&self, buf: &mut String, first: bool, key: &str, value: &Value) {
        self.entry(buf, 0, first, key, value);
    }

    fn list_text(&self, buf: &mut String, first: bool, text: &str) {
        self.separate(buf, 0, Brackets::LIST, first);
        string(buf, text);
    }

    fn end(&self, buf: &mut String, brackets: Brackets, empty: bool) {
        self.close(buf, 0, brackets, empty);
    }

    fn inner_entry(&self, buf: &mut String, outer: &str, first: bool, key: &str, value: &Value) {
        if first {
            self.key(buf, 0, true, outer);
        }
        self.entry(buf, 1, first, key, value);
    }

    fn end_inner(&self, buf: &mut String) {
        self.close(buf, 1, Brackets::MAP, false);
        self.close(buf, 0, Brackets::MAP, false);
    }
}

impl Json {
    pub(super) fn new(indent: Option<i8>) -> Self {
        Self { step: usize::try_from(indent.unwrap_or(4)).ok() }
    }

    fn value(&self, buf: &mut String, depth: usize, value: &Value) {
        match value {
            Value::String(text) => string(buf, text),
            Value::Array(members) => {
                for (index, member) in members.iter().enumerate() {
                    self.separate(buf, depth, Brackets::LIST, index == 0);
                    self.value(buf, depth + 1, member);
                }
                self.close(buf, depth, Brackets::LIST, members.is_empty());
            }
            Value::Object(entries) => {
                for (index, (key, value)) in entries.iter().enumerate() {
                    self.entry(buf, depth, index == 0, key, value);
                }
                self.close(buf, depth, Brackets::MAP, entries.is_empty());
            }
            _ if value.is_f64() && value.is_plain() => buf.push_str(&python::repr(value)),
            _ => _ = write!(buf, "{value}"),
        }
    }

    fn entry(&self, buf: &mut String, depth: usize, first: bool, key: &str, value: &Value) {
        self.key(buf, depth, first, key);
        self.value(buf, depth + 1, value);
    }

    fn key(&self, buf: &mut String, depth: usize, first: bool, key: &str) {
        self.separate(buf, depth, Brackets::MAP, first);
        string(buf, key);
        buf.push_str(": ");
    }

    fn separate(&self, buf: &mut String, depth: usize, brackets: Brackets, first: bool) {
        let Some(step) = self.step else { return brackets.separate(buf, first) };
        buf.push(if first { brackets.open } else { ',' });
        buf.push('\n');
        pad(buf, (depth + 1) * step);
    }

    fn close(&self, buf: &mut String, depth: usize, brackets: Brackets, empty: bool) {
        if let Some(step) = self.step.filter(|_| !empty) {
            buf.push('\n');
            pad(buf, depth * step);
        }
        brackets.end(buf, empty);
    }
}

fn string(buf: &mut String, text: &str) {
    if terminal::is_plain_ascii(text) && !text.contains(['"', '\\']) {
        return buf.extend(["\"", text, "\""]);
    }
    buf.push('"');
    for c in text.chars() {
        match c {
            '"' | '\\' => buf.extend(['\\', c]),
            '\n' => buf.push_str("\\n"),
            '\r' => buf.push_str("\\r"),
            '\t' => buf.push_str("\\t"),
            '\x08' => buf.push_str("\\b"),
            '\x0c' => buf.push_str("\\f"),
            _ if terminal::is_unsafe_char(c) => _ = write!(buf, "\\u{:04x}", u32::from(c)),
            _ => buf.push(c),
        }
    }
    buf.push('"');
}
