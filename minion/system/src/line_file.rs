//! Edits a system file that has one entry per line, such as `/etc/hosts`.
//!
//! An edit holds the path's lock, replaces the file atomically, and keeps every byte of the lines
//! that it does not change.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use brine_sls::tree::Content;

use crate::filesystem::{Access, Backup, Mode, PathAt, SymlinkMode, TextFile};
use crate::{Exec, checked_text};

const BYTE_ORDER_MARK: &str = "\u{feff}";

checked_text!(
    /// Text that stays on its line.
    Line,
    |text| check_line(text)
);

checked_text!(
    /// Text that stays in its field, where whitespace separates fields and `#` starts a comment.
    Word,
    |text| check_word(text)
);

/// The error omits the text, which may hold a secret.
pub(crate) fn check_line(text: &str) -> Result<()> {
    let is_forbidden = |it: char| it.is_control() && it != '\t';
    ensure!(!text.contains(is_forbidden), "expected one line, without control characters");
    Ok(())
}

pub(crate) fn check_word(text: &str) -> Result<()> {
    check_line(text)?;
    ensure!(
        !text.is_empty() && !text.contains(|it: char| it.is_whitespace() || it == '#'),
        "{text:?} is not one word without `#`"
    );
    Ok(())
}

/// What it takes to give a file an entry.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    None,
    Add,
    Update,
}

/// A file's lines. Its path is locked against other jobs until this is dropped.
pub(crate) struct LineFile {
    file: TextFile,
    path: PathBuf,
    pub(crate) lines: Vec<String>,
}

impl LineFile {
    /// A missing file has no lines.
    pub(crate) fn open(ctx: &dyn Exec, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        let file = TextFile::open_or_new(ctx, &path)?;
        file.ensure_line_feeds()?;
        let lines = lines_of(&file).map(str::to_owned).collect();
        Ok(Self { file, path, lines })
    }

    pub(crate) fn exists(&self) -> bool {
        self.file.exists()
    }

    /// Replaces the first managed line and removes the others, or else appends `line`.
    pub(crate) fn set(&mut self, is_managed: &dyn Fn(&str) -> bool, line: String) -> Change {
        let first = self.lines.iter().position(|it| is_managed(it));
        self.remove(is_managed);
        self.lines.insert(first.unwrap_or(self.lines.len()), line);
        if first.is_some() { Change::Update } else { Change::Add }
    }

    /// Returns whether there was such a line.
    pub(crate) fn remove(&mut self, is_managed: &dyn Fn(&str) -> bool) -> bool {
        let count = self.lines.len();
        self.lines.retain(|it| !is_managed(it));
        self.lines.len() < count
    }

    /// The value of a shell variable that the file assigns, without its quotes.
    pub(crate) fn variable(&self, name: &str) -> Option<&str> {
        let value = self.lines.iter().rev().find_map(|line| assigned(line, name))?;
        Some(value.split_whitespace().next().unwrap_or_default().trim_matches(['"', '\'']))
    }

    /// Assigns a shell variable. `value` must need no quoting.
    pub(crate) fn set_variable(&mut self, name: &str, value: &str) {
        if self.variable(name) != Some(value) {
            self.set(&|line| assigned(line, name).is_some(), format!("{name}=\"{value}\""));
        }
    }

    pub(crate) fn is_changed(&self) -> bool {
        !lines_of(&self.file).eq(self.lines.iter().map(String::as_str))
    }

    /// Writes the file if a line has changed. Everyone can read a new file.
    pub(crate) fn save(&self) -> Result<()> {
        self.save_as(&Access::default().with_mode(Some(Mode(0o644))), &public_directory())
    }

    /// Like [`save`](Self::save), with the owner and mode of a new file and of its new parents.
    pub(crate) fn save_as(&self, file: &Access, directories: &Access) -> Result<()> {
        if !self.is_changed() {
            return Ok(());
        }
        let old = self.file.text();
        let mut text = String::new();
        let first = self.lines.first().map(String::as_str);
        // In front of another line, the mark could hide an entry.
        if after_harmless_mark(old).is_some() && lines_of(&self.file).next() == first {
            text += BYTE_ORDER_MARK;
        }
        text.extend(self.lines.iter().flat_map(|line| [line.as_str(), "\n"]));
        let last = self.lines.last().map(String::as_str);
        if !old.ends_with('\n') && lines_of(&self.file).last() == last {
            text.pop();
        }
        if self.exists() {
            return self.file.save(&text, &Backup::NONE, false).map(drop);
        }
        PathAt::create_parents(&self.path, directories)?;
        let content = Content::Bytes(text.into_bytes().into());
        PathAt::resolve(&self.path, SymlinkMode::Follow)?.write(&content, file)
    }
}

pub(crate) fn public_directory() -> Access {
    Access::default().with_mode(Some(Mode(0o755)))
}

fn lines_of(file: &TextFile) -> impl Iterator<Item = &str> {
    after_harmless_mark(file.text()).unwrap_or(file.text()).split_terminator('\n')
}

/// The text after a byte order mark that precedes no entry. The programs that read these files take
/// a mark for a part of the first field, so an entry that follows one does not count here either.
fn after_harmless_mark(text: &str) -> Option<&str> {
    let rest = text.strip_prefix(BYTE_ORDER_MARK)?;
    (rest.is_empty() || rest.starts_with(['#', ';', '\n'])).then_some(rest)
}

fn assigned<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.trim_start().strip_prefix(name)?.strip_prefix('=')
}

/// Splits at the separators that are outside double quotes. Inside quotes, `\"` is a quote.
pub(crate) fn split_unquoted(text: &str, is_separator: fn(char) -> bool) -> Vec<&str> {
    let (mut is_quoted, mut previous) = (false, ' ');
    let parts = text.split(|it: char| {
        is_quoted ^= it == '"' && previous != '\\';
        previous = it;
        !is_quoted && is_separator(it)
    });
    parts.collect()
}

pub(crate) fn has_open_quote(text: &str) -> bool {
    (text.matches('"').count() - text.matches("\\\"").count()) % 2 == 1
}
