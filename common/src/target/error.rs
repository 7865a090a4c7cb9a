//! What can be wrong with a target, and how it is shown.

use std::fmt;
use std::ops::Range;

use crate::terminal::neutralise;

/// The most characters that are shown before a fault, and from its start on.
const SHOWN: usize = 60;

/// A malformed target. It is shown as the reason, then the text with a mark under the fault, then
/// the same for each nodegroup on the way to it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub struct TargetError {
    reason: String,
    /// From the target itself to the innermost nodegroup.
    places: Vec<Place>,
}

/// A regex that could not decide. This is never taken for "no match", which `not` would turn into
/// a match.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the regex {} backtracks too much; make it simpler", neutralise(.regex))]
pub struct MatchError {
    pub(super) regex: String,
}

/// A reason, and the bytes that it is about within some text.
#[derive(Debug, Clone)]
pub(super) struct Fault {
    pub(super) reason: String,
    pub(super) span: Range<usize>,
}

impl Fault {
    pub(super) fn new(span: Range<usize>, reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), span }
    }

    /// The same fault in a text that has `bytes` more in front.
    pub(super) fn shifted(self, bytes: usize) -> Self {
        Self { span: self.span.start + bytes..self.span.end + bytes, ..self }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct Place {
    nodegroup: Option<String>,
    text: String,
    span: Range<usize>,
}

impl TargetError {
    pub(super) fn new(text: &str, Fault { reason, span }: Fault) -> Self {
        Self { reason, places: vec![Place { nodegroup: None, text: text.to_owned(), span }] }
    }

    /// Says that the error lies in the nodegroup `name`, which `span` of `text` refers to.
    pub(super) fn through(mut self, name: &str, text: &str, span: Range<usize>) -> Self {
        self.places[0].nodegroup = Some(name.to_owned());
        self.places.insert(0, Place { nodegroup: None, text: text.to_owned(), span });
        self
    }
}

impl fmt::Display for TargetError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the target is malformed: {}", neutralise(&self.reason))?;
        for Place { nodegroup, text, span } in &self.places {
            if let Some(name) = nodegroup {
                write!(f, "\nin the nodegroup {}:", neutralise(name))?;
            }
            let start = text.floor_char_boundary(span.start);
            let from = text[..start].char_indices().nth_back(SHOWN).map_or(0, |(at, _)| at);
            let to =
                text[start..].char_indices().nth(SHOWN).map_or(text.len(), |(at, _)| start + at);
            let dots = |cut| if cut { "..." } else { "" };
            let before = format!("{}{}", dots(from > 0), neutralise(&text[from..start]));
            let marked =
                neutralise(&text[start..text.ceil_char_boundary(span.end.clamp(start, to))]);
            write!(f, "\n    {before}{}{}", neutralise(&text[start..to]), dots(to < text.len()))?;
            let (indent, width) = (before.chars().count(), marked.chars().count().max(1));
            write!(f, "\n    {}{}", " ".repeat(indent), "^".repeat(width))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mark_stays_under_the_fault_when_controls_are_neutralised() {
        let error = TargetError::new("é\u{1b}[2J bad", Fault::new(7..10, "no\u{7}"));
        let expected = "the target is malformed: no?\n    é?[2J bad\n          ^^^";
        assert_eq!(error.to_string(), expected);
    }

    #[test]
    fn a_long_target_is_shown_around_its_fault() {
        let text = format!("{0}!{0}", "x".repeat(5000));
        let shown = TargetError::new(&text, Fault::new(5000..5001, "no")).to_string();
        let lines: Vec<_> = shown.lines().collect();
        assert_eq!(lines[1].find('!'), lines[2].find('^'));
        assert!(lines[1].len() < 140 && lines[1].ends_with("x..."), "{shown}");
    }
}
