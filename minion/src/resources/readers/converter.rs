//! Runs the child process that converts workbooks, YAML and jq expressions, and reads its output.
//! [`brine_convert`] describes the other side.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::process::{Child, Command, Stdio};

use brine_convert::{Origin, Request, limits};
use brine_runtime::process::describe_exit;

use super::error::{Location, ReadError};
use super::id_field::IdField;
use super::json::Packer;
use super::records::Emit;
use super::text::TextBuffer;

/// A converter that has been given its input. Reading its output gives an error instead of EOF if it
/// fails. It is killed when it is dropped.
pub(super) struct Converter {
    child: Child,
    /// What it does, as the subject of an error.
    task: &'static str,
}

impl Converter {
    /// Passes it `input` as it is.
    pub(super) fn of_bytes(request: &Request, input: &mut dyn Read) -> Result<Self, ReadError> {
        let mut input = BufReader::with_capacity(64 << 10, input);
        let mut converter = Self::start(request)?;
        while let block @ [_, ..] = input.fill_buf()?
            && converter.feed(block)?
        {
            let len = block.len();
            input.consume(len);
        }
        converter.child.stdin = None;
        Ok(converter)
    }

    /// Passes it the rest of `text`, with its line numbers.
    pub(super) fn of_text(request: &Request, text: &mut TextBuffer<'_>) -> Result<Self, ReadError> {
        let mut converter = Self::start(request)?;
        let mut is_reading = true;
        for _ in 1..text.line_number().0 {
            is_reading = is_reading && converter.feed(b"\n")?;
        }
        while is_reading && converter.feed(text.rest())? && !text.ended() {
            text.consume(text.rest().len());
            text.read_more()?;
        }
        converter.child.stdin = None;
        Ok(converter)
    }

    fn start(request: &Request) -> io::Result<Self> {
        let program = std::env::current_exe()?.with_file_name("brine-call");
        let mut command = Command::new(&program);
        command.arg(brine_convert::FLAG).arg(serde_json::to_string(request)?).env_clear();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = command.spawn().map_err(|error| {
            io::Error::other(format!(
                "{}, which converts it, cannot be started: {error}",
                program.display()
            ))
        })?;
        let task = match request {
            Request::Select { .. } | Request::Evaluate { .. } => "the jq expression",
            Request::Yaml { .. } | Request::Workbook { .. } => "reading it",
        };
        Ok(Self { child, task })
    }

    /// Returns false once the converter has stopped reading. Its output then says why.
    fn feed(&mut self, bytes: &[u8]) -> io::Result<bool> {
        match self.child.stdin.as_mut().expect("the input is still open").write_all(bytes) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
            written => written.map(|()| true),
        }
    }

    /// Emits the records of a `Select` or `Yaml` request.
    pub(super) fn read_records(
        mut self,
        id_field: &IdField,
        emit: &mut Emit<'_>,
    ) -> Result<(), ReadError> {
        let (mut text, mut packer) = (TextBuffer::open(&mut self, None)?, Packer::new(id_field));
        let mut is_first = true;
        while text.skip_whitespace()?.is_some() {
            let len = text.line_len()?;
            let origin: Origin =
                serde_json::from_slice(&text.rest()[..len]).map_err(io::Error::from)?;
            text.consume(len);
            text.skip_whitespace()?;
            let (location, key) = match &origin {
                Origin::Result(number) => (Location::record(*number), None),
                Origin::Document(line) | Origin::Member(line) => (Location::line(*line), None),
                Origin::Entry(line, key) => (Location::line(*line), Some(key.as_str())),
            };
            let may_hold_records =
                std::mem::take(&mut is_first) && matches!(origin, Origin::Document(_));
            let len =
                packer.read(&mut text, key, may_hold_records).map_err(|error| match error {
                    ReadError::AtLine(_, why) => ReadError::At(location, why),
                    other => other,
                })?;
            emit(&packer.id, &packer.packed, location)?;
            text.consume(len);
        }
        Ok(())
    }

    fn wait(&mut self) -> io::Result<()> {
        let mut message = Vec::new();
        if let Some(stderr) = &mut self.child.stderr {
            stderr.read_to_end(&mut message)?;
        }
        let status = self.child.wait()?;
        Err(io::Error::other(match (status.code(), limits::exceeded(status)) {
            (Some(0), _) => return Ok(()),
            (Some(1), _) => String::from_utf8_lossy(&message).into_owned(),
            (_, Some(limit)) => format!("{} {limit}", self.task),
            (_, None) => format!("the converter failed: {}", describe_exit(status)),
        }))
    }
}

impl Read for Converter {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.child.stdout.as_mut().expect("the output is piped").read(buffer)? {
            0 if !buffer.is_empty() => self.wait().map(|()| 0),
            len => Ok(len),
        }
    }
}

impl Drop for Converter {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
