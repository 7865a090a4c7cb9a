//! `state.event`

use std::fmt::Write;

use anyhow::Result;
use brine_common::function::Function;
use brine_common::output;
use brine_common::target::Pattern;
use brine_common::terminal::{escape_json, neutralise};
use brine_wire::value::text;
use serde::Deserialize;

use super::{Piece, Run, Runner};
use crate::events::Item;

pub(super) const RUNNERS: &[Runner] = &[Runner::of::<Event>()];

#[derive(Deserialize)]
struct Event {
    tagmatch: Option<String>,
    count: Option<i64>,
    quiet: Option<bool>,
    pretty: Option<bool>,
    since: Option<u64>,
    follow: Option<bool>,
}

impl Function<Run, ()> for Event {
    const NAME: &str = "state.event";
    const HELP: &str = "Prints the events whose tag matches a glob, as TAG<tab>JSON lines. since=N starts \
        after that place in the log, follow=False stops at its end, and count=N after N events. \
        pretty=True indents the JSON, and quiet=True prints nothing.";

    async fn run(self, run: Run) -> Result<()> {
        let tags = Pattern::glob(self.tagmatch.as_deref().unwrap_or("*"));
        let follow = self.follow.unwrap_or(true);
        let mut left = self.count.and_then(|count| u64::try_from(count).ok()).unwrap_or(u64::MAX);
        // Reading from the end of the log to its end would show nothing.
        let mut subscription = run.master.events.subscribe(self.since.or((!follow).then_some(0)));
        // What had left the log before the start is missed only by one who asked for it.
        let is_owed_all = follow || self.since.is_some();
        let mut excused = if is_owed_all { 0 } else { run.master.events.removed().await? };
        while left > 0
            && let Some(items) = subscription.next_batch(follow).await?
        {
            let (mut lines, mut missed) = (String::new(), 0_u64);
            for item in items {
                match item {
                    Item::Missed { count } if left > 0 => missed += count,
                    Item::Event { tag, json, .. } if left > 0 && tags.matches(&tag)? => {
                        left -= 1;
                        if self.quiet != Some(true) {
                            let json = match self.pretty {
                                Some(true) => indented(&json)?,
                                _ => escape_json(&text::standard(&json)).into_owned(),
                            };
                            writeln!(lines, "{}\t{json}", neutralise(&tag))?;
                        }
                    }
                    Item::Event { .. } | Item::Missed { .. } => {}
                }
            }
            (missed, excused) = (missed.saturating_sub(excused), excused.saturating_sub(missed));
            if missed > 0 {
                run.outlet
                    .warn(format!("{missed} events have left the log, and are missed"))
                    .await?;
            }
            if !lines.is_empty() {
                run.outlet.send(Piece::Text(lines)).await?;
            }
        }
        Ok(())
    }
}

/// With sorted keys and four spaces a level, as Salt has it.
fn indented(json: &str) -> Result<String> {
    let mut body = text::decode(json)?;
    body.sort_all_objects();
    Ok(output::json_text(&body, 4))
}
