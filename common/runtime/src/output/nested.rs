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
    fn document(&self, buf: &mut String, value: &Value) {
        self.value(buf, 0, "", value);
    }

    fn map_entry(&self, buf: &mut String, _: bool, key: &str, value: &Value) {
        self.entry(buf, 0, key, value);
    }

    fn list_text(&self, buf: &mut String, _: bool, text: &str) {
        self.text(buf, 0, "- ", text);
    }

    fn inner_entry(&self, buf: &mut String, outer: &str, first: bool, key: &str, value: &Value) {
        if first {
            self.entry(buf, 0, outer, &Value::Object(Default::default()));
        }
        self.entry(buf, 4, key, value);
    }
}

impl Nested {
    pub(super) fn value(&self, buf: &mut String, indent: usize, bullet: &str, value: &Value) {
        match value {
            Value::Null => self.line(buf, indent, YELLOW, [bullet, "None", "\n"]),
            Value::Bool(true) => self.line(buf, indent, YELLOW, [bullet, "True", "\n"]),
            Value::Bool(false) => self.line(buf, indent, YELLOW, [bullet, "False", "\n"]),
            Value::Number(_) => {
                self.line(buf, indent, YELLOW, [bullet, &python::repr(value), "\n"])
            }
            Value::String(text) => self.text(buf, indent, bullet, text),
            Value::Array(members) => {
                for member in members {
                    let inner = if member.is_array() || member.is_object() {
                        self.line(buf, indent, GREEN, ["", "|_", "\n"]);
                        indent + 2
                    } else {
                        indent
                    };
                    self.value(buf, inner, "- ", member);
                }
            }
            Value::Object(entries) => {
                if indent > 0 {
                    self.line(buf, indent, CYAN, ["", "----------", "\n"]);
                }
                for (key, value) in sorted(entries) {
                    self.entry(buf, indent, key, value);
                }
            }
        }
    }

    pub(super) fn entry(&self, buf: &mut String, indent: usize, key: &str, value: &Value) {
        self.line(buf, indent, CYAN, ["", &terminal::sanitize(key), ":\n"]);
        self.value(buf, indent + 4, "", value);
    }

    fn text(&self, buf: &mut String, indent: usize, mut bullet: &str, text: &str) {
        if !text.is_empty() && terminal::is_plain_ascii(text) {
            return self.line(buf, indent, GREEN, [bullet, text, "\n"]);
        }
        for line in lines(text) {
            self.line(buf, indent, GREEN, [bullet, &terminal::sanitize_lines(line), "\n"]);
            bullet = &"  "[..bullet.len()];
        }
    }

    pub(super) fn line(
        &self,
        buf: &mut String,
        indent: usize,
        colour: &str,
        [bullet, text, end]: [&str; 3],
    ) {
        pad(buf, indent);
        if self.colour {
            buf.extend([colour, bullet, text, PLAIN, end]);
        } else {
            buf.extend([bullet, text, end]);
        }
    }
}
