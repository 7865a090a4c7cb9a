//! Salt's default format: an indented outline, with keys in order.

use brine_wire::value::Value;

use super::{Layout, lines, pad, sorted};
use crate::{python, terminal};

pub(super) const CYAN: &str = "\x1b[0;36m";
pub(super) const GREEN: &str = "\x1b[0;32m";
pub(super) const YELLOW: &str = "\x1b[0;1;33m";
const PLAIN: &str = "\x1b[0;0m";

pub(super) struct Nested {
    pub(super) colour: bool,
}

impl Layout for Nested {
    fn document(&self, page: &mut String, value: &Value) {
        self.value(page, 0, "", value);
    }

    fn map_entry(&self, page: &mut String, _: bool, key: &str, value: &Value) {
        self.entry(page, 0, key, value);
    }

    fn list_text(&self, page: &mut String, _: bool, text: &str) {
        self.text(page, 0, "- ", text);
    }

    fn inner_entry(&self, page: &mut String, outer: &str, first: bool, key: &str, value: &Value) {
        if first {
            self.entry(page, 0, outer, &Value::Object(Default::default()));
        }
        self.entry(page, 4, key, value);
    }
}

impl Nested {
    pub(super) fn value(&self, page: &mut String, indent: usize, bullet: &str, value: &Value) {
        match value {
            Value::Null => self.line(page, indent, YELLOW, [bullet, "None", "\n"]),
            Value::Bool(true) => self.line(page, indent, YELLOW, [bullet, "True", "\n"]),
            Value::Bool(false) => self.line(page, indent, YELLOW, [bullet, "False", "\n"]),
            Value::Number(_) => {
                self.line(page, indent, YELLOW, [bullet, &python::repr(value), "\n"])
            }
            Value::String(text) => self.text(page, indent, bullet, text),
            Value::Array(members) => {
                for member in members {
                    let inner = if member.is_array() || member.is_object() {
                        self.line(page, indent, GREEN, ["", "|_", "\n"]);
                        indent + 2
                    } else {
                        indent
                    };
                    self.value(page, inner, "- ", member);
                }
            }
            Value::Object(entries) => {
                if indent > 0 {
                    self.line(page, indent, CYAN, ["", "----------", "\n"]);
                }
                for (key, value) in sorted(entries) {
                    self.entry(page, indent, key, value);
                }
            }
        }
    }

    pub(super) fn entry(&self, page: &mut String, indent: usize, key: &str, value: &Value) {
        self.line(page, indent, CYAN, ["", &terminal::neutralise(key), ":\n"]);
        self.value(page, indent + 4, "", value);
    }

    fn text(&self, page: &mut String, indent: usize, mut bullet: &str, text: &str) {
        if !text.is_empty() && terminal::is_plain_ascii(text) {
            return self.line(page, indent, GREEN, [bullet, text, "\n"]);
        }
        for line in lines(text) {
            self.line(page, indent, GREEN, [bullet, &terminal::neutralise_lines(line), "\n"]);
            bullet = &"  "[..bullet.len()];
        }
    }

    pub(super) fn line(
        &self,
        page: &mut String,
        indent: usize,
        colour: &str,
        [bullet, text, end]: [&str; 3],
    ) {
        pad(page, indent);
        if self.colour {
            page.extend([colour, bullet, text, PLAIN, end]);
        } else {
            page.extend([bullet, text, end]);
        }
    }
}
