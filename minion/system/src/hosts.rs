//! The hosts file, which maps addresses to names.

use std::net::IpAddr;
use std::path::Path;

use anyhow::{Result, ensure};
use brine_wire::value::{Map, json};
use serde::Deserialize;

use crate::line_file::{Line, LineFile, Word, check_word};
use crate::{Exec, checked_text};

checked_text!(
    /// An IP address, which may have a zone, as in `fe80::1%eth0`.
    Address,
    |text| {
        let address = text.split('%').next().unwrap_or_default();
        ensure!(address.parse::<IpAddr>().is_ok(), "{text:?} is not an IP address");
        check_word(text)
    }
);

/// Host names, separated by spaces.
#[derive(Deserialize)]
#[serde(try_from = "Line")]
pub struct Names(pub Vec<Word>);

impl TryFrom<Line> for Names {
    type Error = anyhow::Error;

    fn try_from(line: Line) -> Result<Self> {
        let names = line.split_whitespace().map(|name| Word::try_from(name.to_owned()));
        names.collect::<Result<_>>().map(Self)
    }
}

struct Entry<'a> {
    address: &'a str,
    names: Vec<&'a str>,
    /// The line up to the end of its last name, and the rest of it.
    fields: &'a str,
    rest: &'a str,
}

impl<'a> Entry<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (fields, rest) = line.split_at(line.split('#').next()?.trim_end().len());
        let mut words = fields.split_whitespace();
        Some(Self { address: words.next()?, names: words.collect(), fields, rest })
    }

    fn of(line: &'a str, address: &str) -> Option<Self> {
        Self::parse(line).filter(|entry| entry.address == address)
    }

    fn comment(&self) -> Option<&'a str> {
        Some(self.rest.split_once('#')?.1.trim()).filter(|comment| !comment.is_empty())
    }
}

pub struct Hosts(LineFile);

impl Hosts {
    pub fn open(ctx: &dyn Exec, path: &Path) -> Result<Self> {
        LineFile::open(ctx, path).map(Self)
    }

    pub fn save(&self) -> Result<()> {
        self.0.save()
    }

    fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        self.0.lines.iter().filter_map(|line| Entry::parse(line))
    }

    /// Each address with its `aliases` and `comment`, and each comment line as `comment-N`.
    pub fn describe(&self) -> Map {
        let (mut all, mut comments) = (Map::new(), 0);
        for line in &self.0.lines {
            if let Some(entry) = Entry::parse(line) {
                let host = all.entry(entry.address).or_insert_with(|| json!({"aliases": []}));
                if let Some(names) = host["aliases"].as_array_mut() {
                    names.extend(entry.names.iter().map(|&name| name.into()));
                }
                if let Some(comment) = entry.comment() {
                    host["comment"] = comment.into();
                }
            } else if !line.trim().is_empty() {
                all.insert(format!("comment-{comments}"), json!([line.trim()]));
                comments += 1;
            }
        }
        all
    }

    pub fn names(&self, address: &str) -> Vec<&str> {
        self.entries().filter(|it| it.address == address).flat_map(|it| it.names).collect()
    }

    pub fn addresses(&self, name: &str) -> Vec<String> {
        let mut addresses = Vec::new();
        for entry in self.entries().filter(|entry| entry.names.contains(&name)) {
            if !addresses.iter().any(|known| known == entry.address) {
                addresses.push(entry.address.to_owned());
            }
        }
        addresses
    }

    /// Adds a name to the address's first line. Returns false if the address has it already.
    pub fn add(&mut self, address: &Address, name: &Word) -> bool {
        if self.names(address).contains(&&**name) {
            return false;
        }
        for line in &mut self.0.lines {
            if let Some(Entry { fields, rest, .. }) = Entry::of(line, address) {
                *line = format!("{fields} {name}{rest}");
                return true;
            }
        }
        self.0.lines.push(format!("{address}\t\t{name}"));
        true
    }

    /// Removes a name, and a line that has no other. Returns whether the address had the name.
    pub fn remove(&mut self, address: &str, name: &str) -> bool {
        let had_name = self.names(address).contains(&name);
        self.0.lines.retain_mut(|line| {
            let entry = Entry::of(line, address).filter(|entry| entry.names.contains(&name));
            let Some(Entry { mut names, rest, .. }) = entry else { return true };
            names.retain(|other| *other != name);
            let has_others = !names.is_empty();
            *line = format!("{address}\t\t{}{rest}", names.join(" "));
            has_others
        });
        had_name
    }

    /// Gives the address one line with exactly these names, or no line if there are none.
    pub fn set(&mut self, address: &Address, names: &[Word]) {
        let is_managed = |line: &str| Entry::of(line, address).is_some();
        if names.is_empty() {
            self.0.remove(&is_managed);
            return;
        }
        let first = self.0.lines.iter().find_map(|line| Entry::of(line, address));
        let names = Vec::from_iter(names.iter().map(|name| &**name)).join(" ");
        let line = format!("{address}\t\t{names}{}", first.map_or("", |entry| entry.rest));
        self.0.set(&is_managed, line);
    }

    /// Sets the comment of the address's first line. Returns whether that changed it.
    pub fn set_comment(&mut self, address: &str, comment: &Line) -> bool {
        let comment = Some(comment.trim()).filter(|comment| !comment.is_empty());
        for line in &mut self.0.lines {
            let Some(entry) = Entry::of(line, address) else { continue };
            let is_different = entry.comment() != comment;
            if is_different {
                let rest = comment.map(|comment| format!("\t\t# {comment}")).unwrap_or_default();
                *line = format!("{}{rest}", entry.fields);
            }
            return is_different;
        }
        false
    }
}
