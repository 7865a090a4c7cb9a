//! Reads and edits INI files. An edit changes only the lines of the options that it names.

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use brine_runtime::python;
use brine_wire::value::{Map, Value, json};

use crate::filesystem::{Backup, TextFile};
use crate::{Exec, checked_text};

const BOM: &str = "\u{feff}";

checked_text!(
    /// What is between an option's name and its value. Spaces alone stand for any whitespace.
    Separator,
    |text| {
        ensure!(!text.is_empty() && !text.contains(['\n', '\r']), "expected a separator such as `=`");
        Ok(())
    }
);

impl Default for Separator {
    fn default() -> Self {
        Self("=".into())
    }
}

/// An open file, which is locked until this is dropped. The section `""` is what precedes the first
/// header.
pub struct Ini {
    file: TextFile,
    /// With their line ends.
    lines: Vec<String>,
    /// Empty for whitespace.
    separator: String,
    /// The headers and options in `lines`.
    items: Vec<Item>,
}

struct Item {
    section: String,
    /// The name and value. It is `None` for a header.
    option: Option<(String, String)>,
    lines: Range<usize>,
}

impl Item {
    fn is(&self, section: &str, name: &str) -> bool {
        self.section == section && self.option.as_ref().is_some_and(|it| it.0 == name)
    }
}

fn indentation(line: &str) -> &str {
    &line[..line.len() - line.trim_start_matches([' ', '\t']).len()]
}

fn is_comment(line: &str) -> bool {
    line.trim_start().starts_with(['#', ';'])
}

fn header(line: &str) -> Option<&str> {
    let inside = line.trim().strip_prefix('[')?;
    let ends = inside.match_indices(']').map(|(index, _)| (&inside[..index], &inside[index + 1..]));
    let mut ends =
        ends.filter(|(name, rest)| !name.is_empty() && (rest.is_empty() || is_comment(rest)));
    ends.next().map(|(name, _)| name)
}

impl Ini {
    /// A missing file is empty.
    pub fn open(ctx: &dyn Exec, path: &Path, separator: &Separator) -> Result<Self> {
        let file = TextFile::open_or_new(ctx, path)?;
        file.ensure_line_feeds()?;
        let text = file.text().strip_prefix(BOM).unwrap_or(file.text());
        let lines = text.split_inclusive('\n').map(Into::into).collect();
        let mut ini = Self { file, lines, separator: separator.trim().into(), items: Vec::new() };
        ini.parse();
        Ok(ini)
    }

    pub fn save(&self, dry_run: bool) -> Result<()> {
        let bom = if self.file.text().starts_with(BOM) { BOM } else { "" };
        self.file.save(&[bom, &self.lines.concat()].concat(), &Backup::NONE, dry_run).map(drop)
    }

    /// Splits a line into an option's name and its value.
    fn split<'l>(&self, line: &'l str) -> Option<(&'l str, &'l str)> {
        let (name, value) = match &*self.separator {
            "" => line.trim().split_once([' ', '\t'])?,
            separator => line.split_once(separator)?,
        };
        Some((name.trim(), value.trim())).filter(|(name, _)| !name.is_empty())
    }

    /// Whether `line` is indented further than `indent`. Tabs and spaces cannot be compared, so
    /// where they differ, a line that can be an option is not.
    fn is_deeper(&self, line: &str, indent: &str) -> bool {
        indentation(line).len() > indent.len()
            && (line.starts_with(indent) || self.split(line).is_none())
    }

    /// Whether the line at `index` continues the `value` of the option in `lines`.
    fn continues(&self, lines: &Range<usize>, value: &str, index: usize) -> bool {
        let (line, indent) = (&self.lines[index], indentation(&self.lines[lines.start]));
        let gap = &self.lines[lines.end..index];
        // After a blank line or an outer comment, it may be an option that is indented unevenly.
        let is_more = value.is_empty() || value.contains('\n') || self.split(line).is_none();
        self.is_deeper(line, indent)
            && gap.iter().all(|it| match is_comment(it) {
                true => is_more || indentation(it).len() > indent.len(),
                false => is_more && it.trim().is_empty(),
            })
    }

    fn parse(&mut self) {
        let (mut items, mut section) = (Vec::<Item>::new(), "");
        for (index, line) in self.lines.iter().enumerate() {
            if line.trim().is_empty() || is_comment(line) {
                continue;
            } else if let Some(name) = header(line) {
                section = name;
                items.push(Item { section: name.into(), option: None, lines: index..index + 1 });
            } else if let Some(Item { option: Some((_, value)), lines, .. }) = items.last_mut()
                && self.continues(lines, value, index)
            {
                let blanks = self.lines[lines.end..index].iter().filter(|it| it.trim().is_empty());
                value.extend(blanks.map(|_| "\n"));
                value.extend(["\n", line.trim_end()]);
                lines.end = index + 1;
            } else if let Some((name, value)) = self.split(line) {
                let option = Some((name.into(), value.into()));
                items.push(Item { section: section.into(), option, lines: index..index + 1 });
            }
        }
        self.items = items;
    }

    /// Replaces a range of lines with `text`, which is empty or ends a line.
    fn splice(&mut self, range: Range<usize>, text: &str) {
        let previous = self.lines[..range.start].last_mut();
        if let Some(last) = previous.filter(|it| !it.ends_with('\n') && !text.is_empty()) {
            last.push('\n');
        }
        self.lines.splice(range, text.split_inclusive('\n').map(Into::into));
        self.parse();
    }

    pub fn has_section(&self, section: &str) -> bool {
        self.items.iter().any(|item| item.section == section && item.option.is_none())
    }

    /// Of repeated options, the last counts.
    pub fn get(&self, section: &str, name: &str) -> Option<&str> {
        let item = self.items.iter().rfind(|item| item.is(section, name))?;
        item.option.as_ref().map(|(_, value)| &**value)
    }

    pub fn section(&self, section: &str) -> Map {
        let options =
            self.items.iter().filter(|it| it.section == section).filter_map(|it| it.option.clone());
        options.map(|(name, value)| (name, value.into())).collect()
    }

    /// The options that are in no section, and each section as a map.
    pub fn to_map(&self) -> Map {
        let mut all = self.section("");
        for header in self.items.iter().filter(|item| item.option.is_none()) {
            all.insert(header.section.clone(), self.section(&header.section).into());
        }
        all
    }

    /// Sets the options and the sections of options in `wanted`, and returns Salt's changes.
    pub fn update(&mut self, wanted: &Map, no_spaces: bool) -> Result<Map> {
        let mut changes = Map::new();
        let empty = Map::new();
        for (name, value) in wanted {
            // YAML reads a section without options as null.
            let change = match value.as_object().or(value.is_null().then_some(&empty)) {
                None => self.set("", name, value, no_spaces)?,
                Some(options) => {
                    let (is_new, mut changed) = (self.add_section(name)?, Map::new());
                    for (option, value) in options {
                        let change = self.set(name, option, value, no_spaces)?;
                        changed.extend(change.map(|it| (option, it)));
                    }
                    match is_new {
                        true => Some(json!({"before": null, "after": self.section(name)})),
                        false => (!changed.is_empty()).then(|| changed.into()),
                    }
                }
            };
            changes.extend(change.map(|it| (name, it)));
        }
        Ok(changes)
    }

    fn add_section(&mut self, name: &str) -> Result<bool> {
        if name.is_empty() || self.has_section(name) {
            return Ok(false);
        }
        let line = format!("[{name}]\n");
        ensure!(
            !name.contains(['\n', '\r', '\0']) && header(&line) == Some(name),
            "{name:?} cannot be the name of a section"
        );
        let gap = if self.lines.last().is_some_and(|it| !it.trim().is_empty()) { "\n" } else { "" };
        self.splice(self.lines.len()..self.lines.len(), &[gap, &line].concat());
        Ok(true)
    }

    fn set(
        &mut self,
        section: &str,
        name: &str,
        value: &Value,
        no_spaces: bool,
    ) -> Result<Option<Value>> {
        ensure!(!value.is_object(), "the option {name:?} cannot be a map");
        let text = python::text(value);
        let value = Vec::from_iter(text.trim().split('\n').map(str::trim_end)).join("\n");
        let before = self.get(section, name).map(String::from);
        if before.as_ref() == Some(&value) {
            return Ok(None);
        }
        let old = self.items.iter().rfind(|item| item.is(section, name)).map(|it| it.lines.clone());
        let count = self.items.len() + usize::from(old.is_none());
        let (range, indent) = match &old {
            Some(lines) => (lines.clone(), indentation(&self.lines[lines.start])),
            None => self.place_for(section, name),
        };
        let old_line = old.map(|lines| self.lines[lines.start].trim_end());
        let separator = &self.separator;
        let start = match old_line.and_then(|line| Some((line, self.split(line)?.1))) {
            _ if no_spaces && !separator.is_empty() => format!("{indent}{name}{separator}"),
            Some((line, old)) if !old.is_empty() => line[..line.len() - old.len()].into(),
            Some((line, _)) if !line.ends_with(&format!(" {separator}")) => line.into(),
            _ if separator.is_empty() => format!("{indent}{name} "),
            _ => format!("{indent}{name} {separator} "),
        };
        self.splice(range, &format!("{}\n", [&*start, &value].concat().trim_end()));
        // Reading it back shows whether the name or the value has become anything else.
        ensure!(
            self.items.len() == count
                && self.get(section, name) == Some(&*value)
                && !text.contains('\0')
                && !value.contains('\r')
                && !name.contains(['\r', '\0']),
            "the option {name:?} cannot be written: its name must be one line without the separator, \
             and further lines of its value must be indented"
        );
        Ok(Some(json!({"before": before, "after": value})))
    }

    /// The empty range of lines at which to add an option, and its indentation. It follows a comment
    /// that has the same option, or else the section's last option.
    fn place_for(&self, section: &str, name: &str) -> (Range<usize>, &str) {
        let last = self.items.iter().rfind(|item| item.section == section);
        let header = self.items.iter().rfind(|it| it.section == section && it.option.is_none());
        let start = header.map_or(0, |it| it.lines.end);
        let next = self.items.iter().find(|it| it.option.is_none() && it.lines.start >= start);
        let mut body = start..next.map_or(self.lines.len(), |it| it.lines.start);
        let is_example = |index: &usize| {
            let line = &self.lines[*index];
            is_comment(line)
                && !self.items.iter().any(|item| item.lines.contains(index))
                && self.indent_at(index + 1).is_some()
                && self
                    .split(line.trim_start().trim_start_matches(['#', ';']))
                    .is_some_and(|it| it.0 == name)
        };
        let after_example = body.clone().find(is_example).map(|index| index + 1);
        let after_text =
            body.rfind(|index| !self.lines[*index].trim().is_empty()).map_or(start, |it| it + 1);
        let index = after_example.or(last.map(|it| it.lines.end)).unwrap_or(after_text);
        (index..index, self.indent_at(index).unwrap_or_default())
    }

    /// The indentation for a new option at `index`: that of the option before it, or else of the
    /// line after it. It is `None` if that line would become a part of the value.
    fn indent_at(&self, index: usize) -> Option<&str> {
        let previous = self.items.iter().rfind(|it| it.lines.start < index);
        let previous =
            previous.filter(|it| it.option.is_some()).map(|it| &self.lines[it.lines.start]);
        let next = self.lines[index..].iter().find(|it| !it.trim().is_empty() && !is_comment(it));
        let next = next.filter(|it| header(it).is_none());
        let indent = previous.or(next).map_or("", |it| indentation(it));
        next.is_none_or(|it| !self.is_deeper(it, indent)).then_some(indent)
    }

    /// Removes every line of an option, and returns its value.
    pub fn remove_option(&mut self, section: &str, name: &str) -> Option<String> {
        let value = self.get(section, name).map(String::from);
        let ranges =
            self.items.iter().filter(|item| item.is(section, name)).map(|it| it.lines.clone());
        self.remove(ranges.collect());
        value
    }

    /// Removes a section, and returns its options. Comments after its last option stay, because
    /// they may be about the next section.
    pub fn remove_section(&mut self, section: &str) -> Option<Map> {
        let options = self.has_section(section).then(|| self.section(section))?;
        let is_in_body = |index: &usize| header(&self.lines[*index]).is_none();
        let headers = self.items.iter().filter(|it| it.section == section && it.option.is_none());
        let ranges = headers.map(|item| {
            let body = (item.lines.end..self.lines.len()).take_while(is_in_body);
            let is_content = |index: &usize| {
                !self.lines[*index].trim().is_empty() && !is_comment(&self.lines[*index])
            };
            let end = body.filter(is_content).last().map_or(item.lines.end, |it| it + 1);
            item.lines.start
                ..end + self.lines[end..].iter().take_while(|it| it.trim().is_empty()).count()
        });
        self.remove(ranges.collect());
        Some(options)
    }

    fn remove(&mut self, ranges: Vec<Range<usize>>) {
        ranges.into_iter().rev().for_each(|range| self.splice(range, ""));
    }
}
