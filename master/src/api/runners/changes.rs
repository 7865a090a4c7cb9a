//! The `resource.changes` runner.

use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use brine_access::Denied;
use brine_history::{Change, Cursor, CursorError};
use brine_matchers::{TargetKind, TargetSpec};
use brine_runtime::cli::UsageError;
use brine_runtime::daemon::blocking;
use brine_runtime::function::Function;
use brine_runtime::ipc::ReplySink;
use brine_runtime::spelling::nearest;
use brine_runtime::terminal;
use brine_wire::peer::history::Entry;
use brine_wire::value::{Map, Value};
use brine_wire::{MinionId, ResourceType, Scope};
use serde::Deserialize;
use tokio::sync::watch;

use super::layout::{Layout, Page, cell_text};
use super::{Need, ReplyItem, Runner, RunnerContext};
use crate::inventory::history::{History, Lost, Since, format_time, parse_time, row};
use crate::inventory::registry::Delta;
use crate::query::change_filter::{self, ChangeFilter};
use crate::query::fleet::{Admitted, PIECE_BYTES, Share};

pub(super) const RUNNERS: &[Runner] = &[Runner::of::<Changes>(Need::Granted)];

const COLUMNS: [&str; 8] = ["cursor", "time", "type", "id", "minion", "change", "before", "after"];

const WHEN_TOO_OLD: &str = "since=0 starts at the oldest change that is kept, and \
    inventory_history_max_age and inventory_history_max_bytes set how much that is";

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
        let (history, follow) = (&run.master.history, self.follow == Some(true));
        let since = match self.since {
            Some(Start::Number(number)) => parse_since(&number.to_string())?,
            Some(Start::Text(text)) => parse_since(&text)?,
            None if follow => Since::Now,
            None => Since::Oldest,
        };
        let spec =
            self.tgt.map(|it| TargetSpec::new(self.tgt_type.unwrap_or(TargetKind::Compound), it));
        let filter =
            spec.map(|it| ChangeFilter::new(&it, &run.master.nodegroups.get())).transpose()?;
        let (rtype, minion, scopes) = (self.r#type.clone(), self.minion.clone(), filter.clone());
        let reach = watch::Sender::new(run.reach().await?);
        let current_reach = reach.subscribe();
        let wants = Arc::new(move |scope: &Scope| {
            rtype.as_ref().is_none_or(|it| *it == scope.rtype)
                && minion.as_ref().is_none_or(|it| *it == scope.minion)
                && scopes.as_ref().is_none_or(|it| it.may_match(scope))
                && current_reach.borrow().may_have_any_of(scope)
        });
        if let Since::Time(time) = since
            && let Some(began) = history.began_after(time).await
        {
            run.sink.warn(format!("the history began at {}", format_time(began))).await?;
        }
        let mut may_restart = matches!(since, Since::Oldest);
        let cursor = history.cursor(since, wants.clone()).await?;
        if let Some(rtype) = &self.r#type {
            warn_if_unknown(&run, "type", rtype.as_str(), |it| it.rtype.as_str()).await?;
        }
        if let Some(minion) = &self.minion {
            warn_if_unknown(&run, "minion", minion.as_str(), |it| it.minion.as_str()).await?;
        }
        let mut feed = history
            .feed(cursor, Arc::new(move |entry: &Entry| wants(&entry.scope)))
            .stopping_at_gap();
        let layout = Layout::choose(self.format, run.wants_json);
        let mut writer = RowWriter::new(layout, filter, run.sink.clone());
        let end = history.end();
        loop {
            // A follower may outlast the caller's rules, and the grains that those test.
            let rights = run.master.rights(&run.principal)?;
            if rights.is_empty() {
                bail!(Denied("no rule is for this user any longer".into()));
            }
            let admitted = run.master.resolver.hosts_among(&rights.reach()).await?;
            reach.send_replace(admitted.clone());
            let deltas = feed.next().await.map_err(explain)?;
            // The oldest changes may have been trimmed since the cursor was found.
            if std::mem::take(&mut may_restart)
                && deltas.first().is_some_and(|delta| delta.step.is_gap)
            {
                feed.cursor = history.cursor(Since::Oldest, Arc::new(|_: &Scope| true)).await?;
                continue;
            }
            let (history, is_at_end) = (history.clone(), deltas.is_empty());
            writer = blocking(move || writer.write(&history, &deltas, &admitted).map(|()| writer))
                .await?;
            if !follow && (is_at_end || feed.cursor.position().covers_all(&end)) {
                return Ok(());
            }
            if is_at_end {
                feed.wait().await;
            }
        }
    }
}

/// A mistyped name would otherwise read as if nothing had changed.
async fn warn_if_unknown(
    run: &RunnerContext,
    noun: &str,
    name: &str,
    part: fn(&Scope) -> &str,
) -> Result<()> {
    let reach = run.master.resolver.hosts().await?;
    let is_limited = !reach.is_all();
    let known = run.master.history.names(part, move |scope| reach.has_all_of(scope)).await;
    if !known.contains(name) {
        let nearest = nearest(name, known.iter().map(String::as_str));
        let hint = nearest.map_or(String::new(), |it| format!("; did you mean `{it}`?"));
        // The caller may see some records of other scopes too, so only a near miss is suspect.
        if !is_limited || nearest.is_some() {
            run.sink.warn(format!("the history has no {noun} {name}{hint}")).await?;
        }
    }
    Ok(())
}

fn parse_since(text: &str) -> Result<Since> {
    Ok(match text {
        "0" => Since::Oldest,
        _ if text.starts_with('c') => Since::Cursor(
            text.parse().map_err(|why| UsageError(format!("cannot read since={text:?}: {why}")))?,
        ),
        _ => Since::Time(parse_time(text)?),
    })
}

fn explain(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref::<CursorError>() {
        Some(CursorError::TooOld) => anyhow!("{error}; {WHEN_TOO_OLD}"),
        _ => error,
    }
}

struct RowWriter {
    page: Page,
    filter: Option<ChangeFilter>,
    sink: ReplySink,
}

impl RowWriter {
    fn new(layout: Layout, filter: Option<ChangeFilter>, sink: ReplySink) -> Self {
        let mut page = Page::new(layout);
        if layout != Layout::Jsonl {
            page.push(COLUMNS.map(str::to_owned).to_vec());
        }
        Self { page, filter, sink }
    }

    /// Sends the rows that precede an error too, since they are right.
    fn write(&mut self, history: &History, deltas: &[Delta], reach: &Admitted) -> Result<()> {
        let written = deltas.iter().try_for_each(|delta| self.write_step(history, delta, reach));
        self.send().and(written)
    }

    fn write_step(&mut self, history: &History, delta: &Delta, reach: &Admitted) -> Result<()> {
        let (step, scope) = (&delta.step, &delta.step.entry.scope);
        let share = reach.share(scope);
        let is_whole = matches!(share, Share::All);
        let subject = if is_whole { scope.to_string() } else { "an inventory".into() };
        if step.is_gap {
            return Err(anyhow!(
                "the cursor is too old: the changes of {subject} up to {} have left the history; \
                 {WHEN_TOO_OLD}",
                format_time(step.entry.time)
            ));
        }
        // A row waits for the next, because the last one's cursor must be past the whole step:
        // otherwise it would need the version before, which leaves the history first.
        let mut held = None;
        let compared = history.for_each_change(delta, &mut |number, change: Change<'_>| {
            let Some(change) = change_filter::visible(change, scope, &share) else { return Ok(()) };
            if let Some(filter) = &self.filter
                && !filter.matches(scope, change)?
            {
                return Ok(());
            }
            match held.replace((number, row(&step.entry, change))) {
                Some((number, row)) => self.add(&step.within(number), row),
                None => Ok(()),
            }
        });
        compared.map_err(|error| match error.is::<Lost>() {
            true if !is_whole => anyhow!(
                "a version of {subject} is lost; to go on without its changes, use since={}",
                step.to
            ),
            true => anyhow!("{error}; to go on without its changes, use since={}", step.to),
            false => error,
        })?;
        held.map_or(Ok(()), |(_, row)| self.add(&step.to, row))
    }

    fn add(&mut self, cursor: &Cursor, mut row: Value) -> Result<()> {
        row["cursor"] = cursor.to_string().into();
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
