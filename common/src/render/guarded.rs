//! Renders an SLS file with variables that nobody vouches for.
//!
//! No printed text is ever read as YAML. A stand-in takes its place while the file is read, so the
//! shape of the data is the author's alone, and the caller decides where values may go back in.
//!
//! A stand-in is the largest kind of number. So YAML itself tells one that stands alone and
//! unquoted, which it reads as a number, from one that is part of a text.

use std::cell::Cell;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use brine_wire::Argument;
use brine_wire::limits::DEPTH;
use brine_wire::value::{Key, Map, Value};

use super::pipeline::Pipeline;
use crate::template::{
    self, APART_BYTES, Apart, Printed, RenderError, Scope, Templates, render_apart,
};
use crate::tree::{Tree, TreePath};
use crate::yaml::{self, Content, Node, YamlError};
use crate::{arguments, data};

/// A stand-in is a random marker, and the number of its print in so many hexadecimal digits.
const DIGITS: usize = 6;

/// How a print is shown where its value is not.
const BLANK: &str = "{{ }}";

pub struct Guarded {
    /// The file's data, with stand-ins.
    pub shape: Value,
    /// Stands for the content of the file and of all that it has included, wherever they are kept.
    pub digest: [u8; 32],
    marker: String,
    printed: Vec<Printed>,
    /// How much more may be filled in. Aliases can name a print many times.
    room: Cell<usize>,
}

impl Guarded {
    /// It starts no process, so `gpg` is refused.
    pub fn render(
        tree: &Arc<dyn Tree>,
        path: &TreePath,
        scope: impl Fn() -> Scope,
    ) -> Result<Self, RenderError> {
        let source = template::source(&**tree, path)
            .and_then(|source| source.context("there is no such file"))
            .map_err(|why| RenderError::new(path, why))?;
        let pipeline = Pipeline::of(&source).and_then(|it| {
            ensure!(!it.decrypts_text && !it.decrypts_data, "gpg cannot be used here");
            Ok(it)
        });
        let pipeline = pipeline.map_err(|why| RenderError::new(path, why).at(1, &**tree))?;
        let Apart { written, printed, digest } = match pipeline.jinja {
            true => render_apart(tree, path, &scope())?,
            false => {
                let mut apart = Apart::default();
                apart.digest.update(source.as_bytes());
                Apart { written: source, ..apart }
            }
        };
        let mut guarded = Self {
            shape: Value::Null,
            digest: digest.finalize().into(),
            marker: format!("0xf{:09x}", u64::from_le_bytes(brine_wire::random()) >> 28),
            printed,
            room: Cell::new(2 * APART_BYTES),
        };
        let text = guarded.with_stand_ins(&written, pipeline.shebang_bytes);
        guarded.shape = guarded.read(&text).map_err(|YamlError { line, column, problem }| {
            let before = guarded.written_before(&text, line, column) + pipeline.shebang_bytes;
            let rendered = Templates::new(tree.clone()).render(path, &scope()).ok();
            let origin = rendered.as_ref().filter(|_| pipeline.jinja);
            let origin = origin.and_then(|rendered| rendered.origin_of_written(before));
            let (file, line) = origin.unwrap_or((path.as_str(), line));
            let file = TreePath::new(file).unwrap_or_else(|_| path.clone());
            let problem = format!("bad YAML: {}", guarded.outline(&problem));
            RenderError::new(&file, problem).at(line, &**tree)
        })?;
        Ok(guarded)
    }

    /// Whether a text of the shape is all the author's.
    pub fn is_written(&self, text: &str) -> bool {
        !text.contains(&self.marker)
    }

    /// Whether any of a part of the shape was printed.
    pub fn has_prints(&self, part: &Value) -> bool {
        match part {
            Value::String(text) => !self.is_written(text),
            Value::Array(members) => members.iter().any(|member| self.has_prints(member)),
            Value::Object(entries) => {
                entries.iter().any(|(key, value)| !self.is_written(key) || self.has_prints(value))
            }
            other => self.whole_print(other).is_some(),
        }
    }

    /// A text of the shape with `{{ }}` for each print, so that it does not depend on their values.
    pub fn outline(&self, text: &str) -> String {
        self.pieces(text).map(|(text, print)| print.map_or(text, |_| BLANK)).collect()
    }

    /// A text of the shape with the prints put back, exactly as they were printed.
    pub fn text(&self, text: &str) -> Result<String> {
        self.pieces(text).map(|(text, _)| self.spend(text).map(|()| text)).collect()
    }

    /// A part of the shape with the prints put back. One that stands alone and unquoted gives the
    /// value that was printed, and any other its text.
    pub fn value(&self, part: &Value) -> Result<Value> {
        let value = self.fill(part)?;
        ensure!(data::depth(&value) <= DEPTH, "a value is nested deeper than {DEPTH} levels");
        Ok(value)
    }

    /// Reads a text of the shape as a command line's `name=value`, if its author wrote it as one.
    pub fn keyword(&self, word: &str) -> Result<Option<(String, Argument)>> {
        let keyword = arguments::parse("", &[word.to_owned()]).kwargs.pop();
        let Some((name, argument)) = keyword.filter(|(name, _)| self.is_written(name)) else {
            return Ok(None);
        };
        let argument = match &argument.typed {
            Some(typed) if self.is_written(typed) => argument,
            Some(typed) => self.value(&self.read(typed)?)?.into(),
            None => self.value(&argument.value)?.into(),
        };
        Ok(Some((name, argument)))
    }

    fn fill(&self, part: &Value) -> Result<Value> {
        if let Some(Printed { text, value, .. }) = self.whole_print(part) {
            self.spend(text)?;
            return Ok(value.clone().unwrap_or_else(|| text.as_str().into()));
        }
        Ok(match part {
            Value::String(text) => self.text(text)?.into(),
            Value::Array(members) => {
                members.iter().map(|it| self.fill(it)).collect::<Result<_>>()?
            }
            Value::Object(entries) => {
                let mut map = Map::new();
                for (key, value) in entries {
                    let filled = if key.is_text() { self.text(key)?.into() } else { key.clone() };
                    let earlier = map.insert(filled, self.fill(value)?);
                    ensure!(earlier.is_none(), "the key `{}` is repeated", self.outline(key));
                }
                map.into()
            }
            other => other.clone(),
        })
    }

    fn spend(&self, text: &str) -> Result<()> {
        let room = self.room.get().checked_sub(text.len());
        self.room.set(room.context("the values are larger than the limit of 32 MiB")?);
        Ok(())
    }

    fn with_stand_ins(&self, written: &str, start: usize) -> String {
        let (mut text, mut done) = (String::new(), start);
        for (number, Printed { at, .. }) in self.printed.iter().enumerate() {
            text += written.get(done..*at).unwrap_or_default();
            text += &format!("{}{number:0DIGITS$x}", self.marker);
            done = done.max(*at);
        }
        text + written.get(done..).unwrap_or_default()
    }

    fn read(&self, text: &str) -> Result<Value, YamlError> {
        yaml::compose(text, 0).map(|node| self.shape_of(&node))
    }

    /// A number that is more than a stand-in, such as `+{{ x }}`, is a text.
    fn shape_of(&self, node: &Node) -> Value {
        let spelling = |node: &Node| node.written.clone().filter(|text| !self.is_written(text));
        match &node.content {
            Content::List(members) => members.iter().map(|it| self.shape_of(it)).collect(),
            Content::Map(entries) => {
                let entries = entries.iter().map(|it| {
                    (
                        spelling(&it.key).map(Key::from).unwrap_or_else(|| it.name.clone()),
                        self.shape_of(&it.value),
                    )
                });
                entries.collect()
            }
            Content::Scalar(value) => match spelling(node) {
                Some(text) if text.len() > self.marker.len() + DIGITS => text.into(),
                _ => value.clone(),
            },
        }
    }

    fn whole_print(&self, part: &Value) -> Option<&Printed> {
        self.print(format!("{:#x}", part.as_u64()?).strip_prefix(&self.marker)?)
    }

    /// The print whose number begins this text.
    fn print(&self, text: &str) -> Option<&Printed> {
        self.printed.get(usize::from_str_radix(text.get(..DIGITS)?, 16).ok()?)
    }

    /// What a text of the shape consists of, each piece with its print if it is one.
    fn pieces<'a>(&'a self, text: &'a str) -> impl Iterator<Item = (&'a str, Option<&'a Printed>)> {
        let mut parts = text.split(self.marker.as_str());
        let first = parts.next().map(|text| (text, None));
        first.into_iter().chain(parts.flat_map(|part| match self.print(part) {
            Some(print) => [(print.text.as_str(), Some(print)), (&part[DIGITS..], None)],
            None => [("", None), (part, None)],
        }))
    }

    /// How many of the bytes before a place in the text the author wrote.
    fn written_before(&self, text: &str, line: usize, column: usize) -> usize {
        let before = &text[..template::offset(text, line, column)];
        self.pieces(before).filter(|(_, print)| print.is_none()).map(|(text, _)| text.len()).sum()
    }
}
