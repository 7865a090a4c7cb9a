//! The `raw` output format, which is Python's notation, and `quiet`, which prints nothing.

use brine_wire::value::Value;

use super::txt::Txt;
use super::{Brackets, Layout};
use crate::{python, terminal};

pub(super) struct Raw;

impl Layout for Raw {
    fn document(&self, buf: &mut String, value: &Value) {
        buf.push_str(&terminal::sanitize_lines(&python::text(value)));
    }

    fn map_entry(&self, buf: &mut String, first: bool, key: &str, value: &Value) {
        Brackets::MAP.separate(buf, first);
        buf.extend([&python::repr(&key.into()), ": ", &python::repr(value)]);
    }

    fn list_text(&self, buf: &mut String, first: bool, text: &str) {
        Txt.list_text(buf, first, text);
    }

    fn end(&self, buf: &mut String, brackets: Brackets, empty: bool) {
        brackets.end(buf, empty);
    }

    fn inner_entry(&self, buf: &mut String, outer: &str, first: bool, key: &str, value: &Value) {
        if first {
            buf.extend(["{", &python::repr(&outer.into()), ": "]);
        }
        self.map_entry(buf, first, key, value);
    }

    fn end_inner(&self, buf: &mut String) {
        buf.push_str("}}");
    }
}

pub(super) struct Quiet;

impl Layout for Quiet {
    fn document(&self, _: &mut String, _: &Value) {}

    fn map_entry(&self, _: &mut String, _: bool, _: &str, _: &Value) {}

    fn list_text(&self, _: &mut String, _: bool, _: &str) {}

    fn inner_entry(&self, _: &mut String, _: &str, _: bool, _: &str, _: &Value) {}
}
