//! A bounded buffer over a source's text, normalized to UTF-8 with LF line endings.

use std::borrow::Cow;
use std::io::{ErrorKind, Read};
use std::ops::Range;

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};

use super::error::{LineNumber, ReadError};

const BLOCK_BYTES: usize = 64 << 10;

/// The maximum text size of one record. Escapes make the text longer than the encoded record.
const WINDOW_BYTES: usize = 4 * brine_wire::limits::RECORD_BYTES;

pub(crate) const BYTE_ORDER_MARK: &str = "\u{feff}";

/// The advice for text that is not valid UTF-8.
pub(crate) const ENCODING_HINT: &str =
    "save it as UTF-8, or name its encoding with a line such as `encoding: windows-1252`";

/// The magic bytes of formats that are often mistaken for text.
const BINARY_SIGNATURES: [(&[u8], &str); 6] = [
    (b"PK\x03\x04", "a spreadsheet or a zip archive"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook"),
    (b"\x1f\x8b", "compressed with gzip"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"\xff\xfe\0\0", "UTF-32"),
    (b"\0\0\xfe\xff", "UTF-32"),
];

/// The original form of one buffered byte.
#[derive(Clone, Copy, PartialEq)]
enum LineEnding {
    Same,
    Cr,
    CrLf,
}

/// A parser inspects [`rest`](Self::rest), calls [`read_more`](Self::read_more) until that holds a
/// whole record, and then calls [`consume`](Self::consume). UTF-8 input is not validated.
pub(crate) struct TextBuffer<'a> {
    input: &'a mut dyn Read,
    block: Vec<u8>,
    /// `None` for UTF-8.
    decoder: Option<Decoder>,
    window: Vec<u8>,
    /// The original form of each byte in `window`, up to the last one that was a CR or CRLF.
    line_endings: Vec<LineEnding>,
    start: usize,
    line: u64,
    column: usize,
    after_cr: bool,
    ended: bool,
}

impl<'a> TextBuffer<'a> {
    /// A byte order mark overrides `encoding`.
    pub(crate) fn open(
        input: &'a mut dyn Read,
        encoding: Option<&'static Encoding>,
    ) -> Result<Self, ReadError> {
        let mut text = Self {
            input,
            block: vec![0; BLOCK_BYTES],
            decoder: None,
            window: Vec::new(),
            line_endings: Vec::new(),
            start: 0,
            line: 1,
            column: 0,
            after_cr: false,
            ended: false,
        };
        let mut len = 0;
        while len < 4 && !text.ended {
            len += text.read_block(len)?;
        }
        let head = &text.block[..len];
        let signature = BINARY_SIGNATURES.iter().find(|(magic, _)| head.starts_with(magic));
        let begins_with_nul = encoding.is_none() && head.iter().take(2).any(|&byte| byte == 0);
        if let Some(what) = signature
            .map(|(_, what)| *what)
            .or(begins_with_nul.then_some("not text, or UTF-16 without a byte order mark"))
        {
            return Err(ReadError::Message(format!(
                "it is {what}; save it as CSV or JSON, in UTF-8"
            )));
        }
        // Not `encoding_rs_io`, which would replace damaged text instead of failing.
        let encoding = Encoding::for_bom(head).map(|(encoding, _)| encoding).or(encoding);
        text.decoder = encoding.filter(|&it| it != UTF_8).map(Encoding::new_decoder);
        text.append_block(len)?;
        loop {
            match text.rest() {
                rest if rest.starts_with(BYTE_ORDER_MARK.as_bytes()) => {
                    text.start += BYTE_ORDER_MARK.len()
                }
                rest if BYTE_ORDER_MARK.as_bytes().starts_with(rest) && !text.ended => {
                    text.read_more()?
                }
                _ => return Ok(text),
            }
        }
    }

    /// The text that has been read and not yet consumed.
    pub(crate) fn rest(&self) -> &[u8] {
        &self.window[self.start..]
    }

    /// A range of [`rest`](Self::rest), with the input's original line endings.
    pub(crate) fn original_bytes(&self, part: Range<usize>) -> Cow<'_, [u8]> {
        let from = self.start + part.start;
        let bytes = &self.rest()[part];
        if from >= self.line_endings.len() || memchr::memchr(b'\n', bytes).is_none() {
            return bytes.into();
        }
        let mut written = Vec::with_capacity(bytes.len());
        for (index, &byte) in (from..).zip(bytes) {
            match self.line_endings.get(index) {
                Some(LineEnding::Cr) => written.push(b'\r'),
                Some(LineEnding::CrLf) => written.extend(b"\r\n"),
                Some(LineEnding::Same) | None => written.push(byte),
            }
        }
        written.into()
    }

    /// Whether nothing follows [`rest`](Self::rest).
    pub(crate) fn ended(&self) -> bool {
        self.ended
    }

    /// The line on which [`rest`](Self::rest) starts.
    pub(crate) fn line_number(&self) -> LineNumber {
        LineNumber(self.line)
    }

    /// The line of a byte of [`rest`](Self::rest), and how many bytes precede it on that line.
    pub(crate) fn position(&self, index: usize) -> (LineNumber, usize) {
        let before = self.rest().get(..index).unwrap_or(self.rest());
        let (line, column) = memchr::memchr_iter(b'\n', before)
            .fold((self.line, self.column + before.len()), |(line, _), end| {
                (line + 1, before.len() - end - 1)
            });
        (LineNumber(line), column)
    }

    pub(crate) fn consume(&mut self, len: usize) {
        (LineNumber(self.line), self.column) = self.position(len);
        self.start += len;
    }

    /// Reads until [`rest`](Self::rest) holds a whole line, and returns its length without the LF.
    pub(crate) fn line_len(&mut self) -> Result<usize, ReadError> {
        loop {
            match memchr::memchr(b'\n', self.rest()) {
                None if !self.ended => self.read_more()?,
                end => return Ok(end.unwrap_or(self.rest().len())),
            }
        }
    }

    /// Consumes white space, and returns the next byte without consuming it.
    pub(crate) fn skip_whitespace(&mut self) -> Result<Option<u8>, ReadError> {
        loop {
            match self.rest().first() {
                Some(b'\n') => {
                    (self.start, self.line, self.column) = (self.start + 1, self.line + 1, 0)
                }
                Some(b' ' | b'\t') => (self.start, self.column) = (self.start + 1, self.column + 1),
                Some(&byte) => return Ok(Some(byte)),
                None if self.ended => return Ok(None),
                None => self.read_more()?,
            }
        }
    }

    /// Returns the next `count` bytes that are not white space, or fewer at the end of input.
    /// Consumes only the blank lines before them.
    pub(crate) fn peek_non_whitespace(&mut self, count: usize) -> Result<Vec<u8>, ReadError> {
        loop {
            let blank = self.rest().len() - self.rest().trim_ascii_start().len();
            self.consume(memchr::memrchr(b'\n', &self.rest()[..blank]).map_or(0, |end| end + 1));
            let visible = self.rest().iter().copied().filter(|byte| !byte.is_ascii_whitespace());
            let found: Vec<_> = visible.take(count).collect();
            if found.len() == count || self.ended {
                return Ok(found);
            }
            self.read_more()?;
        }
    }

    /// Whether [`rest`](Self::rest) has reached its size limit.
    pub(crate) fn is_full(&self) -> bool {
        self.rest().len() > WINDOW_BYTES
    }

    /// Reads one more block of input, or sets [`ended`](Self::ended).
    pub(crate) fn read_more(&mut self) -> Result<(), ReadError> {
        if self.is_full() {
            let why = "the record has more than 4 MiB of text, and the limit is 1 MiB once encoded";
            return Err(ReadError::AtLine(self.line_number(), why.into()));
        }
        self.line_endings.drain(..self.start.min(self.line_endings.len()));
        self.window.drain(..std::mem::take(&mut self.start));
        let len = self.read_block(0)?;
        self.append_block(len)
    }

    fn read_block(&mut self, from: usize) -> Result<usize, ReadError> {
        loop {
            match self.input.read(&mut self.block[from..]) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => return Ok(result.inspect(|&len| self.ended = len == 0)?),
            }
        }
    }

    fn append_block(&mut self, len: usize) -> Result<(), ReadError> {
        let block = &self.block[..len];
        let Some(decoder) = &mut self.decoder else {
            append_lines(&mut self.window, &mut self.line_endings, block, &mut self.after_cr);
            return Ok(());
        };
        // A byte becomes at most three, and the decoder may hold three from the last block.
        let mut decoded = vec![0; 3 * len + 16];
        let (result, _, written) =
            decoder.decode_to_utf8_without_replacement(block, &mut decoded, self.ended);
        let encoding = decoder.encoding();
        decoded.truncate(written);
        append_lines(&mut self.window, &mut self.line_endings, &decoded, &mut self.after_cr);
        if result != DecoderResult::InputEmpty {
            let why = match encoding.name() {
                "UTF-16LE" | "UTF-16BE" => {
                    "the text is not valid UTF-16; save it again, as UTF-8".into()
                }
                name => format!("the text is not valid {name}; correct `encoding`"),
            };
            return Err(ReadError::AtLine(self.position(usize::MAX).0, why));
        }
        Ok(())
    }
}

/// Appends `bytes`, converting each CRLF and CR to LF. A CRLF may be split across two calls.
fn append_lines(
    window: &mut Vec<u8>,
    line_endings: &mut Vec<LineEnding>,
    mut bytes: &[u8],
    after_cr: &mut bool,
) {
    while !bytes.is_empty() {
        if std::mem::take(after_cr) && bytes[0] == b'\n' {
            bytes = &bytes[1..];
            if let Some(last) = line_endings.last_mut() {
                *last = LineEnding::CrLf;
            }
        }
        let Some(end) = memchr::memchr(b'\r', bytes) else {
            return window.extend_from_slice(bytes);
        };
        window.extend_from_slice(&bytes[..end]);
        line_endings.resize(window.len(), LineEnding::Same);
        line_endings.push(LineEnding::Cr);
        window.push(b'\n');
        (bytes, *after_cr) = (&bytes[end + 1..], true);
    }
}
