//! A file that is edited as text, and keeps every byte that the edit does not touch.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use brine_common::tree::Content;
use brine_wire::value::Value;
use serde::Deserialize;

use super::edits::appended;
use super::{Access, Doing, Draft, Kind, Link, PathLock, Place, difference, is_same, whole};
use crate::functions::Work;

/// While a file is text, a byte that is not UTF-8 is this private-use character plus its value.
const ESCAPES: u32 = 0x10_ff00;

/// No other job changes the path for as long as this lives.
pub(crate) struct TextFile {
    path: PathBuf,
    /// `None` if it is yet to be made.
    place: Option<Place>,
    old: Content,
    text: String,
    /// All its lines end in CRLF, which `text` has as LF.
    is_crlf: bool,
    _lock: PathLock,
}

impl TextFile {
    /// One that does not exist is empty.
    pub(crate) fn open_or_new(work: &Work, path: &Path) -> Result<Self> {
        let _lock = PathLock::acquire(work, path, Link::Followed)?;
        let (place, bytes) = match Place::existing(path, Link::Followed)? {
            Some((place, status)) => {
                ensure!(status.kind == Kind::RegularFile, "{place} is not a regular file");
                let bytes = whole(&Content::File(place.open()?)).doing("edit", &place)?;
                ensure!(!bytes.contains(&0), "{place} is a binary file");
                (Some(place), bytes)
            }
            None => (None, Vec::new()),
        };
        let text = decode(&bytes);
        let ends = text.matches('\n').count();
        let is_crlf = ends > 0 && text.matches("\r\n").count() == ends && !text.contains("\r\r");
        let text = if is_crlf { text.replace("\r\n", "\n") } else { text };
        let old = Content::Bytes(bytes.into());
        Ok(Self { path: path.into(), place, old, text, is_crlf, _lock })
    }

    pub(crate) fn open(work: &Work, path: &Path) -> Result<Self> {
        let file = Self::open_or_new(work, path)?;
        ensure!(file.exists(), "{} does not exist", path.display());
        Ok(file)
    }

    pub(crate) fn exists(&self) -> bool {
        self.place.is_some()
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    /// Shows the line endings as they are to a regex that speaks of them.
    pub(crate) fn for_pattern(mut self, pattern: &str) -> Self {
        if self.is_crlf && ["\r", r"\r", r"\x0d", r"\x0D"].iter().any(|cr| pattern.contains(cr)) {
            (self.text, self.is_crlf) = (self.text.replace('\n', "\r\n"), false);
        }
        self
    }

    /// The diff, or `None` if `text` is what it holds.
    pub(crate) fn save(
        &self,
        text: &str,
        backup: &Backup,
        dry_run: bool,
    ) -> Result<Option<String>> {
        let new = Content::Bytes(self.bytes(text).into());
        if is_same(&self.old, &new)? {
            return Ok(None);
        }
        if !dry_run {
            let place =
                self.place.clone().map_or_else(|| Place::of(&self.path, Link::Followed), Ok)?;
            let draft = Draft::new(&place, &new)?;
            if let Some(suffix) = backup.0.as_ref().filter(|_| self.exists()) {
                let mut name = place.name.clone();
                name.push(suffix);
                Draft::new(&place.sibling(name), &self.old)?
                    .install_like(Some(&place.open()?), &Access::default())
                    .context("cannot keep a backup")?;
            }
            draft.install(&Access::default())?;
        }
        difference(&self.old, &new).map(Some)
    }

    /// Adds lines at the end. Unlike [`save`](Self::save) it does not replace a file that exists.
    pub(crate) fn append(
        &self,
        lines: &[impl AsRef<str>],
        dry_run: bool,
    ) -> Result<Option<String>> {
        let text = appended(&self.text, lines);
        let diff = self.save(&text, &Backup::NONE, dry_run || self.exists())?;
        if let Some(place) = self.place.as_ref().filter(|_| diff.is_some() && !dry_run) {
            place.append(&self.bytes(&text[self.text.len()..]))?;
        }
        Ok(diff)
    }

    fn bytes(&self, text: &str) -> Vec<u8> {
        match self.is_crlf {
            true => encode(&text.replace("\r\n", "\n").replace('\n', "\r\n")),
            false => encode(text),
        }
    }
}

fn decode(bytes: &[u8]) -> String {
    let escape = |byte: &u8| char::from_u32(ESCAPES + u32::from(*byte));
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if u32::from(c) < ESCAPES {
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
        match u32::from(c).checked_sub(ESCAPES) {
            Some(byte) => bytes.push(byte as u8),
            None => bytes.extend(c.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    bytes
}

/// The `backup` argument of an edit: what is added to the name for a copy of the old file.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct Backup(pub(super) Option<String>);

impl Backup {
    pub(crate) const NONE: Self = Self(None);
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
            _ => bail!("expected False, or an ending for the name such as .bak"),
        })
    }
}
