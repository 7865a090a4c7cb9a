//! The files that `file_ignore_glob` and `file_ignore_regex` keep from being served.

use std::path::Path;

use anyhow::Result;
use brine_matchers::{Pattern, WordBoundary, compile_anywhere};
use brine_runtime::config::{OneOrMany, Settings};

const BACKTRACK_LIMIT: usize = 1_000_000;

brine_runtime::settings! {
    struct IgnoreSettings {
        /// Globs for the paths of files in file_roots that are not served.
        file_ignore_glob: OneOrMany<String> = OneOrMany::default(),
        /// Like file_ignore_glob, with regexes that may match any part of a path.
        file_ignore_regex: OneOrMany<String> = OneOrMany::default(),
    }
}

#[derive(Default)]
pub(super) struct IgnoredFiles {
    globs: Vec<Pattern>,
    regexes: Vec<fancy_regex::Regex>,
}

impl IgnoredFiles {
    pub(super) fn read(settings: &Settings) -> Result<Self> {
        let IgnoreSettings { file_ignore_glob, file_ignore_regex } = settings.section()?;
        let compile = |text: &String| {
            let compiled = compile_anywhere(text, WordBoundary::Engine, BACKTRACK_LIMIT);
            let invalid = |why| settings.invalid("file_ignore_regex", format!("`{text}`: {why}"));
            compiled.map(|(regex, _)| regex).map_err(invalid)
        };
        Ok(Self {
            globs: file_ignore_glob.0.iter().map(|text| Pattern::glob(text)).collect(),
            regexes: file_ignore_regex.0.iter().map(compile).collect::<Result<_>>()?,
        })
    }

    /// Whether a pattern matches the path with or without its root. Salt tests one form when it
    /// lists and the other when it reads, and so serves files that it does not list.
    pub(super) fn contains(&self, root: &Path, path: &str) -> bool {
        let matches = |text: &str| {
            self.globs.iter().any(|glob| glob.matches(text).unwrap_or(true))
                || self.regexes.iter().any(|regex| regex.is_match(text).unwrap_or(true))
        };
        !(self.globs.is_empty() && self.regexes.is_empty())
            && (matches(path) || matches(&root.join(path).to_string_lossy()))
    }
}
