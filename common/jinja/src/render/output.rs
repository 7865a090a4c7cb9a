//! The text that a render writes.

use crate::limits::OUTPUT_BYTES;
use crate::{Result, Text, Value, fail, spend};

#[derive(Default)]
pub struct Output {
    pub text: String,
    /// In order. The output of a macro or a `set` block has none: it is one value if it is printed.
    pub pieces: Vec<Piece>,
    pub(super) keeps_pieces: bool,
    /// The template has extended another, so its own text and prints are dropped.
    pub(super) is_muted: bool,
}

/// Where a part of the text came from. It ends where the next begins.
#[derive(Clone)]
pub struct Piece {
    pub start: usize,
    pub file: Text,
    pub line: u32,
    /// It is the template's own text, and was not printed.
    pub is_written: bool,
    /// What the [host](super::Host::printed) has kept of a printed value.
    pub value: Option<Value>,
}

impl Output {
    pub(super) fn with_pieces() -> Self {
        Self { keeps_pieces: true, ..Self::default() }
    }

    /// `piece` is given the start.
    pub(super) fn write(&mut self, text: &str, piece: impl FnOnce(usize) -> Piece) -> Result<()> {
        if self.keeps_pieces {
            spend(size_of::<Piece>())?;
            self.pieces.push(piece(self.text.len()));
        }
        self.push(text)
    }

    pub(super) fn append(&mut self, other: &Self) -> Result<()> {
        if self.keeps_pieces {
            spend(other.pieces.len() * size_of::<Piece>())?;
            let moved =
                |piece: &Piece| Piece { start: self.text.len() + piece.start, ..piece.clone() };
            self.pieces.extend(other.pieces.iter().map(moved));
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
