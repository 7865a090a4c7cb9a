//! Edits a file as text, and preserves every byte that the edit does not touch.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use brine_sls::tree::Content;
use brine_wire::value::Value;
use serde::Deserialize;

use super::edits::appended;
use super::{
    Access, Encoding, Kind, PathAt, PathContext, PathLock, SymlinkMode, TempFile, Unencodable,
    describe_diff, read_all, same_content,
};
use crate::Exec;

/// A byte that is not valid UTF-8 is decoded as this private-use code point plus its value.
const ESCAPE_BASE: u32 = 0x10_ff00;

/// ASCII is always valid, so no escape stands for a newline, a quote or any other separator.
const FIRST_ESCAPE: char = '\u{10ff80}';

/// A file opened for editing. Its path is locked against other jobs until this is dropped.
pub struct TextFile {
    path: PathBuf,
    /// `None` if the file does not exist yet.
    path_at: Option<PathAt>,
    old: Content,
    text: String,
    /// All lines end in CRLF, which is converted to LF in `text`.
    is_crlf: bool,
    /// `None` is UTF-8, in which invalid bytes are kept.
    encoding: Option<Encoding>,
    _lock: PathLock,
}

impl TextFile {
    /// Opens a file. A missing file is treated as empty.
    pub fn open_or_new(ctx: &dyn Exec, path: &Path) -> Result<Self> {
        Self::read(ctx, path, None)
    }

    fn read(ctx: &dyn Exec, path: &Path, mut encoding: Option<Encoding>) -> Result<Self> {
        let _lock = PathLock::acquire(ctx, path, SymlinkMode::Follow)?;
        let (path_at, bytes) = match PathAt::existing(path, SymlinkMode::Follow)? {
            Some((path_at, status)) => {
                ensure!(status.kind == Kind::RegularFile, "{path_at} is not a regular file");
                let bytes =
                    read_all(&Content::File(path_at.open()?)).path_context("edit", &path_at)?;
                (Some(path_at), bytes)
            }
            None => (None, Vec::new()),
        };
        let text = match &mut encoding {
            Some(encoding) => encoding
                .decode(&bytes)
                .with_context(|| format!("cannot edit {}", path.display()))?,
            None => decode(&bytes),
        };
        ensure!(!text.contains('\0'), "{} is a binary file", path.display());
        let ends = text.matches('\n').count();
        let is_crlf = ends > 0 && text.matches("\r\n").count() == ends && !text.contains("\r\r");
        let text = if is_crlf { text.replace("\r\n", "\n") } else { text };
        let old = Content::Bytes(bytes.into());
        Ok(Self { path: path.into(), path_at, old, text, is_crlf, encoding, _lock })
    }

    pub fn open(ctx: &dyn Exec, path: &Path) -> Result<Self> {
        Self::open_encoded(ctx, path, None)
    }

    pub fn open_encoded(ctx: &dyn Exec, path: &Path, encoding: Option<Encoding>) -> Result<Self> {
        let file = Self::read(ctx, path, encoding)?;
        ensure!(file.exists(), "{} does not exist", path.display());
        Ok(file)
    }

    pub fn exists(&self) -> bool {
        self.path_at.is_some()
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Fails if the lines end in CR alone. Such a file would be read as a single line.
    pub(crate) fn ensure_line_feeds(&self) -> Result<()> {
        let text = self.text.trim_end();
        ensure!(
            text.contains('\n') || !text.contains('\r'),
            "the lines of {} end in carriage returns; convert them to line feeds",
            self.path.display()
        );
        Ok(())
    }

    /// Restores the CRLF line endings in the text if `pattern` mentions a carriage return.
    pub fn for_pattern(mut self, pattern: &str) -> Self {
        if self.is_crlf && ["\r", r"\r", r"\x0d", r"\x0D"].iter().any(|cr| pattern.contains(cr)) {
            (self.text, self.is_crlf) = (self.text.replace('\n', "\r\n"), false);
        }
        self
    }

    /// Writes `text` unless `dry_run` is set. Returns the diff, or `None` if nothing changes.
    pub fn save(&self, text: &str, backup: &Backup, dry_run: bool) -> Result<Option<String>> {
        let new = Content::Bytes(self.bytes(text)?.into());
        if same_content(&self.old, &new)? {
            return Ok(None);
        }
        if !dry_run {
            let path_at = self
                .path_at
                .clone()
                .map_or_else(|| PathAt::resolve(&self.path, SymlinkMode::Follow), Ok)?;
            let temp_file = TempFile::new(&path_at, &new)?;
            if let Some(suffix) = backup.0.as_ref().filter(|_| self.exists()) {
                let mut name = path_at.name.clone();
                name.push(suffix);
                TempFile::new(&path_at.sibling(name), &self.old)?
                    .install_like(Some(&path_at.open()?), &Access::default())
                    .context("cannot keep a backup")?;
            }
            temp_file.install(&Access::default())?;
        }
        if self.encoding.is_some() {
            let [old, new] = [&*self.text, text].map(|it| Content::Bytes(it.as_bytes().into()));
            return describe_diff(&old, &new).map(Some);
        }
        describe_diff(&self.old, &new).map(Some)
    }

    /// Appends lines. Unlike [`save`](Self::save), this changes an existing file in place.
    pub fn append(&self, lines: &[impl AsRef<str>], dry_run: bool) -> Result<Option<String>> {
        let text = appended(&self.text, lines);
        if self.encoding.is_some() {
            return self.save(&text, &Backup::NONE, dry_run);
        }
        let diff = self.save(&text, &Backup::NONE, dry_run || self.exists())?;
        if let Some(path_at) = self.path_at.as_ref().filter(|_| diff.is_some() && !dry_run) {
            path_at.append(&self.bytes(&text[self.text.len()..])?)?;
        }
        Ok(diff)
    }

    fn bytes(&self, text: &str) -> Result<Vec<u8>> {
        let crlf = self.is_crlf.then(|| text.replace("\r\n", "\n").replace('\n', "\r\n"));
        let text = crlf.as_deref().unwrap_or(text);
        match &self.encoding {
            Some(encoding) => encoding.encode(text, Unencodable::Strict),
            None => {
                // An escape that is not from the file is a character of an argument.
                let escapes = |text: &str| BTreeSet::from_iter(text.chars().filter(is_escape));
                ensure!(
                    escapes(text).is_subset(&escapes(&self.text)),
                    "the characters from U+10FF80 on cannot be written to {}",
                    self.path.display()
                );
                Ok(encode(text))
            }
        }
    }
}

fn is_escape(c: &char) -> bool {
    *c >= FIRST_ESCAPE
}

fn decode(bytes: &[u8]) -> String {
    let escape = |byte: &u8| char::from_u32(ESCAPE_BASE + u32::from(*byte));
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if !is_escape(&c) {
                text.push(c);
            } else {
                text.extend(c.encode_utf8(&mut [0; 4]).as_bytes().iter().filter_map(escape));
            }
        }
        text.extend(chunk.invalid().iter().filter_map(escape));
    }
    text
}

fn encode(text: &str) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(text.len());
    for c in text.chars() {
        if is_escape(&c) {
            bytes.push((u32::from(c) - ESCAPE_BASE) as u8);
        } else {
            bytes.extend(c.encode_utf8(&mut [0; 4]).as_bytes());
        }
    }
    bytes
}

/// The `backup` argument of an edit: the suffix for a copy of the old file.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct Backup(pub(super) Option<String>);

impl Backup {
    pub const NONE: Self = Self(None);
}

impl Default for Backup {
    fn default() -> Self {
        Self(Some(".bak".into()))
    }
}

impl TryFrom<Value> for Backup {
    type Error = anyhow::Error;

    fn try_from(value: Value) -> Result<Self> {
        Ok(match value {
            Value::Bool(true) => Self::default(),
            Value::Bool(false) | Value::Null => Self::NONE,
            Value::String(suffix) if suffix.is_empty() => Self::NONE,
            Value::String(suffix) if !suffix.contains('/') => Self(Some(suffix)),
            _ => bail!("expected False, or a suffix such as .bak"),
        })
    }
}
