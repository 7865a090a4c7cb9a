//! The file of mail aliases.

use std::path::Path;

use anyhow::{Result, ensure};
use brine_runtime::process::which;
use brine_runtime::yaml::OneOrMany;
use brine_wire::value::Map;
use serde::Deserialize;

use crate::command::SystemCommand;
use crate::line_file::{Line, LineFile, check_word, has_open_quote, split_unquoted};
use crate::{Exec, checked_text};

checked_text!(
    /// The name of a mail alias.
    Alias,
    |text| {
        ensure!(!text.contains([':', '"']), "{text:?} is not an alias: that has no `:` or quote");
        check_word(text)
    }
);

/// Where an alias delivers to. A list is joined with commas.
#[derive(Deserialize)]
#[serde(try_from = "OneOrMany<Line>")]
pub struct Target(String);

impl TryFrom<OneOrMany<Line>> for Target {
    type Error = anyhow::Error;

    fn try_from(OneOrMany(targets): OneOrMany<Line>) -> Result<Self> {
        let text = Vec::from_iter(targets.iter().map(|target| target.trim())).join(", ");
        ensure!(!text.is_empty(), "the target is empty");
        ensure!(!has_open_quote(&text), "the target is missing a closing quote");
        let has_comment = text.starts_with('#') || !split_comment(&text).1.is_empty();
        ensure!(!has_comment, "a `#` would start a comment; put that target in double quotes");
        Ok(Self(text))
    }
}

struct Entry {
    name: String,
    target: String,
    /// The comment at the end of the first line, with the space before it.
    comment: String,
    /// The indexes of the first line, and of the indented lines that continue it.
    lines: Vec<usize>,
}

/// Splits a line before the whitespace and `#` that start its comment.
fn split_comment(line: &str) -> (&str, &str) {
    let words = split_unquoted(line, |it| it == ' ' || it == '\t');
    let before = words.iter().take_while(|word| !word.starts_with('#')).map(|word| word.len() + 1);
    let length = before.sum::<usize>().min(line.len());
    line.split_at(line[..length].trim_end().len())
}

pub struct Aliases(LineFile);

impl Aliases {
    pub fn open(ctx: &dyn Exec, path: &Path) -> Result<Self> {
        LineFile::open(ctx, path).map(Self)
    }

    fn entries(&self) -> Vec<Entry> {
        let mut entries: Vec<Entry> = Vec::new();
        for (index, line) in self.0.lines.iter().enumerate() {
            let (text, comment) = split_comment(line);
            if text.starts_with([' ', '\t'])
                && let Some(entry) = entries.last_mut()
            {
                entry.target = format!("{} {}", entry.target, text.trim()).trim().to_owned();
                entry.lines.push(index);
            } else if let Some((name, target)) = text.split_once(':') {
                let [name, target] = [name, target].map(|it| it.trim().to_owned());
                entries.push(Entry { name, target, comment: comment.into(), lines: vec![index] });
            }
        }
        entries
    }

    /// Each alias with its target.
    pub fn describe(&self) -> Map {
        self.entries().into_iter().map(|entry| (entry.name, entry.target.into())).collect()
    }

    pub fn has_target(&self, name: &str, target: &Target) -> bool {
        let entries = self.entries_of(name);
        !entries.is_empty() && entries.iter().all(|entry| entry.target == target.0)
    }

    /// Mail servers ignore the case of a name, and differ in which of several entries they use.
    fn entries_of(&self, name: &str) -> Vec<Entry> {
        self.entries().into_iter().filter(|entry| entry.name.eq_ignore_ascii_case(name)).collect()
    }

    /// Returns whether this changes the file.
    pub fn set(&mut self, name: &Alias, target: &Target) -> bool {
        if self.has_target(name, target) {
            return false;
        }
        let first = self.entries_of(name).into_iter().next();
        self.remove(name);
        let end = (self.0.lines.len(), String::new());
        let (index, comment) = first.map_or(end, |entry| (entry.lines[0], entry.comment));
        self.0.lines.insert(index, format!("{name}: {}{comment}", target.0));
        true
    }

    /// Returns whether there was such an alias.
    pub fn remove(&mut self, name: &str) -> bool {
        let entries = self.entries_of(name).into_iter();
        let indexes = Vec::from_iter(entries.flat_map(|entry| entry.lines));
        for &index in indexes.iter().rev() {
            self.0.lines.remove(index);
        }
        !indexes.is_empty()
    }

    /// Writes a changed file, and rebuilds the mail server's database if there is one. Returns a
    /// warning if only the second step failed.
    pub fn save(&self, ctx: &dyn Exec) -> Result<Option<String>> {
        self.0.save()?;
        if !self.0.is_changed() || which("newaliases".as_ref()).is_none() {
            return Ok(None);
        }
        let error = ctx.output(SystemCommand::new("newaliases")).err();
        Ok(error.map(|error| format!("The mail server may still use the old aliases: {error:#}")))
    }
}
