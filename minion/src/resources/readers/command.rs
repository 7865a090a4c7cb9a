//! Reads a source from a command's output. The read succeeds only if the command does.

use std::fmt;
use std::io::{self, ErrorKind, Read};
use std::path::PathBuf;
use std::process::{self, ExitStatus};
use std::time::{Duration, Instant};

use brine_runtime::process::{BlockingChild, describe_exit};
use brine_wire::minion::register::removes_most;

use super::error::ReadError;
use super::records::{Content, EMPTY_HINT, Emit, ParseOptions};

/// How long to wait, after invalid output, for the command to exit with an error of its own.
const EXIT_GRACE: Duration = Duration::from_secs(1);

#[derive(Debug, Clone)]
pub(crate) struct Command {
    pub(crate) program: String,
    pub(crate) arguments: Vec<String>,
    pub(crate) dir: PathBuf,
    pub(crate) timeout: Duration,
}

impl Command {
    /// Runs the command and emits its records, then kills its process group. `previous` is the
    /// record count of the last successful read.
    ///
    /// A pipeline exits with the status of its last stage, so status 0 alone does not prove
    /// success.
    pub(crate) fn read(
        &self,
        options: &ParseOptions,
        previous: u64,
        emit: &mut Emit<'_>,
    ) -> Result<(), ReadError> {
        let (mut running, mut count) = (RunningCommand::start(self)?, 0);
        let content = options.read(&mut running, None, &mut |id, packed, location| {
            count += 1;
            emit(id, packed, location)
        });
        let why = match content {
            Err(error @ (ReadError::AtLine(..) | ReadError::At(..) | ReadError::Message(_))) => {
                return Err(running.wait_for_failure().unwrap_or(error));
            }
            Err(error) => return Err(error),
            Ok(Content::Blank) => format!("it printed nothing; {EMPTY_HINT}"),
            Ok(_)
                if (count == 0 || removes_most(previous, count))
                    && !running.child.stderr_tail().is_blank() =>
            {
                format!(
                    "it gave {count} records in place of {previous} and wrote to standard error, as a \
                 pipeline does when a stage fails; if the records are right, redirect its messages"
                )
            }
            Ok(_) => return Ok(()),
        };
        Err(ReadError::Message(running.child.stderr_tail().append_to(why)))
    }
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.program)?;
        self.arguments.iter().try_for_each(|word| {
            let is_plain = !word.is_empty() && !word.contains(|c: char| c == ' ' || c.is_control());
            if is_plain { write!(f, " {word}") } else { write!(f, " {word:?}") }
        })
    }
}

/// A reader of the command's output, which returns an error instead of EOF if the command fails.
struct RunningCommand {
    child: BlockingChild,
    status: Option<ExitStatus>,
    started: Instant,
    timeout: Duration,
}

impl RunningCommand {
    fn start(command: &Command) -> Result<Self, ReadError> {
        let mut process = process::Command::new(&command.program);
        process.args(&command.arguments).current_dir(&command.dir);
        let child = BlockingChild::spawn(process)
            .map_err(|error| ReadError::Message(format!("it cannot be started: {error}")))?;
        Ok(Self { child, status: None, started: Instant::now(), timeout: command.timeout })
    }

    /// Waits briefly for the command to fail, since that error is more useful than the parse error
    /// that it caused.
    fn wait_for_failure(&mut self) -> Option<ReadError> {
        self.timeout = self.timeout.min(self.started.elapsed() + EXIT_GRACE);
        let drained = io::copy(self, &mut io::sink());
        drained.err().filter(|error| error.kind() != ErrorKind::TimedOut).map(ReadError::Io)
    }

    fn error(&mut self, kind: ErrorKind, what: String) -> io::Error {
        io::Error::new(kind, self.child.stderr_tail().append_to(what))
    }
}

impl Read for RunningCommand {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if self.status.is_none() {
                self.status = self.child.try_wait()?;
            }
            match self.status {
                Some(status) if !status.success() => {
                    return Err(self.error(ErrorKind::Other, describe_exit(status)));
                }
                Some(_) if self.child.has_closed_stdout() => return Ok(0),
                _ if self.started.elapsed() >= self.timeout => {
                    let limit = self.timeout.as_secs_f64();
                    let what = match self.status {
                        Some(_) => format!(
                            "it exited, but after {limit} s a process that it started still held its output open; wait for that one, or redirect its output"
                        ),
                        None => {
                            format!("it was stopped after {limit} s; `timeout` raises that limit")
                        }
                    };
                    return Err(self.error(ErrorKind::TimedOut, what));
                }
                _ => {}
            }
            if let length @ 1.. = self.child.poll_read(buffer)? {
                return Ok(length);
            }
        }
    }
}
