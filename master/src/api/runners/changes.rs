//! The `resource.changes` runner.

use anyhow::Result;
use brine_matchers::{TargetKind, TargetSpec};
use brine_runtime::function::Function;
use brine_runtime::ipc::ReplySink;
use brine_runtime::terminal;
use brine_wire::value::{Map, Value};
use brine_wire::{MinionId, ResourceType};
use serde::Deserialize;

use super::layout::{Layout, Page, cell_text};
use super::{Need, ReplyItem, Runner, RunnerContext};
use crate::api::change_reader::{ChangeQuery, ChangeReader, ChangeSink, Reached};
use crate::query::fleet::PIECE_BYTES;

pub(super) const RUNNERS: &[Runner] = &[Runner::of::<Changes>(Need::Granted)];

const COLUMNS: [&str; 8] = ["cursor", "time", "type", "id", "minion", "change", "before", "after"];

#[derive(Deserialize)]
struct Changes {
    r#type: Option<ResourceType>,
    minion: Option<MinionId>,
    since: Option<Start>,
    follow: Option<bool>,
    tgt: Option<String>,
    tgt_type: Option<TargetKind>,
    format: Option<Layout>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a cursor, 0, an age or a time")]
enum Start {
    Number(u64),
    Text(String),
}

impl Function<RunnerContext, ()> for Changes {
    const NAME: &str = "resource.changes";
    const HELP: &str = "Lists each addition, change and removal of a resource or of a minion's \
        grains, as format=table, csv or jsonl. since is a row's cursor, 0 for the oldest that is \
        kept, an age such as 24h, or a time. follow=True waits for more.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let since = self.since.map(|start| match start {
            Start::Number(number) => number.to_string(),
            Start::Text(text) => text,
        });
        let target =
            self.tgt.map(|it| TargetSpec::new(self.tgt_type.unwrap_or(TargetKind::Compound), it));
        let query = ChangeQuery { rtype: self.r#type, minion: self.minion, target, since };
        let caller = (&run.master, &run.master.resolver, &run.principal);
        let reader =
            ChangeReader::open(query, self.follow == Some(true), caller, &run.sink).await?;
        let mut page = Page::new(Layout::choose(self.format, run.wants_json));
        if page.layout != Layout::Jsonl {
            page.push(COLUMNS.map(str::to_owned).to_vec());
        }
        reader.read(Box::new(RowWriter { page, sink: run.sink.clone() })).await
    }
}

struct RowWriter {
    page: Page,
    sink: ReplySink,
}

impl ChangeSink for RowWriter {
    fn add(&mut self, mut row: Value) -> Result<()> {
        if self.page.layout == Layout::Table {
            keep_differences(&mut row);
        }
        let values = COLUMNS.map(|name| (name, row[name].take()));
        let cells = match self.page.layout {
            Layout::Jsonl => {
                let line = Value::Object(Map::from_iter(values)).to_string();
                vec![terminal::escape_json(&line).into_owned()]
            }
            Layout::Table | Layout::Csv => Vec::from(values.map(|(_, value)| cell_text(value))),
        };
        self.page.push(cells);
        if self.page.bytes() < PIECE_BYTES { Ok(()) } else { self.send() }
    }

    fn flush(&mut self, _: Reached) -> Result<()> {
        self.send()
    }
}

impl RowWriter {
    fn send(&mut self) -> Result<()> {
        if self.page.bytes() == 0 {
            return Ok(());
        }
        self.sink.send_blocking(ReplyItem::Text(self.page.take()?))
    }
}

/// Drops the grains that a change left as they were, which would hide the others in a table.
fn keep_differences(row: &mut Value) {
    let (mut before, mut after) = (row["before"].take(), row["after"].take());
    if let (Value::Object(before), Value::Object(after)) = (&mut before, &mut after) {
        before.retain(|key, value| {
            let is_same = after.get(key.as_str()) == Some(&*value);
            if is_same {
                after.remove(key.as_str());
            }
            !is_same
        });
    }
    row["before"] = before;
    row["after"] = after;
}
