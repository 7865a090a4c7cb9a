//! Converts the sources that cannot be streamed: workbooks, YAML, and the input of a jq expression.
//!
//! A conversion may need any amount of time, memory or stack, so it runs in a child process with
//! [`limits`]. That process is `brine-call --convert REQUEST`, which keeps this code out of the
//! daemon. It reads all of its standard input before it writes, and on failure exits with status 1
//! and the reason on standard error.

#[cfg(test)]
mod fuzz;
mod jq;
pub mod limits;
mod workbook;
mod yaml;

use std::io::{self, BufWriter, Read, Write};
use std::process::ExitCode;
use std::thread;

use anyhow::{Result, anyhow, ensure};
use brine_runtime::panics;
use serde::{Deserialize, Serialize};

pub use workbook::{Cell, CellKind, SheetRow, column_name};

/// The first argument of `brine-call` that makes it a converter.
pub const FLAG: &str = "--convert";

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Writes two lines for each record that a jq expression gives: its [`Origin`], and its JSON.
    Select { expression: String, is_yaml: bool },
    /// Writes each result of a jq expression as a line of JSON.
    Evaluate { expression: String, is_yaml: bool },
    /// Writes the records of a YAML file, as `Select` does. A map with one of `id_keys` is a record.
    Yaml { id_keys: Vec<String> },
    /// Writes a line with a [`SheetRow`] for each row that is not empty.
    Workbook { sheet: Option<String> },
}

/// Where a record comes from.
#[derive(Debug, Serialize, Deserialize)]
pub enum Origin {
    /// Its place among an expression's results, from 1.
    Result(u64),
    /// The line of a whole document.
    Document(u64),
    /// The line of a list's member.
    Member(u64),
    /// The line and the key of an entry in a map by id.
    Entry(u64, String),
}

impl Request {
    /// The size limit of the input, and what to say when it is exceeded.
    pub fn input_limit(&self) -> (u64, &'static str) {
        match self {
            Self::Select { is_yaml: false, .. } | Self::Evaluate { is_yaml: false, .. } => (
                64 << 20,
                "it is larger than 64 MiB, the limit for a jq expression; a plain path such as \
                 `.items[]` has no limit",
            ),
            Self::Workbook { .. } => {
                (64 << 20, "it is larger than 64 MiB, the limit for a workbook; CSV has no limit")
            }
            _ => (32 << 20, "it is larger than 32 MiB, the limit for YAML; JSON has no limit"),
        }
    }

    /// The size of the input once it is unpacked.
    fn unpacked_size(&self, input: &[u8]) -> Result<u64> {
        match self {
            Self::Workbook { .. } => workbook::check_archive(input),
            _ => Ok(input.len() as u64),
        }
    }

    fn convert(&self, input: &[u8], out: &mut dyn Write) -> Result<()> {
        let json = |is_yaml: bool| -> Result<std::borrow::Cow<'_, [u8]>> {
            Ok(if is_yaml { yaml::to_json(input)?.into() } else { input.into() })
        };
        match self {
            Self::Select { expression, is_yaml } => jq::select(expression, &json(*is_yaml)?, out),
            Self::Evaluate { expression, is_yaml } => {
                jq::evaluate(expression, &json(*is_yaml)?, out)
            }
            Self::Yaml { id_keys } => yaml::write_records(input, id_keys, out),
            Self::Workbook { sheet } => workbook::write_rows(input, sheet.as_deref(), out),
        }
    }
}

/// Runs this process as a converter, if its first argument is [`FLAG`].
pub fn run_if_requested() -> Option<ExitCode> {
    let mut arguments = std::env::args_os().skip(1);
    arguments.next().filter(|flag| flag == FLAG)?;
    let request = arguments.next().unwrap_or_default();
    let work = move || panics::catch_silently(|| serve(request.as_encoded_bytes()));
    let outcome = match thread::Builder::new().stack_size(limits::STACK_BYTES).spawn(work) {
        Ok(thread) => thread.join().and_then(|outcome| outcome).unwrap_or_else(|_| {
            Err(anyhow!("it is damaged, or holds a value that cannot be converted"))
        }),
        Err(error) => Err(error.into()),
    };
    let Err(error) = outcome else { return Some(ExitCode::SUCCESS) };
    // The parent reads this only after the output has ended, so it must fit in the pipe.
    let message: String = format!("{error:#}").chars().take(1000).collect();
    let _ = io::stderr().write_all(message.as_bytes());
    Some(ExitCode::FAILURE)
}

fn serve(request: &[u8]) -> Result<()> {
    let request: Request = serde_json::from_slice(request)?;
    limits::limit_memory()?;
    let ((limit, too_large), mut input) = (request.input_limit(), Vec::new());
    io::stdin().take(limit + 1).read_to_end(&mut input)?;
    ensure!(input.len() as u64 <= limit, too_large);
    limits::limit_time(request.unpacked_size(&input)?)?;
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    request.convert(&input, &mut out)?;
    Ok(out.flush()?)
}

fn write_line(out: &mut dyn Write, value: &impl Serialize) -> Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    Ok(out.write_all(b"\n")?)
}
