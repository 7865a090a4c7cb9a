//! A glob or a regex, with the properties that let an index narrow down its matches.

use std::sync::Arc;

use super::MatchError;
use super::budget::Budget;
use super::error::SpanError;
use super::glob::Glob;
use super::regex::Regex;
use crate::error::RegexError;

/// A case-sensitive glob or regex.
#[derive(Debug, Clone)]
pub struct Pattern(Kind);

#[derive(Debug, Clone)]
enum Kind {
    Glob(Glob),
    Regex(Arc<Regex>),
}

impl Pattern {
    /// A glob that covers the whole text, as in Python's `fnmatch`.
    pub fn glob(text: &str) -> Self {
        Self(Kind::Glob(Glob::new(text)))
    }

    /// Compiles a Python regex, anchored at the start of the text.
    pub fn python_regex(text: &str) -> Result<Self, String> {
        Self::python_regex_within(text, &mut Budget::default())
    }

    /// Like [`python_regex`](Self::python_regex), for patterns that share a limit on their memory.
    pub fn python_regex_within(text: &str, budget: &mut Budget) -> Result<Self, String> {
        Self::regex(text, budget).map_err(|error| SpanError::from(error).reason)
    }

    pub(super) fn glob_within(text: &str, budget: &mut Budget) -> Result<Self, SpanError> {
        budget.spend(Glob::bytes(text), 0..text.len()).map(|()| Self::glob(text))
    }

    pub(super) fn regex(text: &str, budget: &mut Budget) -> Result<Self, RegexError> {
        Ok(Self(Kind::Regex(Regex::new(text, budget)?.into())))
    }

    /// Only a regex can fail.
    pub fn matches(&self, text: &str) -> Result<bool, MatchError> {
        match &self.0 {
            Kind::Glob(glob) => Ok(glob.matches(text)),
            Kind::Regex(regex) => regex.matches(text),
        }
    }

    /// The one text that matches, if there is just one.
    pub fn literal(&self) -> Option<&str> {
        self.as_glob()?.literal()
    }

    /// What every match starts with.
    pub fn prefix(&self) -> &str {
        match &self.0 {
            Kind::Glob(glob) => glob.prefix(),
            Kind::Regex(regex) => regex.prefix(),
        }
    }

    /// Whether every text that starts with the [prefix](Self::prefix) is known to match.
    pub fn is_prefix(&self) -> bool {
        self.as_glob().is_some_and(Glob::is_prefix)
    }

    /// A substring that every match contains after its prefix.
    pub fn needle(&self) -> &str {
        self.as_glob().map_or("", Glob::needle)
    }

    /// False if no text that starts with `open` and ends with `close` can match.
    pub fn may_match_between(&self, open: char, close: char) -> bool {
        let suffix = self.as_glob().map_or("", Glob::suffix);
        self.literal() != Some("")
            && self.prefix().chars().next().is_none_or(|first| first == open)
            && suffix.chars().next_back().is_none_or(|last| last == close)
    }

    fn as_glob(&self) -> Option<&Glob> {
        if let Kind::Glob(glob) = &self.0 { Some(glob) } else { None }
    }
}
