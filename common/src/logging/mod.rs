//! Sends `tracing` events to standard error, one `line` each, with a `flood` of one summarised.

mod flood;
mod line;

use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};
use std::time::{Duration, Instant};

use flood::Floods;
use line::{Line, Style};
use serde::Deserialize;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::config::Settings;
use crate::locked::Locked;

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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    Text,
    Json,
}

crate::shown_by_name!(Level, Format);

crate::settings! {
    struct Logging {
        /// How much a service logs: quiet, error, warning, info, debug or trace.
        log_level: Level = Level::Info,
        /// How a service writes each line of its log: text or json.
        log_format: Format = Format::Text,
    }
}

/// What is logged, and how.
#[derive(Clone, Copy)]
pub(crate) struct Choice {
    filter: LevelFilter,
    style: Style,
}

static CHOICE: RwLock<Choice> =
    RwLock::new(Choice { filter: LevelFilter::WARN, style: Style::Plain });

/// `None` until [`summarise_floods`].
static FLOODS: Mutex<Option<Floods>> = Mutex::new(None);

impl Choice {
    /// `flag` is the level from the command line.
    pub(crate) fn read(
        program: Program,
        flag: Option<Level>,
        settings: &Settings,
    ) -> anyhow::Result<Self> {
        let (usual, style) = match (program, settings.section::<Logging>()?) {
            (Program::Client, _) => (Level::Warning, Style::Plain),
            (_, Logging { log_level, log_format: Format::Text }) => (log_level, Style::Timed),
            (_, Logging { log_level, log_format: Format::Json }) => (log_level, Style::Json),
        };
        let filter = match flag.unwrap_or(usual) {
            Level::Trace => LevelFilter::TRACE,
            Level::Debug => LevelFilter::DEBUG,
            Level::Info => LevelFilter::INFO,
            Level::Warning => LevelFilter::WARN,
            Level::Error => LevelFilter::ERROR,
            Level::Quiet => LevelFilter::OFF,
        };
        Ok(Self { filter, style })
    }

    /// Starts logging, or goes on in this way.
    pub(crate) fn apply(self) {
        *CHOICE.write().unwrap_or_else(PoisonError::into_inner) = self;
        let _ = tracing::subscriber::set_global_default(Log);
        tracing::callsite::rebuild_interest_cache();
    }

    fn current() -> Self {
        *CHOICE.read().unwrap_or_else(PoisonError::into_inner)
    }
}

/// From now on, what repeats itself is counted and not written, unless the level is debug or trace.
pub(crate) fn summarise_floods() {
    floods().get_or_insert_default();
}

/// Writes the counts that are not yet due.
pub(crate) fn flush() {
    let floods = floods().take();
    floods.into_iter().flat_map(|floods| floods.close(Instant::now())).for_each(write);
}

/// Writes a program's last words in the form of its log, and returns false if that is not JSON.
pub(crate) fn log_as_json(error: &anyhow::Error) -> bool {
    let is_json = Choice::current().style == Style::Json;
    if is_json {
        write(Line::new(tracing::Level::ERROR, format!("{error:#}")));
    }
    is_json
}

fn floods() -> MutexGuard<'static, Option<Floods>> {
    FLOODS.locked()
}

fn write(line: Line) {
    let text = line.render(Choice::current().style, jiff::Timestamp::now());
    // There is nowhere to say that standard error is closed.
    let _ = std::io::stderr().write_all(text.as_bytes());
}

/// Runs on a thread of its own for as long as there is a flood.
fn write_summaries() {
    loop {
        std::thread::sleep(Duration::from_secs(1));
        let Some((due, goes_on)) = floods().as_mut().map(|it| it.poll(Instant::now())) else {
            return;
        };
        due.into_iter().for_each(write);
        if !goes_on {
            return;
        }
    }
}

/// It keeps no spans.
struct Log;

impl Subscriber for Log {
    fn enabled(&self, about: &Metadata<'_>) -> bool {
        let filter = match Choice::current().filter {
            filter if !about.target().starts_with("openraft") => filter,
            LevelFilter::TRACE => LevelFilter::INFO,
            // It warns of each message to a peer that is away, which the master says once itself.
            _ => LevelFilter::OFF,
        };
        about.is_event() && *about.level() <= filter
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(Choice::current().filter)
    }

    fn event(&self, event: &Event<'_>) {
        let line = Line::of(event);
        if Choice::current().filter <= LevelFilter::INFO
            && let Some(floods) = &mut *floods()
            && !floods.admit(&line, Instant::now())
        {
            if floods.needs_polling() {
                let _ = std::thread::Builder::new().name("log".into()).spawn(write_summaries);
            }
            return;
        }
        write(line);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
