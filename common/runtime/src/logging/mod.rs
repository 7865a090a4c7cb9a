//! Writes `tracing` events to standard error, one line each, with rate limiting.

mod line;
mod rate_limit;

use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};
use std::time::{Duration, Instant};

use rate_limit::RateLimiter;
use serde::Deserialize;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::Interest;
use tracing::{Event, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::config::Settings;
use crate::locked::Locked;
use line::{Line, Style};

/// The kind of program, which decides the log's style and level.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Program {
    /// Lines have a timestamp, and the `log_level` setting applies.
    Daemon,
    /// Lines are plain, and only `-l` applies.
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
        /// How much the daemon logs: quiet, error, warning, info, debug or trace.
        log_level: Level = Level::Info,
        /// The format of the daemon's log lines: text or json.
        log_format: Format = Format::Text,
    }
}

/// The log's level and style.
#[derive(Clone, Copy)]
pub struct LogConfig {
    filter: LevelFilter,
    style: Style,
}

static CONFIG: RwLock<LogConfig> =
    RwLock::new(LogConfig { filter: LevelFilter::WARN, style: Style::Plain });

/// `None` until [`enable_rate_limit`] is called.
static RATE_LIMITER: Mutex<Option<RateLimiter>> = Mutex::new(None);

impl LogConfig {
    /// `flag` is the level from the command line.
    pub fn read(
        program: Program,
        flag: Option<Level>,
        settings: &Settings,
    ) -> anyhow::Result<Self> {
        let (default_level, style) = match (program, settings.section::<Logging>()?) {
            (Program::Client, _) => (Level::Warning, Style::Plain),
            (_, Logging { log_level, log_format: Format::Text }) => (log_level, Style::Timed),
            (_, Logging { log_level, log_format: Format::Json }) => (log_level, Style::Json),
        };
        let filter = match flag.unwrap_or(default_level) {
            Level::Trace => LevelFilter::TRACE,
            Level::Debug => LevelFilter::DEBUG,
            Level::Info => LevelFilter::INFO,
            Level::Warning => LevelFilter::WARN,
            Level::Error => LevelFilter::ERROR,
            Level::Quiet => LevelFilter::OFF,
        };
        Ok(Self { filter, style })
    }

    /// Starts logging, or reconfigures it.
    pub fn apply(self) {
        *CONFIG.write().unwrap_or_else(PoisonError::into_inner) = self;
        let _ = tracing::subscriber::set_global_default(
            tracing_subscriber::registry().with(StderrLayer),
        );
        tracing::callsite::rebuild_interest_cache();
    }

    fn current() -> Self {
        *CONFIG.read().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Starts suppressing and counting repeated lines, unless the level is debug or trace.
pub fn enable_rate_limit() {
    rate_limiter().get_or_insert_default();
}

/// Writes all pending summaries.
pub fn flush() {
    let rate_limiter = rate_limiter().take();
    rate_limiter
        .into_iter()
        .flat_map(|rate_limiter| rate_limiter.close(Instant::now()))
        .for_each(write);
}

/// Logs a fatal error if the log format is JSON. Returns whether it did.
pub fn log_as_json(error: &anyhow::Error) -> bool {
    let is_json = LogConfig::current().style == Style::Json;
    if is_json {
        write(Line::new(tracing::Level::ERROR, format!("{error:#}")));
    }
    is_json
}

fn rate_limiter() -> MutexGuard<'static, Option<RateLimiter>> {
    RATE_LIMITER.locked()
}

fn write(line: Line) {
    let text = line.render(LogConfig::current().style, jiff::Timestamp::now());
    // There is nowhere to report a failed write to standard error.
    let _ = std::io::stderr().write_all(text.as_bytes());
}

/// Runs on its own thread while lines are being suppressed.
fn write_summaries() {
    loop {
        std::thread::sleep(Duration::from_secs(1));
        let Some((summaries, has_more)) = rate_limiter().as_mut().map(|it| it.poll(Instant::now()))
        else {
            return;
        };
        summaries.into_iter().for_each(write);
        if !has_more {
            return;
        }
    }
}

/// Filters, rate-limits and writes events. Spans are ignored.
struct StderrLayer;

impl<S: Subscriber> Layer<S> for StderrLayer {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        if is_enabled(metadata) { Interest::always() } else { Interest::never() }
    }

    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        is_enabled(metadata)
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LogConfig::current().filter)
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let line = Line::of(event);
        if LogConfig::current().filter <= LevelFilter::INFO
            && let Some(rate_limiter) = &mut *rate_limiter()
            && !rate_limiter.admit(&line, Instant::now())
        {
            if rate_limiter.needs_polling() {
                let _ = std::thread::Builder::new().name("log".into()).spawn(write_summaries);
            }
            return;
        }
        write(line);
    }
}

fn is_enabled(metadata: &Metadata<'_>) -> bool {
    let filter = match LogConfig::current().filter {
        filter if !metadata.target().starts_with("openraft") => filter,
        LevelFilter::TRACE => LevelFilter::INFO,
        // openraft warns for every message to an unreachable peer. The master logs that once
        // itself.
        _ => LevelFilter::OFF,
    };
    metadata.is_event() && *metadata.level() <= filter
}
