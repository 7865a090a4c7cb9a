//! Patterns that select files by their paths.

use std::path::{Path, PathBuf};

use anyhow::Result;
use brine_matchers::Pattern;
use brine_matchers::python_regex::Regex;
use brine_runtime::config::OneOrMany;
use serde::Deserialize;

/// `include_pat` or `exclude_pat`: globs, and regexes after `E@`.
#[derive(Default, Deserialize)]
#[serde(try_from = "OneOrMany<String>")]
pub struct Patterns {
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
    fn is_empty(&self) -> bool {
        self.globs.is_empty() && self.regexes.is_empty()
    }

    /// `path` is relative to the managed directory.
    pub fn matches(&self, path: &str) -> Result<bool> {
        let by_glob = self.globs.iter().map(|glob| Ok(glob.matches(path)?));
        let mut all = by_glob.chain(self.regexes.iter().map(|regex| regex.is_match(path)));
        all.find(|matched| !matches!(matched, Ok(false))).unwrap_or(Ok(false))
    }

    /// Whether `path` is selected by this `include_pat` and by `exclude_pat`.
    pub fn selects(&self, exclude_pat: &Self, path: &str) -> Result<bool> {
        Ok((self.is_empty() || self.matches(path)?) && !exclude_pat.matches(path)?)
    }
}

/// Lists the existing paths that a glob matches, in order. As in a shell, a wildcard matches
/// neither `/` nor a leading dot, and a directory that cannot be read has no matches.
pub fn expand_glob(glob: &Path) -> Result<Vec<PathBuf>> {
    let text = glob.to_string_lossy();
    let mut paths = vec![PathBuf::from(if text.starts_with('/') { "/" } else { "" })];
    for part in text.trim_start_matches('/').split('/') {
        if !part.contains(['*', '?', '[']) {
            paths.iter_mut().for_each(|path| path.push(part));
            continue;
        }
        let pattern = Pattern::glob(part);
        for parent in std::mem::take(&mut paths) {
            for entry in Path::new(".").join(&parent).read_dir().into_iter().flatten().flatten() {
                let name = entry.file_name();
                let shown = name.to_string_lossy();
                if (part.starts_with('.') || !shown.starts_with('.')) && pattern.matches(&shown)? {
                    paths.push(parent.join(&name));
                }
            }
        }
    }
    paths.retain(|path| path.symlink_metadata().is_ok());
    paths.sort();
    Ok(paths)
}
