//! `clean`, and the patterns that choose among the files of a folder.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use brine_common::config::OneOrMany;
use brine_common::python_regex::Regex;
use brine_common::target::Pattern;
use serde::Deserialize;

use super::recurse;
use crate::filesystem::{Absolute, Kind, Place};
use crate::states::Context;

/// `include_pat` or `exclude_pat`: globs, and regexes after `E@`.
#[derive(Default, Deserialize)]
#[serde(try_from = "OneOrMany<String>")]
pub(super) struct Patterns {
    globs: Vec<Pattern>,
    regexes: Vec<Regex>,
}

impl TryFrom<OneOrMany<String>> for Patterns {
    type Error = anyhow::Error;

    fn try_from(OneOrMany(texts): OneOrMany<String>) -> Result<Self> {
        let mut patterns = Self::default();
        for text in texts.iter().filter(|text| !text.is_empty()) {
            match text.strip_prefix("E@") {
                Some(regex) => patterns.regexes.push(Regex::new(regex)?),
                None => patterns.globs.push(Pattern::glob(text)),
            }
        }
        Ok(patterns)
    }
}

impl Patterns {
    pub(super) fn is_empty(&self) -> bool {
        self.globs.is_empty() && self.regexes.is_empty()
    }

    /// `path` is relative to the folder.
    pub(super) fn matches(&self, path: &str) -> Result<bool> {
        let by_glob = self.globs.iter().map(|glob| Ok(glob.matches(path)?));
        let mut all = by_glob.chain(self.regexes.iter().map(|regex| regex.is_found(path)));
        all.find(|matched| !matches!(matched, Ok(false))).unwrap_or(Ok(false))
    }
}

/// Removes from a folder what nothing asks for. It follows no link.
pub(super) struct Cleaner<'a> {
    name: &'a Path,
    /// These stay with all that they hold.
    kept: HashSet<PathBuf>,
    /// The folders above those, which may be links to folders.
    ways: HashSet<PathBuf>,
    excluded: &'a Patterns,
    context: &'a Context<'a>,
}

impl<'a> Cleaner<'a> {
    /// Beside `kept`, it spares what the `file` states that this one requires look after.
    pub(super) fn new(
        name: &'a Path,
        mut kept: HashSet<PathBuf>,
        excluded: &'a Patterns,
        context: &'a Context<'a>,
    ) -> Result<Self> {
        for &chunk in context.required.iter().filter(|chunk| chunk.module == "file") {
            if chunk.function == "recurse" {
                kept.extend(recurse::paths(&Context { chunk, ..*context })?);
            } else if let Ok(path) = Absolute::try_from(chunk.name.clone()) {
                // A name with `..` is kept as it is meant too.
                let parts = path.components().scan(PathBuf::new(), |way, part| {
                    if part == Component::ParentDir {
                        _ = way.pop()
                    } else {
                        way.push(part)
                    }
                    Some(way.clone())
                });
                let names = parts.last().into_iter().chain([path.to_path_buf()]);
                // Of the states for this very directory, only a copy looks after what it holds.
                kept.extend(names.filter(|path| path != name || chunk.function == "copy"));
            }
        }
        let ways = kept.iter().flat_map(|path| path.ancestors()).map(Path::to_owned).collect();
        Ok(Self { name, kept, ways, excluded, context })
    }

    /// The paths that are removed, or in test mode would be.
    pub(super) fn clean(&self, folder: &Place) -> Result<Vec<String>> {
        let mut removed = Vec::new();
        if !self.kept.contains(self.name) {
            self.sweep(folder, Path::new(""), &mut removed)?;
        }
        Ok(removed)
    }

    /// Says whether the folder is empty afterwards.
    fn sweep(&self, folder: &Place, within: &Path, removed: &mut Vec<String>) -> Result<bool> {
        let mut is_empty = true;
        for child in folder.children()? {
            self.context.work.waiter.go_on()?;
            let relative = within.join(child.path().file_name().unwrap_or_default());
            let (path, before) = (self.name.join(&relative), removed.len());
            let stays = self.kept.contains(&path)
                || self.excluded.matches(&relative.to_string_lossy())?
                || child.kind()? == Some(Kind::Directory)
                    && !self.sweep(&child, &relative, removed)?
                || self.ways.contains(&path);
            if stays {
                is_empty = false;
                continue;
            }
            if !self.context.test {
                child.remove()?;
            }
            removed.truncate(before);
            removed.push(path.to_string_lossy().into_owned());
        }
        Ok(is_empty)
    }
}
