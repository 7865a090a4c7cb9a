//! Carries documents to their destination, whole or piece by piece.

use std::io::{self, BufWriter, Write};

use brine_wire::value::Value;

use super::{Brackets, Format, Layout};

const BUFFER_BYTES: usize = 64 << 10;

/// Buffers what it prints. [`print`](Self::print) and the `end_*` methods flush; after the others,
/// [`flush`](Self::flush) before waiting for more and before ending.
pub struct Printer {
    out: BufWriter<Destination>,
    format: Option<Format>,
    layout: Box<dyn Layout>,
    /// Where the layout writes. Between calls it holds only whitespace, which is kept back because
    /// a document loses all of it at its end.
    page: String,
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
        Self { out, format, layout, page: String::new(), empty: true, blank: true }
    }

    /// The format that `--out` asked for.
    pub fn format(&self) -> Option<Format> {
        self.format
    }

    /// Prints one whole document.
    pub fn print(&mut self, value: &Value) -> io::Result<()> {
        self.layout.document(&mut self.page, value);
        self.end_document()?;
        self.flush()
    }

    /// Prints one answer of a stream, as the document `{key: value}`.
    pub fn entry(&mut self, key: &str, value: &Value) -> io::Result<()> {
        self.layout.map_entry(&mut self.page, true, key, value);
        self.layout.end(&mut self.page, Brackets::MAP, false);
        self.end_document()
    }

    /// Starts a map that is printed entry by entry. With its keys in order, the text is what
    /// [`print`](Self::print) gives for the whole.
    pub(super) fn begin_map(&mut self) -> io::Result<()> {
        self.end_document()
    }

    pub(super) fn map_entry(&mut self, key: &str, value: &Value) -> io::Result<()> {
        self.layout.map_entry(&mut self.page, std::mem::take(&mut self.empty), key, value);
        self.write_page()
    }

    pub(super) fn end_map(&mut self) -> io::Result<()> {
        self.end(Brackets::MAP)
    }

    /// Prints `{outer: {key: value, ...}}` entry by entry. It needs at least one.
    pub fn inner_entry(&mut self, outer: &str, key: &str, value: &Value) -> io::Result<()> {
        self.layout.inner_entry(&mut self.page, outer, std::mem::take(&mut self.empty), key, value);
        self.write_page()
    }

    pub fn end_inner(&mut self) -> io::Result<()> {
        self.layout.end_inner(&mut self.page);
        self.end_document()?;
        self.flush()
    }

    /// Starts a list of strings that is printed member by member.
    pub fn begin_list(&mut self) -> io::Result<()> {
        self.end_document()
    }

    pub fn list_text(&mut self, text: &str) -> io::Result<()> {
        self.layout.list_text(&mut self.page, std::mem::take(&mut self.empty), text);
        self.write_page()
    }

    pub fn end_list(&mut self) -> io::Result<()> {
        self.end(Brackets::LIST)
    }

    /// The destination, for use between documents. Nothing written here is neutralised.
    pub fn raw(&mut self) -> &mut dyn Write {
        &mut self.out
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    fn end(&mut self, brackets: Brackets) -> io::Result<()> {
        self.layout.end(&mut self.page, brackets, self.empty);
        self.end_document()?;
        self.flush()
    }

    fn end_document(&mut self) -> io::Result<()> {
        self.write_page()?;
        self.page.clear();
        self.empty = true;
        if std::mem::replace(&mut self.blank, true) { Ok(()) } else { self.out.write_all(b"\n") }
    }

    fn write_page(&mut self) -> io::Result<()> {
        let visible = self.page.trim_end().len();
        self.blank &= visible == 0;
        self.out.write_all(self.page.drain(..visible).as_str().as_bytes())
    }
}

/// Puts its name in its errors, and keeps their kind.
struct Destination {
    writer: Box<dyn Write + Send>,
    name: String,
}

impl Destination {
    fn explain(&self, error: &io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("cannot write to {}: {error}", self.name))
    }
}

impl Write for Destination {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes).map_err(|error| self.explain(&error))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush().map_err(|error| self.explain(&error))
    }
}
