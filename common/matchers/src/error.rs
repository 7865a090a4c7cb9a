//! Errors in parsing and matching targets.

use std::fmt;
use std::ops::Range;

use brine_runtime::terminal::sanitize;

/// The most characters shown on each side of the start of an error.
const CONTEXT_CHARS: usize = 60;

/// A malformed target. It is displayed as the reason, then the text with carets under the error,
/// then the same for each nodegroup that leads to it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub struct TargetError {
    reason: String,
    /// From the target itself to the innermost nodegroup.
    locations: Vec<Location>,
}

/// A regex exceeded its backtracking limit. This never counts as "no match", which `not` would turn
/// into a match.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the regex {} backtracks too much; make it simpler", sanitize(.regex))]
pub struct MatchError {
    pub(super) regex: String,
}

/// An error message and the byte range that it refers to.
#[derive(Debug, Clone)]
pub(super) struct SpanError {
    pub(super) reason: String,
    pub(super) span: Range<usize>,
}

impl SpanError {
    pub(super) fn new(span: Range<usize>, reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), span }
    }

    /// Moves the span `bytes` to the right.
    pub(super) fn shifted(self, bytes: usize) -> Self {
        Self { span: self.span.start + bytes..self.span.end + bytes, ..self }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct Location {
    nodegroup: Option<String>,
    text: String,
    span: Range<usize>,
}

impl TargetError {
    pub(super) fn new(text: &str, SpanError { reason, span }: SpanError) -> Self {
        Self { reason, locations: vec![Location { nodegroup: None, text: text.to_owned(), span }] }
    }

    /// Records that the error is inside the nodegroup `name`, which `span` of `text` refers to.
    pub(super) fn in_nodegroup(mut self, name: &str, text: &str, span: Range<usize>) -> Self {
        self.locations[0].nodegroup = Some(name.to_owned());
        self.locations.insert(0, Location { nodegroup: None, text: text.to_owned(), span });
        self
    }
}

impl fmt::Display for TargetError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the target is malformed: {}", sanitize(&self.reason))?;
        for Location { nodegroup, text, span } in &self.locations {
            if let Some(name) = nodegroup {
                write!(f, "\nin the nodegroup {}:", sanitize(name))?;
            }
            let start = text.floor_char_boundary(span.start);
            let from = text[..start].char_indices().nth_back(CONTEXT_CHARS).map_or(0, |(at, _)| at);
            let to = text[start..]
                .char_indices()
                .nth(CONTEXT_CHARS)
                .map_or(text.len(), |(at, _)| start + at);
            let dots = |cut| if cut { "..." } else { "" };
            let before = format!("{}{}", dots(from > 0), sanitize(&text[from..start]));
            let marked = sanitize(&text[start..text.ceil_char_boundary(span.end.clamp(start, to))]);
            write!(f, "\n    {before}{}{}", sanitize(&text[start..to]), dots(to < text.len()))?;
            let (indent, width) = (before.chars().count(), marked.chars().count().max(1));
            write!(f, "\n    {}{}", " ".repeat(indent), "^".repeat(width))?;
        }
        Ok(())
    }
}

#[derive(Debug)]
pub(super) enum RegexError {
    /// Python refuses it too.
    Invalid(SpanError),
    /// Python may accept it, so it must be an error instead of matching nothing.
    Unsupported(SpanError),
}

impl From<RegexError> for SpanError {
    fn from(
        (RegexError::Invalid(span_error) | RegexError::Unsupported(span_error)): RegexError,
    ) -> Self {
        span_error
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_caret_stays_under_the_error_when_controls_are_sanitized() {
        let error = TargetError::new("é\u{1b}[2J bad", SpanError::new(7..10, "no\u{7}"));
        let expected = "the target is malformed: no?\n    é?[2J bad\n          ^^^";
        assert_eq!(error.to_string(), expected);
    }

    #[test]
    fn a_long_target_is_shown_around_its_error() {
        let text = format!("{0}!{0}", "x".repeat(5000));
        let shown = TargetError::new(&text, SpanError::new(5000..5001, "no")).to_string();
        let lines: Vec<_> = shown.lines().collect();
        assert_eq!(lines[1].find('!'), lines[2].find('^'));
        assert!(lines[1].len() < 140 && lines[1].ends_with("x..."), "{shown}");
    }
}
