//! Renders an SLS file with untrusted variables.
//!
//! The output of a `{{ }}` expression (a *print*) is never parsed as YAML. A placeholder replaces
//! it during parsing, so only the author controls the structure of the data, and the caller decides
//! where values are substituted.
//!
//! A placeholder is a 64-bit hexadecimal number. YAML therefore parses one that stands alone and
//! unquoted as a number, which distinguishes it from one inside a string.

use std::cell::Cell;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use brine_runtime::arguments;
use brine_runtime::yaml::{self, Content, Node, YamlError};
use brine_wire::Argument;
use brine_wire::limits::DEPTH;
use brine_wire::value::{Key, Map, Value};

use crate::pipeline::Pipeline;
use crate::template::{
    self, Printed, RenderError, SPLIT_BYTES, Scope, SplitOutput, Templates, render_split,
};
use crate::tree::{Tree, TreePath};

/// A placeholder is a random marker, then the print's index in this many hexadecimal digits.
const DIGITS: usize = 6;

/// Shown in place of a print's value.
const BLANK: &str = "{{ }}";

pub struct Guarded {
    /// The file's data, with placeholders.
    pub shape: Value,
    /// A hash of the content of the file and its includes, independent of their paths.
    pub digest: [u8; 32],
    marker: String,
    printed: Vec<Printed>,
    /// How many more bytes may be substituted. YAML aliases can repeat a print many times.
    bytes_left: Cell<usize>,
}

impl Guarded {
    /// Renders a file. Never starts a process, so the `gpg` renderer is refused.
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
            ensure!(!it.python, "the renderer `py` is not supported here");
            Ok(it)
        });
        let pipeline = pipeline.map_err(|why| RenderError::new(path, why).at(1, &**tree))?;
        let SplitOutput { written, printed, digest } = match pipeline.jinja {
            true => render_split(tree, path, &scope())?,
            false => {
                let mut split = SplitOutput::default();
                split.digest.update(source.as_bytes());
                SplitOutput { written: source, ..split }
            }
        };
        let mut guarded = Self {
            shape: Value::Null,
            digest: digest.finalize().into(),
            marker: format!("0xf{:09x}", u64::from_le_bytes(brine_wire::random()) >> 28),
            printed,
            bytes_left: Cell::new(2 * SPLIT_BYTES),
        };
        let text = guarded.with_placeholders(&written, pipeline.shebang_bytes);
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

    /// Whether a string from `shape` contains no placeholder.
    pub fn is_literal(&self, text: &str) -> bool {
        !text.contains(&self.marker)
    }

    /// Whether a part of `shape` contains a placeholder.
    pub fn has_prints(&self, part: &Value) -> bool {
        match part {
            Value::String(text) => !self.is_literal(text),
            Value::Array(members) => members.iter().any(|member| self.has_prints(member)),
            Value::Object(entries) => {
                entries.iter().any(|(key, value)| !self.is_literal(key) || self.has_prints(value))
            }
            other => self.whole_print(other).is_some(),
        }
    }

    /// Replaces each placeholder in a string with `{{ }}`, so that the result does not depend on
    /// the values.
    pub fn outline(&self, text: &str) -> String {
        self.pieces(text).map(|(text, print)| print.map_or(text, |_| BLANK)).collect()
    }

    /// Replaces each placeholder in a string with the exact text that was printed.
    pub fn text(&self, text: &str) -> Result<String> {
        self.pieces(text).map(|(text, _)| self.spend(text).map(|()| text)).collect()
    }

    /// Splits a string from `shape` into pieces of text, each with whether it was printed.
    pub fn split<'a>(&'a self, text: &'a str) -> Result<Vec<(&'a str, bool)>> {
        let pieces = self.pieces(text);
        pieces.map(|(text, print)| self.spend(text).map(|()| (text, print.is_some()))).collect()
    }

    /// Substitutes the placeholders in a part of `shape`. One that stands alone and unquoted
    /// becomes the printed value, and any other its text.
    pub fn value(&self, part: &Value) -> Result<Value> {
        let value = self.fill(part)?;
        ensure!(value.depth() <= DEPTH, "a value is nested deeper than {DEPTH} levels");
        Ok(value)
    }

    /// Parses a string from `shape` as `name=value`, if the author wrote the name literally.
    pub fn keyword(&self, word: &str) -> Result<Option<(String, Argument)>> {
        let keyword = arguments::parse("", &[word.to_owned()]).kwargs.pop();
        let Some((name, argument)) = keyword.filter(|(name, _)| self.is_literal(name)) else {
            return Ok(None);
        };
        let argument = match &argument.typed {
            Some(typed) if self.is_literal(typed) => argument,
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
        let room = self.bytes_left.get().checked_sub(text.len());
        self.bytes_left.set(room.context("the values are larger than the limit of 32 MiB")?);
        Ok(())
    }

    fn with_placeholders(&self, written: &str, start: usize) -> String {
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

    /// A number that contains more than a placeholder, such as `+{{ x }}`, becomes a string.
    fn shape_of(&self, node: &Node) -> Value {
        let spelling = |node: &Node| node.written.clone().filter(|text| !self.is_literal(text));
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

    /// The print whose index starts `text`.
    fn print(&self, text: &str) -> Option<&Printed> {
        self.printed.get(usize::from_str_radix(text.get(..DIGITS)?, 16).ok()?)
    }

    /// Splits a string from `shape` into literal pieces and prints.
    fn pieces<'a>(&'a self, text: &'a str) -> impl Iterator<Item = (&'a str, Option<&'a Printed>)> {
        let mut parts = text.split(self.marker.as_str());
        let first = parts.next().map(|text| (text, None));
        first.into_iter().chain(parts.flat_map(|part| match self.print(part) {
            Some(print) => [(print.text.as_str(), Some(print)), (&part[DIGITS..], None)],
            None => [("", None), (part, None)],
        }))
    }

    /// The number of literal bytes before a position in `text`.
    fn written_before(&self, text: &str, line: usize, column: usize) -> usize {
        let before = &text[..template::offset(text, line, column)];
        self.pieces(before).filter(|(_, print)| print.is_none()).map(|(text, _)| text.len()).sum()
    }
}
