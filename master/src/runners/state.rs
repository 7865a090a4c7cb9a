//! `state.event`

use std::fmt::Write;

use anyhow::Result;
use brine_common::function::Function;
use brine_common::target::Pattern;
use brine_common::terminal::{escape_json, neutralise};
use serde::Deserialize;

use super::{Piece, Run, Runner};
use crate::events::Item;

pub(super) const RUNNERS: &[Runner] = &[Runner::of::<Event>()];

#[derive(Deserialize)]
struct Event {
    tagmatch: Option<String>,
    count: Option<i64>,
    since: Option<u64>,
    follow: Option<bool>,
}

impl Function<Run, ()> for Event {
    const NAME: &str = "state.event";
    const HELP: &str = "Prints the events whose tag matches a glob, as TAG<tab>JSON lines. since=N starts \
        after that place in the log, follow=False stops at its end, and count=N after N events.";

    async fn run(self, run: Run) -> Result<()> {
        let tags = Pattern::glob(self.tagmatch.as_deref().unwrap_or("*"));
        let follow = self.follow.unwrap_or(true);
        let mut left = self.count.and_then(|count| u64::try_from(count).ok()).unwrap_or(u64::MAX);
        // Reading from the end of the log to its end would show nothing.
        let mut subscription = run.master.events.subscribe(self.since.or((!follow).then_some(0)));
        while left > 0
            && let Some(items) = subscription.next_batch(follow).await?
        {
            let mut lines = String::new();
            for item in items {
                match item {
                    Item::Missed { count } => {
                        run.outlet
                            .warn(format!("{count} events have left the log, and are missed"))
                            .await?
                    }
                    Item::Event { tag, json, .. } if left > 0 && tags.matches(&tag)? => {
                        writeln!(lines, "{}\t{}", neutralise(&tag), escape_json(&json))?;
                        left -= 1;
                    }
                    Item::Event { .. } => {}
                }
            }
            run.outlet.send(Piece::Text(lines)).await?;
        }
        Ok(())
    }
}
