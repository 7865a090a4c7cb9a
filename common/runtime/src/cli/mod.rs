//! The common flags, startup and exit status of the seven programs.

mod manuals;

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

pub use manuals::{parse, parse_from};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::config::{Role, Settings};
use crate::{logging, panics, terminal};

/// The status that a shell reports for a program killed by SIGPIPE: 128 + 13.
const CLOSED_PIPE: u8 = 141;

// The flags that every program takes. (A doc comment here would become each program's help.)
#[derive(Debug, Clone, Default, clap::Args)]
pub struct CommonFlags {
    /// The configuration directory [default: /etc/brine for root, ~/.config/brine for others]
    #[arg(short = 'c', long, value_name = "DIR")]
    pub config_dir: Option<PathBuf>,
    /// How much to log on standard error
    #[arg(short = 'l', long, value_name = "LEVEL", ignore_case = true)]
    pub log_level: Option<logging::Level>,
}

impl CommonFlags {
    /// Loads the settings and starts logging.
    pub fn start(&self, role: Role, program: logging::Program) -> anyhow::Result<Settings> {
        // Must come first, so that the YAML parser's panic hook runs before this one.
        panics::exit_on_panic();
        let settings = Settings::load(self.config_dir.as_deref(), role)?;
        logging::LogConfig::read(program, self.log_level, &settings)?.apply();
        Ok(settings)
    }

    /// Like [`start`](Self::start), for a command that only talks to the master.
    pub fn start_master_client(&self) -> anyhow::Result<Settings> {
        panics::exit_on_panic();
        let settings = Settings::for_master_client(self.config_dir.as_deref())?;
        logging::LogConfig::read(logging::Program::Client, self.log_level, &settings)?.apply();
        Ok(settings)
    }
}

/// Reads a flag's value as a number of seconds, up to a year.
pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=366.0 * 86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it is not a number of seconds from 0 to a year")
}

/// An invalid command line or target. The exit status is 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub String);

impl UsageError {
    /// Whether `error` is a usage error or was caused by one. It searches the causes so that no
    /// `?` or added context on the way up can change the exit status.
    pub fn is_cause_of(error: &anyhow::Error) -> bool {
        error.is::<Self>() || error.chain().any(|cause| cause.is::<Self>())
    }
}

/// Prints the error, if any, and returns the exit status.
pub fn exit(result: anyhow::Result<ExitCode>) -> ExitCode {
    result.unwrap_or_else(|error| report(&error, io::stdout().as_fd(), &mut io::stderr()).into())
}

fn report(error: &anyhow::Error, stdout: BorrowedFd<'_>, stderr: &mut impl Write) -> u8 {
    let mut io_errors = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    // A broken connection to the master is `BrokenPipe` too, and must still be reported.
    if io_errors.any(|cause| cause.kind() == io::ErrorKind::BrokenPipe) && has_no_reader(stdout) {
        return CLOSED_PIPE;
    }
    if !logging::log_as_json(error) {
        // Indent later lines, so that none can be mistaken for a log line.
        let text = format!("{error:#}");
        let text = terminal::sanitize_lines(text.trim_end()).replace('\n', "\n  ");
        let _ = writeln!(stderr, "error: {text}");
    }
    if UsageError::is_cause_of(error) { 2 } else { 1 }
}

fn has_no_reader(pipe: BorrowedFd<'_>) -> bool {
    // With no events requested, `poll` reports only an error or a hang-up.
    poll(&mut [PollFd::new(pipe, PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    fn reported(error: &anyhow::Error, stdout: &UnixStream) -> (u8, String) {
        let mut stderr = Vec::new();
        let status = report(error, stdout.as_fd(), &mut stderr);
        (status, String::from_utf8(stderr).unwrap())
    }

    #[test]
    fn an_error_is_printed_with_its_causes_and_wrong_usage_has_its_own_status() {
        let (stdout, _reader) = UnixStream::pair().unwrap();
        let failure = anyhow::anyhow!("a\u{1b}\nb").context("cannot ask");
        assert_eq!(reported(&failure, &stdout), (1, "error: cannot ask: a?\n  b\n".into()));
        let usage = anyhow::Error::new(UsageError("no target".into())).context("cannot ask");
        assert_eq!(reported(&usage, &stdout).0, 2);
    }

    #[test]
    fn a_broken_pipe_is_quiet_only_if_it_is_standard_output() {
        let (stdout, reader) = UnixStream::pair().unwrap();
        let broken = io::Error::from(io::ErrorKind::BrokenPipe).into();
        assert_eq!(reported(&broken, &stdout), (1, "error: broken pipe\n".into()));
        reader.shutdown(std::net::Shutdown::Both).unwrap();
        assert_eq!(reported(&broken, &stdout), (CLOSED_PIPE, String::new()));
    }
}
