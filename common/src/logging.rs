//! Sends `tracing` events to standard error, one line each whatever their text holds.

use std::fmt::{self, Write};

use serde::Deserialize;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;

use crate::config::Settings;
use crate::terminal;

/// Who reads the log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Program {
    /// Someone, later: lines have a time, and the `log_level` setting applies.
    Service,
    /// The person who typed the command: lines are plain, and only `-l` applies.
    Client,
}

/// How much is logged, under Salt's names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    #[serde(alias = "all", alias = "garbage")]
    #[value(aliases = ["all", "garbage"])]
    Trace,
    Debug,
    #[serde(alias = "profile")]
    #[value(alias = "profile")]
    Info,
    #[serde(alias = "warn")]
    #[value(alias = "warn")]
    Warning,
    #[serde(alias = "critical")]
    #[value(alias = "critical")]
    Error,
    Quiet,
}

crate::settings! {
    struct Logging {
        /// How much a service logs: quiet, error, warning, info, debug or trace.
        log_level: Level = Level::Info,
    }
}

/// Starts logging, unless it has started already. `flag` is the level from the command line.
pub fn start(program: Program, flag: Option<Level>, settings: &Settings) -> anyhow::Result<()> {
    let configured = settings.section::<Logging>()?.log_level;
    let filter = match flag.unwrap_or(match program {
        Program::Service => configured,
        Program::Client => Level::Warning,
    }) {
        Level::Trace => LevelFilter::TRACE,
        Level::Debug => LevelFilter::DEBUG,
        Level::Info => LevelFilter::INFO,
        Level::Warning => LevelFilter::WARN,
        Level::Error => LevelFilter::ERROR,
        Level::Quiet => LevelFilter::OFF,
    };
    // openraft warns of each message to a peer that is away, which the master says once itself.
    let for_raft = if filter == LevelFilter::TRACE { LevelFilter::INFO } else { LevelFilter::OFF };
    let _ = tracing_subscriber::fmt()
        // It would report a closed standard error on standard error, and panic.
        .log_internal_errors(false)
        .event_format(program)
        .with_max_level(filter)
        .with_writer(std::io::stderr)
        .finish()
        .with(Targets::new().with_default(filter).with_target("openraft", for_raft))
        .try_init();
    Ok(())
}

impl<S, N> FormatEvent<S, N> for Program
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        _: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let (mut message, mut fields) = (String::new(), String::new());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(fields, " {name}={value:?}"),
            };
        });
        let level = match *event.metadata().level() {
            tracing::Level::ERROR => "error",
            tracing::Level::WARN => "warning",
            tracing::Level::INFO => "info",
            tracing::Level::DEBUG => "debug",
            tracing::Level::TRACE => "trace",
        };
        if *self == Program::Service {
            write!(out, "{:.3} ", jiff::Timestamp::now())?;
        }
        writeln!(out, "{level}: {}", terminal::neutralise(&(message + &fields)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logged(program: Program) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        let log = tracing_subscriber::fmt().event_format(program);
        tracing::subscriber::with_default(log.with_writer(file.reopen().unwrap()).finish(), || {
            tracing::warn!(peer = %"a\rb", "refused {}", "x\nerror: \u{1b}[2J");
        });
        std::fs::read_to_string(file).unwrap()
    }

    #[test]
    fn an_event_is_one_line_and_a_service_gives_its_time() {
        let line = "warning: refused x?error: ?[2J peer=a?b\n";
        assert_eq!(logged(Program::Client), line);
        let service = logged(Program::Service);
        let (time, rest) = service.split_once(' ').unwrap();
        assert!(time.parse::<jiff::Timestamp>().is_ok(), "{time}");
        assert_eq!(rest, line);
    }
}
