//! Splits one row of CSV or TSV into cells.
//!
//! The `csv` crate accepts every input, so one stray quote silently joins rows and resources
//! disappear. Here a quoted cell must be closed, and must end at its closing quote.

use super::error::ReadError;
use super::text::{BYTE_ORDER_MARK, ENCODING_HINT, TextBuffer};

/// More than any spreadsheet has. It bounds the memory used by a line of delimiters.
const MAX_CELLS: usize = 1 << 16;

/// A row's unquoted cells. Only a quoted cell keeps its surrounding white space, and it keeps the
/// input's line endings.
#[derive(Debug, Default)]
pub(crate) struct Row {
    text: String,
    ends: Vec<usize>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum ParseError {
    #[error("the quote that opens cell {0} is never closed; close it, or double it inside quotes")]
    Unclosed(usize),
    #[error(
        "cell {0} goes on after its closing quote; close each quote, and write one inside a cell as \"\""
    )]
    AfterQuote(usize),
    #[error("cell {0} is not valid UTF-8; {ENCODING_HINT}")]
    Encoding(usize),
    #[error("the row has more than {MAX_CELLS} cells")]
    TooWide,
}

/// The result of splitting the row at the start of the buffer.
enum Split {
    /// A whole row of this many bytes, including its line ending.
    Complete(usize),
    /// More input is needed.
    Incomplete { in_quotes: bool },
}

impl Row {
    pub(crate) fn of<'a>(cells: impl Iterator<Item = &'a str>) -> Self {
        let mut row = Self::default();
        for cell in cells {
            row.text.push_str(cell);
            row.ends.push(row.text.len());
        }
        row
    }

    /// Parses the row at the start of `text` into `self`. Returns its length without consuming it.
    pub(crate) fn read(
        &mut self,
        text: &mut TextBuffer<'_>,
        delimiter: u8,
    ) -> Result<Result<usize, ParseError>, ReadError> {
        loop {
            match self.split(text, delimiter) {
                Ok(Split::Complete(len)) => return Ok(Ok(len)),
                Ok(Split::Incomplete { in_quotes: true }) if text.ended() || text.is_full() => {
                    return Ok(Err(ParseError::Unclosed(self.len() + 1)));
                }
                Ok(Split::Incomplete { .. }) => text.read_more()?,
                Err(parse_error) => return Ok(Err(parse_error)),
            }
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(crate) fn cells(&self) -> impl Iterator<Item = &str> {
        self.ends.iter().scan(0, |start, &end| Some(&self.text[std::mem::replace(start, end)..end]))
    }

    fn split(&mut self, text: &TextBuffer<'_>, delimiter: u8) -> Result<Split, ParseError> {
        let (bytes, ended) = (text.rest(), text.ended());
        self.text.clear();
        self.ends.clear();
        let mut rest = bytes.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(bytes);
        loop {
            let Some((quoted, after)) = split_quoted(rest, delimiter) else {
                return Ok(Split::Incomplete { in_quotes: true });
            };
            let end = memchr::memchr2(delimiter, b'\n', after);
            if end.is_none() && !ended {
                return Ok(Split::Incomplete { in_quotes: false });
            }
            let after_quote = bytes.len() - after.len();
            let (bare, after) = after.split_at(end.unwrap_or(after.len()));
            match quoted {
                None => self.text.push_str(self.decode_cell(bare)?.trim()),
                Some(inner) if bare.trim_ascii().is_empty() => {
                    let inner = text.original_bytes(after_quote - 1 - inner.len()..after_quote - 1);
                    self.text.push_str(&self.decode_cell(&inner)?.replace("\"\"", "\""));
                }
                Some(_) => return Err(ParseError::AfterQuote(self.len() + 1)),
            }
            if self.len() == MAX_CELLS {
                return Err(ParseError::TooWide);
            }
            self.ends.push(self.text.len());
            rest = after.get(1..).unwrap_or_default();
            if after.first() != Some(&delimiter) {
                return Ok(Split::Complete(bytes.len() - rest.len()));
            }
        }
    }

    fn decode_cell<'a>(&self, cell: &'a [u8]) -> Result<&'a str, ParseError> {
        str::from_utf8(cell).map_err(|_| ParseError::Encoding(self.len() + 1))
    }
}

/// Returns a cell's quoted content, if it starts with a quote, and the bytes that follow. `None` if
/// the quote is not closed.
fn split_quoted(cell: &[u8], delimiter: u8) -> Option<(Option<&[u8]>, &[u8])> {
    let padding =
        cell.iter().take_while(|&&byte| matches!(byte, b' ' | b'\t') && byte != delimiter);
    let Some(inner) = cell[padding.count()..].strip_prefix(b"\"") else {
        return Some((None, cell));
    };
    let mut end = memchr::memchr(b'"', inner)?;
    while inner.get(end + 1) == Some(&b'"') {
        end += 2 + memchr::memchr(b'"', &inner[end + 2..])?;
    }
    let (inner, after) = (&inner[..end], &inner[end + 1..]);
    // Programs print tab-separated text without quoting, so in TSV `"big" disk` is literal.
    let is_literal = delimiter == b'\t'
        && memchr::memchr2(b'\t', b'\n', inner).is_none()
        && after.iter().find(|&&byte| byte != b' ').is_some_and(|byte| !b"\t\n".contains(byte));
    Some(if is_literal { (None, cell) } else { (Some(inner), after) })
}
