//! One top-level grain of one record.

use brine_wire::types::packed::{Reader, Token};
use brine_wire::value::Value;

/// A [packed](brine_wire::types::packed) value, exactly as it was registered.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Cell<'a>(pub &'a [u8]);

impl<'a> Cell<'a> {
    /// The scalar, or the start of the list or map. A number that is not plain reads as its text.
    #[inline]
    pub fn token(self) -> Token<'a> {
        Reader::new(self.0).token().unwrap_or(Token::Null)
    }

    /// The text, if the value is a string.
    #[inline]
    pub fn as_str(self) -> Option<&'a str> {
        match self.token() {
            Token::Text(text) if !Reader::new(self.0).is_at_scalar_text() => Some(text),
            _ => None,
        }
    }

    pub fn value(self) -> Value {
        Reader::new(self.0).value().unwrap_or_default()
    }

    pub fn kind(self) -> Kind {
        match self.token() {
            Token::Null => Kind::Null,
            Token::Bool(_) => Kind::Bool,
            Token::Unsigned(_) | Token::Signed(_) => Kind::Integer,
            Token::Float(_) => Kind::Float,
            Token::Text(_) => Kind::Text,
            Token::List(_) => Kind::List,
            Token::Map(_) => Kind::Map,
        }
    }
}

/// The type of a cell's [token](Cell::token).
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Null,
    Bool,
    Integer,
    Float,
    Text,
    List,
    Map,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool => "boolean",
            Self::Integer => "integer",
            Self::Float => "float",
            Self::Text => "text",
            Self::List => "list",
            Self::Map => "map",
        }
    }
}
