//! Reads the changes of the inventory that a user may see, for `resource.changes` and for `/v1`.

use std::sync::Arc;

use anyhow::{Result, bail};
use brine_access::{Denied, Principal};
use brine_history::{Change, Cursor, CursorError};
use brine_matchers::TargetSpec;
use brine_runtime::cli::UsageError;
use brine_runtime::daemon::blocking;
use brine_runtime::ipc::{NotFound, ReplySink};
use brine_runtime::spelling::nearest;
use brine_wire::peer::history::Entry;
use brine_wire::value::Value;
use brine_wire::{MinionId, ResourceType, Scope};
use tokio::sync::watch;

use super::Master;
use crate::inventory::history::{Feed, History, Lost, Since, format_time, parse_time, row};
use crate::inventory::registry::Delta;
use crate::query::change_filter::{self, ChangeFilter};
use crate::query::fleet::{Admitted, Resolver, Share};

const WHEN_TOO_OLD: &str = "since=0 starts at the oldest change that is kept, and \
    inventory_history_max_age and inventory_history_max_bytes set how much that is";

#[derive(Debug)]
pub(crate) struct ChangeQuery {
    pub(crate) rtype: Option<ResourceType>,
    pub(crate) minion: Option<MinionId>,
    pub(crate) target: Option<TargetSpec>,
    /// A cursor, `0`, an age or a time. By default a follower starts now, and others at the oldest.
    pub(crate) since: Option<String>,
}

/// Takes the changes, on a blocking thread.
pub(super) trait ChangeSink: Send {
    fn add(&mut self, row: Value) -> Result<()>;

    fn flush(&mut self, reached: Reached) -> Result<()>;
}

/// Where the reader is, after the rows that have been added.
pub(super) enum Reached {
    Cursor(Cursor),
    End(Cursor),
    /// The rows before it are right.
    Failure,
}

pub(super) struct ChangeReader<'a> {
    master: &'a Master,
    principal: &'a Principal,
    feed: Feed,
    filter: Option<ChangeFilter>,
    /// What the feed selects by.
    reach: watch::Sender<Admitted>,
    follows: bool,
    is_from_oldest: bool,
}

impl<'a> ChangeReader<'a> {
    /// `resolver` is limited to what the principal sees.
    pub(super) async fn open(
        ChangeQuery { rtype, minion, target, since }: ChangeQuery,
        follows: bool,
        (master, resolver, principal): (&'a Master, &Resolver, &'a Principal),
        sink: &ReplySink,
    ) -> Result<Self> {
        let history = &master.history;
        let since = match since {
            Some(text) => parse_since(&text)?,
            None if follows => Since::Now,
            None => Since::Oldest,
        };
        let filter =
            target.map(|it| ChangeFilter::new(&it, &master.nodegroups.get())).transpose()?;
        resolver.warn_if_no_reach(sink).await?;
        let reach = watch::Sender::new(resolver.hosts().await?);
        let wanted = (rtype.clone(), minion.clone(), filter.clone(), reach.subscribe());
        let wants = Arc::new(move |scope: &Scope| {
            let (rtype, minion, filter, reach) = &wanted;
            rtype.as_ref().is_none_or(|it| *it == scope.rtype)
                && minion.as_ref().is_none_or(|it| *it == scope.minion)
                && filter.as_ref().is_none_or(|it| it.may_match(scope))
                && reach.borrow().may_have_any_of(scope)
        });
        if let Since::Time(time) = since
            && let Some(began) = history.began_after(time).await
        {
            sink.warn(format!("the history began at {}", format_time(began))).await?;
        }
        let is_from_oldest = matches!(since, Since::Oldest);
        let cursor = history.cursor(since, wants.clone()).await?;
        let context = (history, resolver, sink);
        if let Some(rtype) = &rtype {
            warn_if_unknown(context, "type", rtype.as_str(), |it| it.rtype.as_str()).await?;
        }
        if let Some(minion) = &minion {
            warn_if_unknown(context, "minion", minion.as_str(), |it| it.minion.as_str()).await?;
        }
        let feed = history
            .feed(cursor, Arc::new(move |entry: &Entry| wants(&entry.scope)))
            .stopping_at_gap();
        Ok(Self { master, principal, feed, filter, reach, follows, is_from_oldest })
    }

    pub(super) fn start(&self) -> &Cursor {
        &self.feed.cursor
    }

    pub(super) async fn read(self, output: Box<dyn ChangeSink>) -> Result<()> {
        let Self { master, principal, mut feed, filter, reach, follows, is_from_oldest } = self;
        let (history, mut may_restart) = (&master.history, is_from_oldest);
        let (mut writer, end) = (StepWriter { filter, output }, history.end());
        loop {
            // A follower may outlast the caller's rules, and the grains that those test.
            let rights = master.rights(principal)?;
            if rights.is_empty() {
                bail!(Denied("no rule is for this user any longer".into()));
            }
            let admitted = master.resolver.hosts_among(&rights.reach()).await?;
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
            let is_last = !follows && (is_at_end || feed.cursor.position().covers_all(&end));
            let reached = match feed.cursor.clone() {
                cursor if is_last => Reached::End(cursor),
                cursor => Reached::Cursor(cursor),
            };
            let write = move || {
                let written =
                    deltas.iter().try_for_each(|it| writer.write_step(&history, it, &admitted));
                let reached = if written.is_ok() { reached } else { Reached::Failure };
                writer.output.flush(reached).and(written).map(|()| writer)
            };
            writer = blocking(write).await?;
            if is_last {
                return Ok(());
            } else if is_at_end {
                feed.wait().await;
            }
        }
    }
}

/// A mistyped name would otherwise read as if nothing had changed.
async fn warn_if_unknown(
    (history, resolver, sink): (&History, &Resolver, &ReplySink),
    noun: &str,
    name: &str,
    part: fn(&Scope) -> &str,
) -> Result<()> {
    let reach = resolver.hosts().await?;
    let is_limited = !reach.is_all();
    let known = history.names(part, move |scope| reach.has_all_of(scope)).await;
    if !known.contains(name) {
        let nearest = nearest(name, known.iter().map(String::as_str));
        let hint = nearest.map_or(String::new(), |it| format!("; did you mean `{it}`?"));
        // The caller may see some records of other scopes too, so only a near miss is suspect.
        if !is_limited || nearest.is_some() {
            sink.warn(format!("the history has no {noun} {name}{hint}")).await?;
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
        Some(CursorError::TooOld) => NotFound(format!("{error}; {WHEN_TOO_OLD}")).into(),
        _ => error,
    }
}

struct StepWriter {
    filter: Option<ChangeFilter>,
    output: Box<dyn ChangeSink>,
}

impl StepWriter {
    fn write_step(&mut self, history: &History, delta: &Delta, reach: &Admitted) -> Result<()> {
        let (step, scope) = (&delta.step, &delta.step.entry.scope);
        let share = reach.share(scope);
        let is_whole = matches!(share, Share::All);
        let subject = if is_whole { scope.to_string() } else { "an inventory".into() };
        if step.is_gap {
            bail!(NotFound(format!(
                "the cursor is too old: the changes of {subject} up to {} have left the history; \
                 {WHEN_TOO_OLD}",
                format_time(step.entry.time)
            )));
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
        compared.map_err(|error| {
            let lost = match error.is::<Lost>() {
                true if is_whole => error.to_string(),
                true => format!("a version of {subject} is lost"),
                false => return error,
            };
            NotFound(format!("{lost}; to go on without its changes, use since={}", step.to)).into()
        })?;
        held.map_or(Ok(()), |(_, row)| self.add(&step.to, row))
    }

    fn add(&mut self, cursor: &Cursor, mut row: Value) -> Result<()> {
        row["cursor"] = cursor.to_string().into();
        self.output.add(row)
    }
}
