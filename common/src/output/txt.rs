//! A format for `grep`: each line of an answer follows the id that gave it.

use brine_wire::value::Value;

use super::{Brackets, Layout, lines};
use crate::{python, terminal};

pub(super) struct Txt;

impl Layout for Txt {
    fn document(&self, page: &mut String, value: &Value) {
        match value {
            Value::Object(entries) => {
                entries.iter().for_each(|(key, value)| self.map_entry(page, false, key, value));
            }
            Value::String(text) => {
                lines(text).for_each(|line| page.extend([&terminal::neutralise_lines(line), "\n"]));
            }
            other => page.push_str(&python::repr(other)),
        }
    }

    fn map_entry(&self, page: &mut String, _: bool, key: &str, value: &Value) {
        let key = terminal::neutralise(key);
        let mut put = |line: &str| page.extend([&*key, ": ", line, "\n"]);
        match value {
            Value::String(text) => {
                lines(text).for_each(|line| put(&terminal::neutralise_lines(line)))
            }
            other => put(&python::repr(other)),
        }
    }

    fn list_text(&self, page: &mut String, first: bool, text: &str) {
        Brackets::LIST.separate(page, first);
        if terminal::is_plain_ascii(text) && !text.contains(['\'', '\\']) {
            page.extend(["'", text, "'"]);
        } else {
            page.push_str(&python::repr(&text.into()));
        }
    }

    fn end(&self, page: &mut String, brackets: Brackets, empty: bool) {
        if brackets == Brackets::LIST {
            brackets.end(page, empty);
        }
    }

    fn inner_entry(&self, page: &mut String, outer: &str, first: bool, key: &str, value: &Value) {
        if first {
            page.extend([&terminal::neutralise(outer), ": "]);
        }
        Brackets::MAP.separate(page, first);
        page.extend([&python::repr(&key.into()), ": ", &python::repr(value)]);
    }

    fn end_inner(&self, page: &mut String) {
        Brackets::MAP.end(page, false);
    }
}
