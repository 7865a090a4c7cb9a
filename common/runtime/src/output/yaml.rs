//! YAML laid out as libyaml does it for Salt, with keys in order.

use std::fmt::Write;

use brine_wire::value::{Key, Map, Value};

use super::yaml_string::{self, Position};
use super::{Brackets, Layout, pad};
use crate::yaml::scalar::float_text;

/// A longer key must be marked with `?`.
const SIMPLE_KEY_BYTES: usize = 128;

pub(super) struct Yaml {
    /// `None` puts everything on one line, in brackets.
    step: Option<usize>,
}

impl Layout for Yaml {
    fn document(&self, buf: &mut String, value: &Value) {
        match self.step {
            Some(step) => Block { buf, step }.value(0, step, value),
            None => flow(buf, value),
        }
    }

    fn map_entry(&self, buf: &mut String, first: bool, key: &str, value: &Value) {
        let key = &key.into();
        match self.step {
            Some(step) => Block { buf, step }.entry(0, first, key, value),
            None => flow_entry(buf, first, key, value),
        }
    }

    fn list_text(&self, buf: &mut String, first: bool, text: &str) {
        let Some(step) = self.step else {
            Brackets::LIST.separate(buf, first);
            return yaml_string::write(buf, text, Position::Flow);
        };
        buf.push_str(if first { "- " } else { "\n- " });
        yaml_string::write(buf, text, Position::Value { indent: step });
    }

    fn end(&self, buf: &mut String, brackets: Brackets, empty: bool) {
        if empty || self.step.is_none() {
            brackets.end(buf, empty);
        }
    }

    fn inner_entry(&self, buf: &mut String, outer: &str, first: bool, key: &str, value: &Value) {
        if first {
            buf.push_str(if self.step.is_some() { "" } else { "{" });
            yaml_string::write(buf, outer, Position::Key);
            buf.push_str(if self.step.is_some() { ":" } else { ": " });
        }
        let key = &key.into();
        match self.step {
            Some(step) => Block { buf, step }.entry(step, false, key, value),
            None => flow_entry(buf, first, key, value),
        }
    }

    fn end_inner(&self, buf: &mut String) {
        buf.push_str(if self.step.is_some() { "" } else { "}}" });
    }
}

impl Yaml {
    pub(super) fn new(indent: Option<i8>) -> Self {
        let step = usize::try_from(indent.unwrap_or(2)).ok();
        Self { step: step.map(|step| if (2..=9).contains(&step) { step } else { 2 }) }
    }
}

/// Writes block style. A block's first entry continues the current line, and each later entry
/// starts a new one.
struct Block<'a> {
    buf: &'a mut String,
    step: usize,
}

impl Block<'_> {
    /// Indents a block by `indent`, and a string's continuation lines by `text_indent`.
    fn value(&mut self, indent: usize, text_indent: usize, value: &Value) {
        match value {
            Value::Array(members) if !members.is_empty() => {
                for (index, member) in members.iter().enumerate() {
                    if index > 0 {
                        self.new_line(indent);
                    }
                    self.marked(indent, '-', member);
                }
            }
            Value::Object(entries) if !entries.is_empty() => {
                for (index, (key, value)) in sorted(entries).into_iter().enumerate() {
                    self.entry(indent, index == 0, key, value);
                }
            }
            Value::String(text) => {
                yaml_string::write(self.buf, text, Position::Value { indent: text_indent });
            }
            _ => flow(self.buf, value),
        }
    }

    fn entry(&mut self, indent: usize, first: bool, key: &Key, value: &Value) {
        if !first {
            self.new_line(indent);
        }
        if !is_simple(key) {
            self.marked(indent, '?', &key.to_value());
            self.new_line(indent);
            return self.marked(indent, ':', value);
        }
        write_key(self.buf, key, Position::Key);
        self.buf.push(':');
        let inner = if value.is_array() { indent } else { indent + self.step };
        if is_block(value) {
            self.new_line(inner)
        } else {
            self.buf.push(' ')
        }
        self.value(inner, inner, value);
    }

    fn marked(&mut self, indent: usize, mark: char, value: &Value) {
        self.buf.push(mark);
        pad(self.buf, if is_block(value) { self.step - 1 } else { 1 });
        self.value(indent + self.step, indent + self.step, value);
    }

    fn new_line(&mut self, indent: usize) {
        self.buf.push('\n');
        pad(self.buf, indent);
    }
}

/// As in Salt, keys of mixed types are not sorted.
fn sorted(entries: &Map) -> Vec<(&Key, &Value)> {
    let is_number = |key: &Key| !key.is_text() && key.to_value().is_number();
    match entries.keys().all(Key::is_text) || entries.keys().all(is_number) {
        true => super::sorted(entries),
        false => entries.iter().collect(),
    }
}

fn is_block(value: &Value) -> bool {
    match value {
        Value::Array(members) => !members.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => false,
    }
}

fn is_simple(key: &str) -> bool {
    key.len() <= SIMPLE_KEY_BYTES && !key.contains(['\n', '\r', '\u{85}', '\u{2028}', '\u{2029}'])
}

fn flow(buf: &mut String, value: &Value) {
    match value {
        Value::String(text) => yaml_string::write(buf, text, Position::Flow),
        Value::Array(members) => {
            for (index, member) in members.iter().enumerate() {
                Brackets::LIST.separate(buf, index == 0);
                flow(buf, member);
            }
            Brackets::LIST.end(buf, members.is_empty());
        }
        Value::Object(entries) => {
            for (index, (key, value)) in sorted(entries).into_iter().enumerate() {
                flow_entry(buf, index == 0, key, value);
            }
            Brackets::MAP.end(buf, entries.is_empty());
        }
        Value::Number(number) if number.is_f64() => buf.push_str(&float_text(number.as_f64())),
        _ => _ = write!(buf, "{value}"),
    }
}

fn flow_entry(buf: &mut String, first: bool, key: &Key, value: &Value) {
    Brackets::MAP.separate(buf, first);
    if !is_simple(key) {
        buf.push_str("? ");
    }
    write_key(buf, key, Position::Flow);
    buf.push_str(": ");
    flow(buf, value);
}

fn write_key(buf: &mut String, key: &Key, place: Position) {
    if key.is_text() { yaml_string::write(buf, key, place) } else { flow(buf, &key.to_value()) }
}
