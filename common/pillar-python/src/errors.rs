//! Python's errors without the lines of source that they quote, which in a pillar may hold secrets.

use anyhow::anyhow;
use brine_python::{Error, Failure};

/// The file name of the scripts that call the worker's own modules.
pub(crate) const GLUE: &str = "<brine>";

pub(crate) fn without_source(error: Error) -> anyhow::Error {
    match error {
        Error::Failed(Failure { exception, message, place, traceback }) => {
            let place = place.filter(|place| !place.contains(GLUE));
            let prefix: String = place.into_iter().chain(exception).map(|it| it + ": ").collect();
            // Further lines are often the data that did not parse.
            anyhow!("{prefix}{}{}", first_line(&message), frames(&traceback))
        }
        Error::Absent { name, reason: Some(reason) } => {
            anyhow!("'{name}' is not available: {}{}", first_line(&reason), frames(&reason))
        }
        other => other.into(),
    }
}

fn first_line(text: &str) -> &str {
    text.lines().next().unwrap_or_default()
}

/// The places in a traceback, outermost first.
fn frames(traceback: &str) -> String {
    let frames = traceback.lines().filter_map(|line| line.strip_prefix("  File "));
    match Vec::from_iter(frames.filter(|frame| !frame.contains(GLUE))).join("; ") {
        none if none.is_empty() => none,
        frames => format!(" (traceback: {})", frames.replace('"', "")),
    }
}
