//! The `state.event` runner.

use std::fmt::Write;

use anyhow::Result;
use brine_runtime::function::Function;
use brine_runtime::output;
use brine_runtime::terminal::{escape_json, sanitize};
use brine_wire::value::text;
use serde::Deserialize;

use super::{Need, ReplyItem, Runner, RunnerContext};
use crate::api::events::{EventStream, Seen};

pub(super) const RUNNERS: &[Runner] = &[Runner::of::<Event>(Need::Granted)];

#[derive(Deserialize)]
struct Event {
    tagmatch: Option<String>,
    count: Option<i64>,
    quiet: Option<bool>,
    pretty: Option<bool>,
    since: Option<u64>,
    follow: Option<bool>,
}

impl Function<RunnerContext, ()> for Event {
    const NAME: &str = "state.event";
    const HELP: &str = "Prints the events whose tag matches a glob, as TAG<tab>JSON lines. since=N starts \
        after that seq in the log, follow=False stops at its end, and count=N after N events. \
        pretty=True indents the JSON, and quiet=True prints nothing.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let follow = self.follow.unwrap_or(true);
        let mut remaining =
            self.count.and_then(|count| u64::try_from(count).ok()).unwrap_or(u64::MAX);
        // Without `follow`, start at the beginning: starting at the end would show nothing.
        let from = match follow || self.since.is_some() {
            true => Some(run.master.events.cursor(self.since).await?),
            false => None,
        };
        let tags = self.tagmatch.as_deref();
        let mut stream = EventStream::open(&run.master, &run.principal, tags, from, follow).await?;
        while remaining > 0
            && let Some(items) = stream.next().await?
        {
            let (mut lines, mut missed) = (String::new(), 0_u64);
            for item in items {
                match item {
                    Seen::Missed { count, .. } if remaining > 0 => missed += count,
                    Seen::Event { tag, json, .. } if remaining > 0 => {
                        remaining -= 1;
                        if self.quiet != Some(true) {
                            let json = match self.pretty {
                                Some(true) => indented(&json)?,
                                _ => escape_json(&text::standard(&json)).into_owned(),
                            };
                            writeln!(lines, "{}\t{json}", sanitize(&tag))?;
                        }
                    }
                    Seen::Event { .. } | Seen::Missed { .. } => {}
                }
            }
            if missed > 0 {
                run.sink
                    .warn(format!("{missed} events have left the log before they were read"))
                    .await?;
            }
            if !lines.is_empty() {
                run.sink.send(ReplyItem::Text(lines)).await?;
            }
        }
        Ok(())
    }
}

/// Formats JSON like Salt, with sorted keys and four-space indents.
fn indented(json: &str) -> Result<String> {
    let mut body = text::decode(json)?;
    body.sort_all_objects();
    Ok(output::json_text(&body, 4))
}
