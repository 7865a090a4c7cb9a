//! Formats a log message as exactly one line, whatever characters it contains.

use std::fmt::{self, Write};

use brine_wire::value::json;
use tracing::field::Field;
use tracing::{Event, Level};

use crate::terminal;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Style {
    Plain,
    Timed,
    Json,
}

#[derive(Debug, Clone)]
pub(super) struct Line {
    pub(super) level: Level,
    pub(super) message: String,
    /// The call site. A helper that logs for its caller passes the caller's in the `origin` field.
    pub(super) origin: String,
    /// For a summary, the number of suppressed lines.
    pub(super) count: Option<u64>,
}

impl Line {
    pub(super) fn new(level: Level, message: String) -> Self {
        Self { level, message, origin: String::new(), count: None }
    }

    pub(super) fn of(event: &Event<'_>) -> Self {
        let metadata = event.metadata();
        let (mut message, mut fields, mut origin) = (String::new(), String::new(), None);
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "message" => message = format!("{value:?}"),
            "origin" => origin = Some(format!("{value:?}")),
            name => _ = write!(fields, " {name}={value:?}"),
        });
        let origin = origin.unwrap_or_else(|| metadata.name().into());
        Self { origin, ..Self::new(*metadata.level(), message + &fields) }
    }

    pub(super) fn render(&self, style: Style, now: jiff::Timestamp) -> String {
        let level = match self.level {
            Level::ERROR => "error",
            Level::WARN => "warning",
            Level::INFO => "info",
            Level::DEBUG => "debug",
            Level::TRACE => "trace",
        };
        match style {
            Style::Plain => format!("{level}: {}\n", terminal::sanitize(&self.message)),
            Style::Timed => format!("{now:.3} {}", self.render(Style::Plain, now)),
            Style::Json => {
                let time = format!("{now:.3}");
                let mut line = json!({"time": time, "level": level, "message": self.message});
                if let Some(count) = self.count {
                    line["count"] = count.into();
                }
                format!("{}\n", terminal::escape_json(&line.to_string()))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_one_line_in_every_style() {
        let line = Line::new(Level::WARN, "refused x\nerror: \u{1b}[2J".into());
        let render = |style| line.render(style, jiff::Timestamp::UNIX_EPOCH);
        assert_eq!(render(Style::Plain), "warning: refused x?error: ?[2J\n");
        let timed = "1970-01-01T00:00:00.000Z warning: refused x?error: ?[2J\n";
        assert_eq!(render(Style::Timed), timed);
        let json = r#"{"time":"1970-01-01T00:00:00.000Z","level":"warning","message":"refused x\nerror: \u001b[2J"}"#;
        assert_eq!(render(Style::Json), format!("{json}\n"));
    }
}
