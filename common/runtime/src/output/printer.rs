//! Writes documents to standard output or a file, whole or streamed.

use std::io::{self, BufWriter, Write};

use brine_wire::value::Value;

use super::{Brackets, Format, Layout};

const BUFFER_BYTES: usize = 64 << 10;

/// Buffered output. [`print`](Self::print) and the `end_*` methods flush. After any other method,
/// call [`flush`](Self::flush) before waiting for more input and before exiting.
pub struct Printer {
    out: BufWriter<Destination>,
    format: Option<Format>,
    layout: Box<dyn Layout>,
    /// The layout's output. Between calls it holds only trailing whitespace, which is dropped if
    /// the document ends there.
    buf: String,
    /// Whether the open document has no entry or member yet.
    empty: bool,
    /// Whether the open document has printed nothing yet.
    blank: bool,
}

impl Printer {
    pub(super) fn new(
        writer: impl Write + Send + 'static,
        name: String,
        format: Option<Format>,
        layout: Box<dyn Layout>,
    ) -> Self {
        let destination = Destination { writer: Box::new(writer), name };
        let out = BufWriter::with_capacity(BUFFER_BYTES, destination);
        Self { out, format, layout, buf: String::new(), empty: true, blank: true }
    }

    /// The format that `--out` asked for.
    pub fn format(&self) -> Option<Format> {
        self.format
    }

    /// Prints one whole document.
    pub fn print(&mut self, value: &Value) -> io::Result<()> {
        self.layout.document(&mut self.buf, value);
        self.end_document()?;
        self.flush()
    }

    /// Prints one result of a stream, as the document `{key: value}`.
    pub fn entry(&mut self, key: &str, value: &Value) -> io::Result<()> {
        self.layout.map_entry(&mut self.buf, true, key, value);
        self.layout.end(&mut self.buf, Brackets::MAP, false);
        self.end_document()
    }

    /// Starts a streamed map. With sorted keys, the text is the same as [`print`](Self::print)
    /// gives for the whole map.
    pub(super) fn begin_map(&mut self) -> io::Result<()> {
        self.end_document()
    }

    pub(super) fn map_entry(&mut self, key: &str, value: &Value) -> io::Result<()> {
        self.layout.map_entry(&mut self.buf, std::mem::take(&mut self.empty), key, value);
        self.write_buf()
    }

    pub(super) fn end_map(&mut self) -> io::Result<()> {
        self.end(Brackets::MAP)
    }

    /// Prints `{outer: {key: value, ...}}` entry by entry. It needs at least one.
    pub fn inner_entry(&mut self, outer: &str, key: &str, value: &Value) -> io::Result<()> {
        self.layout.inner_entry(&mut self.buf, outer, std::mem::take(&mut self.empty), key, value);
        self.write_buf()
    }

    pub fn end_inner(&mut self) -> io::Result<()> {
        self.layout.end_inner(&mut self.buf);
        self.end_document()?;
        self.flush()
    }

    /// Starts a list of strings that is printed member by member.
    pub fn begin_list(&mut self) -> io::Result<()> {
        self.end_document()
    }

    pub fn list_text(&mut self, text: &str) -> io::Result<()> {
        self.layout.list_text(&mut self.buf, std::mem::take(&mut self.empty), text);
        self.write_buf()
    }

    pub fn end_list(&mut self) -> io::Result<()> {
        self.end(Brackets::LIST)
    }

    /// The underlying writer, for use between documents. Nothing written here is sanitized.
    pub fn raw(&mut self) -> &mut dyn Write {
        &mut self.out
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    fn end(&mut self, brackets: Brackets) -> io::Result<()> {
        self.layout.end(&mut self.buf, brackets, self.empty);
        self.end_document()?;
        self.flush()
    }

    fn end_document(&mut self) -> io::Result<()> {
        self.write_buf()?;
        self.buf.clear();
        self.empty = true;
        if std::mem::replace(&mut self.blank, true) { Ok(()) } else { self.out.write_all(b"\n") }
    }

    fn write_buf(&mut self) -> io::Result<()> {
        let visible = self.buf.trim_end().len();
        self.blank &= visible == 0;
        self.out.write_all(self.buf.drain(..visible).as_str().as_bytes())
    }
}

/// A writer that adds its name to errors, and preserves their kind.
struct Destination {
    writer: Box<dyn Write + Send>,
    name: String,
}

impl Destination {
    fn add_context(&self, error: &io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("cannot write to {}: {error}", self.name))
    }
}

impl Write for Destination {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes).map_err(|error| self.add_context(&error))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush().map_err(|error| self.add_context(&error))
    }
}
