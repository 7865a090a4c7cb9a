//! The `state.event` runner.

use std::fmt::Write;

use anyhow::Result;
use brine_eventlog::LogItem;
use brine_matchers::Pattern;
use brine_runtime::function::Function;
use brine_runtime::output;
use brine_runtime::terminal::{escape_json, sanitize};
use brine_wire::value::text;
use serde::Deserialize;

use super::{Need, ReplyItem, Runner, RunnerContext};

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
        let tags = Pattern::glob(self.tagmatch.as_deref().unwrap_or("*"));
        let follow = self.follow.unwrap_or(true);
        let mut remaining =
            self.count.and_then(|count| u64::try_from(count).ok()).unwrap_or(u64::MAX);
        // Without `follow`, start at the beginning: starting at the end would show nothing.
        let mut subscription = run.master.events.subscribe(self.since.or((!follow).then_some(0)));
        // Events removed before this call count as missed only if the caller asked for them.
        let reports_all_missed = follow || self.since.is_some();
        let mut ignored_missed =
            if reports_all_missed { 0 } else { run.master.events.removed_count().await? };
        while remaining > 0
            && let Some(items) = subscription.next_batch(follow).await?
        {
            let (mut lines, mut missed) = (String::new(), 0_u64);
            for item in items {
                match item {
                    LogItem::Missed { count } if remaining > 0 => missed += count,
                    LogItem::Event { tag, json, .. } if remaining > 0 && tags.matches(&tag)? => {
                        remaining -= 1;
                        if self.quiet != Some(true) {
                            let json = match self.pretty {
                                Some(true) => indented(&json)?,
                                _ => escape_json(&text::standard(&json)).into_owned(),
                            };
                            writeln!(lines, "{}\t{json}", sanitize(&tag))?;
                        }
                    }
                    LogItem::Event { .. } | LogItem::Missed { .. } => {}
                }
            }
            (missed, ignored_missed) =
                (missed.saturating_sub(ignored_missed), ignored_missed.saturating_sub(missed));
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
