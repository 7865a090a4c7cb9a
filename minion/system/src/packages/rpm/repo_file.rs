//! The INI files of dnf and zypper. An edit keeps every line that it is not about.

use std::ops::Range;
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};

/// Reads a file that is only inspected. A missing one is empty.
pub(super) fn read_text(path: &Path) -> Result<String> {
    match fs::read(path) {
        Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Each line includes its line ending, except possibly the last.
pub(super) struct RepoFile(Vec<String>);

pub(super) struct Section {
    pub(super) id: String,
    /// From the heading to the last option.
    lines: Range<usize>,
    pub(super) options: Vec<Entry>,
}

pub(super) struct Entry {
    pub(super) key: String,
    pub(super) value: String,
    lines: Range<usize>,
}

pub(super) fn is_key(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|it| it.is_ascii_alphanumeric() || "_-.".contains(it))
}

fn is_comment(line: &str) -> bool {
    line.trim_start().starts_with(['#', ';'])
}

impl RepoFile {
    pub(super) fn new(text: &str) -> Self {
        Self(text.split_inclusive('\n').map(str::to_owned).collect())
    }

    pub(super) fn text(&self) -> String {
        self.0.concat()
    }

    pub(super) fn sections(&self) -> Vec<Section> {
        let mut sections: Vec<Section> = Vec::new();
        for (number, line) in self.0.iter().enumerate() {
            let (text, lines) = (line.trim_start_matches('\u{feff}').trim(), number..number + 1);
            if let Some((id, _)) = text.strip_prefix('[').and_then(|it| it.split_once(']')) {
                sections.push(Section { id: id.trim().into(), lines, options: Vec::new() });
                continue;
            }
            let Some(section) = sections.last_mut() else { continue };
            match (text.split_once('='), section.options.last_mut()) {
                _ if text.is_empty() || is_comment(text) => continue,
                (Some((key, value)), _) if is_key(key.trim_end()) => {
                    let (key, value) = (key.trim_end().into(), value.trim_start().into());
                    section.options.push(Entry { key, value, lines });
                }
                // A list of URLs continues on further lines.
                (_, Some(last)) if last.lines.end == number => {
                    last.value = format!("{}\n{text}", last.value).trim_start().into();
                    last.lines.end += 1;
                }
                _ => {}
            }
            section.lines.end = number + 1;
        }
        sections
    }

    fn section(&self, id: &str) -> Option<Section> {
        self.sections().into_iter().find(|section| section.id == id)
    }

    pub(super) fn has_section(&self, id: &str) -> bool {
        self.section(id).is_some()
    }

    /// Of several options with one key, the programs use the last.
    pub(super) fn get(&self, id: &str, key: &str) -> Option<String> {
        self.section(id)?.options.into_iter().rfind(|it| it.key == key).map(|it| it.value)
    }

    pub(super) fn add_section(&mut self, id: &str) {
        if self.0.last().is_some_and(|line| !line.trim().is_empty()) {
            self.insert(self.0.len(), "");
        }
        self.insert(self.0.len(), &format!("[{id}]"));
    }

    /// Replaces an option where it is, or adds it to the end of its section. `None` removes it.
    pub(super) fn set(&mut self, id: &str, key: &str, value: Option<&str>) {
        let Some(section) = self.section(id) else { return };
        let mut place = section.lines.end;
        for old in section.options.iter().rev().filter(|it| it.key == key) {
            self.0.drain(old.lines.clone());
            place = old.lines.start;
        }
        if let Some(value) = value {
            self.insert(place, &format!("{key}={value}"));
        }
    }

    /// Adds a comment after a section's options, unless the file has it. Returns whether it did.
    pub(super) fn add_comment(&mut self, id: &str, comment: &str) -> bool {
        let is_same = |line: &String| {
            is_comment(line) && line.trim().trim_start_matches(['#', ' ']) == comment
        };
        let section = self.section(id).filter(|_| !self.0.iter().any(is_same));
        let Some(section) = section else { return false };
        self.insert(self.end_of_comments(section.lines.end), &format!("# {comment}"));
        true
    }

    /// Removes a section, with the comments that follow it unless they introduce the next.
    pub(super) fn remove_section(&mut self, id: &str) {
        while let Some(Section { lines, .. }) = self.section(id) {
            let end = self.end_of_comments(lines.end);
            let end = match self.0.get(end) {
                Some(next) if !next.trim().is_empty() => lines.end,
                Some(_) => end + 1,
                None => end,
            };
            self.0.drain(lines.start..end);
        }
    }

    fn end_of_comments(&self, start: usize) -> usize {
        start + self.0[start..].iter().take_while(|line| is_comment(line)).count()
    }

    fn insert(&mut self, place: usize, text: &str) {
        if let Some(previous) = self.0[..place].last_mut().filter(|it| !it.ends_with('\n')) {
            previous.push('\n');
        }
        self.0.insert(place, format!("{text}\n"));
    }
}
