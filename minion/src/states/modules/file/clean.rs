//! The `clean` argument, and the patterns that select files in a directory.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use brine_matchers::Pattern;
use brine_matchers::python_regex::Regex;
use brine_runtime::config::OneOrMany;
use brine_system::filesystem::{AbsolutePath, Kind, PathAt};
use serde::Deserialize;

use super::recurse;
use crate::states::table::Context;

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

    /// `path` is relative to the managed directory.
    pub(super) fn matches(&self, path: &str) -> Result<bool> {
        let by_glob = self.globs.iter().map(|glob| Ok(glob.matches(path)?));
        let mut all = by_glob.chain(self.regexes.iter().map(|regex| regex.is_match(path)));
        all.find(|matched| !matches!(matched, Ok(false))).unwrap_or(Ok(false))
    }
}

/// Removes unmanaged entries from a directory. It follows no symlinks.
pub(super) struct Cleaner<'a> {
    name: &'a Path,
    /// Paths to keep, with everything below them.
    kept: HashSet<PathBuf>,
    /// The ancestors of the kept paths, which may be symlinks to directories.
    ancestors: HashSet<PathBuf>,
    excluded: &'a Patterns,
    context: &'a Context<'a>,
}

impl<'a> Cleaner<'a> {
    /// Keeps the paths in `kept`, and those managed by the `file` states that this state requires.
    pub(super) fn new(
        name: &'a Path,
        mut kept: HashSet<PathBuf>,
        excluded: &'a Patterns,
        context: &'a Context<'a>,
    ) -> Result<Self> {
        for &chunk in context.required.iter().filter(|chunk| chunk.module == "file") {
            if chunk.function == "recurse" {
                kept.extend(recurse::paths(&context.with_chunk(chunk))?);
            } else if let Ok(path) = AbsolutePath::try_from(chunk.name.clone()) {
                // A name with `..` is also kept in its normalized form.
                let parts = path.components().scan(PathBuf::new(), |normalized, part| {
                    if part == Component::ParentDir {
                        _ = normalized.pop()
                    } else {
                        normalized.push(part)
                    }
                    Some(normalized.clone())
                });
                let names = parts.last().into_iter().chain([path.to_path_buf()]);
                // Among the states for this directory itself, only `file.copy` manages its
                // contents.
                kept.extend(names.filter(|path| path != name || chunk.function == "copy"));
            }
        }
        let ancestors = kept.iter().flat_map(|path| path.ancestors()).map(Path::to_owned).collect();
        Ok(Self { name, kept, ancestors, excluded, context })
    }

    /// Returns the paths that were removed, or in test mode would be.
    pub(super) fn clean(&self, directory: &PathAt) -> Result<Vec<String>> {
        let mut removed = Vec::new();
        if !self.kept.contains(self.name) {
            self.clean_directory(directory, Path::new(""), &mut removed)?;
        }
        Ok(removed)
    }

    /// Returns whether the directory is empty afterwards.
    fn clean_directory(
        &self,
        directory: &PathAt,
        within: &Path,
        removed: &mut Vec<String>,
    ) -> Result<bool> {
        let mut is_empty = true;
        for child in directory.children()? {
            self.context.host.cancellation.check()?;
            let relative = within.join(child.path().file_name().unwrap_or_default());
            let (path, before) = (self.name.join(&relative), removed.len());
            let stays = self.kept.contains(&path)
                || self.excluded.matches(&relative.to_string_lossy())?
                || child.kind()? == Some(Kind::Directory)
                    && !self.clean_directory(&child, &relative, removed)?
                || self.ancestors.contains(&path);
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
