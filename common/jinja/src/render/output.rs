//! The text that a render writes.

use crate::limits::OUTPUT_BYTES;
use crate::{Result, Text, Value, fail, spend};

#[derive(Default)]
pub struct Output {
    pub text: String,
    /// The origin of each part of the text, in order. The output of a macro or `set` block has no
    /// spans, and counts as one value when printed.
    pub spans: Vec<Span>,
    pub(super) keeps_spans: bool,
    /// Set once the template extends another, after which its own output is discarded.
    pub(super) is_muted: bool,
}

/// The origin of a part of the output. It ends where the next span starts.
#[derive(Clone)]
pub struct Span {
    pub start: usize,
    pub file: Text,
    pub line: u32,
    /// Whether this is literal template text rather than a printed value.
    pub is_literal: bool,
    /// What the [host](super::Host::printed) returned for a printed value.
    pub value: Option<Value>,
}

impl Output {
    pub(super) fn with_spans() -> Self {
        Self { keeps_spans: true, ..Self::default() }
    }

    /// Appends text. `span` is called with the text's start offset.
    pub(super) fn write(&mut self, text: &str, span: impl FnOnce(usize) -> Span) -> Result<()> {
        if self.keeps_spans {
            spend(size_of::<Span>())?;
            self.spans.push(span(self.text.len()));
        }
        self.push(text)
    }

    pub(super) fn append(&mut self, other: &Self) -> Result<()> {
        if self.keeps_spans {
            spend(other.spans.len() * size_of::<Span>())?;
            let moved = |span: &Span| Span { start: self.text.len() + span.start, ..span.clone() };
            self.spans.extend(other.spans.iter().map(moved));
        }
        self.push(&other.text)
    }

    fn push(&mut self, text: &str) -> Result<()> {
        if self.text.len() + text.len() > OUTPUT_BYTES {
            fail!("the text is larger than the limit of {} MiB", OUTPUT_BYTES >> 20);
        }
        spend(text.len()).map(|()| self.text.push_str(text))
    }

    pub(super) fn into_value(self, is_markup: bool) -> Value {
        if is_markup { Value::Markup(self.text.into()) } else { self.text.into() }
    }
}
