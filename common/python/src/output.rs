//! Logs what a worker prints, and finds in it the stack that Python writes as it dies.

use std::collections::VecDeque;
use std::path::Path;

use brine_runtime::secrets;

use crate::error::Failure;

/// A longer line is logged in pieces.
const LINE_BYTES: usize = 4096;

/// A stack has at most 100 frames, and from Python 3.14 a C stack follows it.
const KEPT_LINES: usize = 160;

const STACK_HEADING: &str = "Stack (most recent call first):";

#[derive(Debug, Default)]
pub(crate) struct Output {
    partial: Vec<u8>,
    /// The last lines of the current request.
    recent: VecDeque<String>,
}

impl Output {
    pub(crate) fn push(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.partial.extend(piece);
            if piece.ends_with(b"\n") || self.partial.len() >= LINE_BYTES {
                self.end_line();
            }
        }
    }

    pub(crate) fn end_line(&mut self) {
        let line = String::from_utf8_lossy(&self.partial).trim_end().to_owned();
        self.partial.clear();
        if !line.is_empty() {
            // A stack is reported with its failure.
            if frame(&line).is_none() && !line.ends_with(STACK_HEADING) {
                log(INFO, format!("Python printed: {line}"));
            }
            self.recent.push_back(line);
            self.recent.drain(..self.recent.len().saturating_sub(KEPT_LINES));
        }
    }

    pub(crate) fn forget(&mut self) {
        self.end_line();
        self.recent.clear();
    }

    pub(crate) fn last_line(&self) -> Option<&str> {
        self.recent.back().map(String::as_str)
    }

    /// A failure with the stack that was printed, if any. The tree's files are under `root`, and
    /// the worker's under `worker`.
    pub(crate) fn failure(&self, message: String, root: Option<&Path>, worker: &Path) -> Failure {
        let start = self.recent.iter().rposition(|it| it.ends_with(STACK_HEADING));
        let lines = self.recent.iter().skip(start.unwrap_or(usize::MAX));
        let (mut place, mut frames) = (None, Vec::new());
        for (file, line, function) in lines.filter_map(|line| frame(line)) {
            if Path::new(file).starts_with(worker) || file.starts_with("<frozen") {
                continue;
            }
            let in_tree = root.and_then(|root| Path::new(file).strip_prefix(root).ok()?.to_str());
            let file = in_tree.unwrap_or(file);
            if !file.starts_with('/') {
                place.get_or_insert_with(|| format!("{file}, line {line}"));
            }
            frames.push(format!("  File \"{file}\", line {line}, in {function}\n"));
        }
        if !frames.is_empty() {
            frames.push("Traceback (most recent call last):\n".into());
        }
        Failure { exception: None, message, place, traceback: frames.into_iter().rev().collect() }
    }
}

/// Splits a line of `faulthandler`, such as `  File "x.py", line 3 in f`.
fn frame(line: &str) -> Option<(&str, &str, &str)> {
    let (file, rest) = line.strip_prefix("  File \"")?.rsplit_once("\", line ")?;
    let (number, function) = rest.split_once(" in ")?;
    // The lines of an ordinary traceback have a comma after the number.
    (!number.ends_with(',')).then_some((file, number, function))
}

// The levels of Python's `logging`.
const ERROR: u64 = 40;
pub(crate) const WARNING: u64 = 30;
const INFO: u64 = 20;
const DEBUG: u64 = 10;
const TRACE: u64 = 1;

/// The lowest of Python's levels that is logged.
pub(crate) fn log_level() -> u64 {
    match tracing::level_filters::LevelFilter::current().into_level() {
        Some(tracing::Level::TRACE) => TRACE,
        Some(tracing::Level::DEBUG) => DEBUG,
        Some(tracing::Level::INFO) => INFO,
        Some(tracing::Level::WARN) => WARNING,
        _ => ERROR,
    }
}

pub(crate) fn log(level: u64, mut text: String) {
    secrets::mask_text(&mut text);
    match level {
        ERROR.. => tracing::error!("{text}"),
        WARNING.. => tracing::warn!("{text}"),
        INFO.. => tracing::info!("{text}"),
        DEBUG.. => tracing::debug!("{text}"),
        _ => tracing::trace!("{text}"),
    }
}
