//! YAML laid out as libyaml does it for Salt, with keys in order.

use std::fmt::Write;

use brine_wire::value::{Key, Map, Value};

use super::yaml_string::{self, Place};
use super::{Brackets, Layout, pad};
use crate::yaml::scalar::float_text;

/// A longer key must be marked with `?`.
const SIMPLE_KEY_BYTES: usize = 128;

pub(super) struct Yaml {
    /// `None` puts everything on one line, in brackets.
    step: Option<usize>,
}

impl Layout for Yaml {
    fn document(&self, page: &mut String, value: &Value) {
        match self.step {
            Some(step) => Block { page, step }.value(0, step, value),
            None => flow(page, value),
        }
    }

    fn map_entry(&self, page: &mut String, first: bool, key: &str, value: &Value) {
        let key = &key.into();
        match self.step {
            Some(step) => Block { page, step }.entry(0, first, key, value),
            None => flow_entry(page, first, key, value),
        }
    }

    fn list_text(&self, page: &mut String, first: bool, text: &str) {
        let Some(step) = self.step else {
            Brackets::LIST.separate(page, first);
            return yaml_string::write(page, text, Place::Flow);
        };
        page.push_str(if first { "- " } else { "\n- " });
        yaml_string::write(page, text, Place::Value { indent: step });
    }

    fn end(&self, page: &mut String, brackets: Brackets, empty: bool) {
        if empty || self.step.is_none() {
            brackets.end(page, empty);
        }
    }

    fn inner_entry(&self, page: &mut String, outer: &str, first: bool, key: &str, value: &Value) {
        if first {
            page.push_str(if self.step.is_some() { "" } else { "{" });
            yaml_string::write(page, outer, Place::Key);
            page.push_str(if self.step.is_some() { ":" } else { ": " });
        }
        let key = &key.into();
        match self.step {
            Some(step) => Block { page, step }.entry(step, false, key, value),
            None => flow_entry(page, first, key, value),
        }
    }

    fn end_inner(&self, page: &mut String) {
        page.push_str(if self.step.is_some() { "" } else { "}}" });
    }
}

impl Yaml {
    pub(super) fn new(indent: Option<i8>) -> Self {
        let step = usize::try_from(indent.unwrap_or(2)).ok();
        Self { step: step.map(|step| if (2..=9).contains(&step) { step } else { 2 }) }
    }
}

/// Writes the block style. The first entry or member of a block goes where the page ends, and each
/// of the others starts a line.
struct Block<'a> {
    page: &'a mut String,
    step: usize,
}

impl Block<'_> {
    /// A block lies at `indent`, and the later lines of a string at `text_indent`.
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
                yaml_string::write(self.page, text, Place::Value { indent: text_indent });
            }
            _ => flow(self.page, value),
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
        write_key(self.page, key, Place::Key);
        self.page.push(':');
        let inner = if value.is_array() { indent } else { indent + self.step };
        if is_block(value) {
            self.new_line(inner)
        } else {
            self.page.push(' ')
        }
        self.value(inner, inner, value);
    }

    fn marked(&mut self, indent: usize, mark: char, value: &Value) {
        self.page.push(mark);
        pad(self.page, if is_block(value) { self.step - 1 } else { 1 });
        self.value(indent + self.step, indent + self.step, value);
    }

    fn new_line(&mut self, indent: usize) {
        self.page.push('\n');
        pad(self.page, indent);
    }
}

/// As in Salt, keys of several kinds stay in their order.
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

fn flow(page: &mut String, value: &Value) {
    match value {
        Value::String(text) => yaml_string::write(page, text, Place::Flow),
        Value::Array(members) => {
            for (index, member) in members.iter().enumerate() {
                Brackets::LIST.separate(page, index == 0);
                flow(page, member);
            }
            Brackets::LIST.end(page, members.is_empty());
        }
        Value::Object(entries) => {
            for (index, (key, value)) in sorted(entries).into_iter().enumerate() {
                flow_entry(page, index == 0, key, value);
            }
            Brackets::MAP.end(page, entries.is_empty());
        }
        Value::Number(number) if number.is_f64() => page.push_str(&float_text(number.as_f64())),
        _ => _ = write!(page, "{value}"),
    }
}

fn flow_entry(page: &mut String, first: bool, key: &Key, value: &Value) {
    Brackets::MAP.separate(page, first);
    if !is_simple(key) {
        page.push_str("? ");
    }
    write_key(page, key, Place::Flow);
    page.push_str(": ");
    flow(page, value);
}

fn write_key(page: &mut String, key: &Key, place: Place) {
    if key.is_text() { yaml_string::write(page, key, place) } else { flow(page, &key.to_value()) }
}
