//! The `txt` output format, for `grep`: each line of a return is prefixed with its target's id.

use brine_wire::value::Value;

use super::{Brackets, Layout, lines};
use crate::{python, terminal};

pub(super) struct Txt;

impl Layout for Txt {
    fn document(&self, buf: &mut String, value: &Value) {
        match value {
            Value::Object(entries) => {
                entries.iter().for_each(|(key, value)| self.map_entry(buf, false, key, value));
            }
            Value::String(text) => {
                lines(text).for_each(|line| buf.extend([&terminal::sanitize_lines(line), "\n"]));
            }
            other => buf.push_str(&python::repr(other)),
        }
    }

    fn map_entry(&self, buf: &mut String, _: bool, key: &str, value: &Value) {
        let key = terminal::sanitize(key);
        let mut put = |line: &str| buf.extend([&*key, ": ", line, "\n"]);
        match value {
            Value::String(text) => {
                lines(text).for_each(|line| put(&terminal::sanitize_lines(line)))
            }
            other => put(&python::repr(other)),
        }
    }

    fn list_text(&self, buf: &mut String, first: bool, text: &str) {
        Brackets::LIST.separate(buf, first);
        if terminal::is_plain_ascii(text) && !text.contains(['\'', '\\']) {
            buf.extend(["'", text, "'"]);
        } else {
            buf.push_str(&python::repr(&text.into()));
        }
    }

    fn end(&self, buf: &mut String, brackets: Brackets, empty: bool) {
        if brackets == Brackets::LIST {
            brackets.end(buf, empty);
        }
    }

    fn inner_entry(&self, buf: &mut String, outer: &str, first: bool, key: &str, value: &Value) {
        if first {
            buf.extend([&terminal::sanitize(outer), ": "]);
        }
        Brackets::MAP.separate(buf, first);
        buf.extend([&python::repr(&key.into()), ": ", &python::repr(value)]);
    }

    fn end_inner(&self, buf: &mut String) {
        Brackets::MAP.end(buf, false);
    }
}
