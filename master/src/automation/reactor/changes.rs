//! Turns the changes of inventories that rules ask for into events.
//!
//! Every member follows its own copy of the history, and logs the same batches under the same
//! reaction keys. Its place in the history is saved only once the events are durable, so a crash
//! can repeat an event, which its key suppresses, and cannot lose one.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_history::{Cursor, CursorError};
use brine_matchers::Pattern;
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::{WarnOnce, blocking};
use brine_wire::Scope;
use brine_wire::peer::history::{Base, Entry};
use brine_wire::value::{Value, json};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use super::rules::{REPORT_TAG_PREFIX, Rules};
use super::{RETRY_DELAY, Reactor, ReactorDeps};
use crate::events::EventLog;
use crate::inventory::history::{History, Lost, Since, row};
use crate::inventory::registry::Delta;
use crate::query::change_filter::ChangeFilter;

/// A batch ends at this many changes, or once their records take this much.
const BATCH_CHANGES: usize = 500;
const BATCH_BYTES: usize = 256 << 10;

/// What a row takes beside its records.
const ROW_BYTES: usize = 100;

/// The event log's queue is bounded, so it is flushed once the records in it take this much.
const MAX_UNFLUSHED_BYTES: usize = 2 << 20;

/// How long a place may stay unsaved if it has only passed changes that no rule wants.
const SAVE_INTERVAL: Duration = Duration::from_secs(5);

/// One target that rules watch.
#[derive(Clone)]
pub(super) struct Watch {
    pub(super) tgt: String,
    pub(super) filter: ChangeFilter,
    /// The tag globs of those rules.
    pub(super) tags: Vec<Pattern>,
    /// Earlier changes are not its concern.
    pub(super) since: Timestamp,
}

#[derive(Serialize, Deserialize)]
struct Place {
    cursor: String,
    /// Since when each target has been watched.
    since: BTreeMap<String, Timestamp>,
}

/// Whether a tag, or a rule's glob, is of the events that this module publishes.
pub(super) fn is_changes_tag(tag: &str) -> bool {
    tag.starts_with("brine/resource/") && tag.ends_with("/changes")
}

fn tag(scope: &Scope) -> String {
    format!("brine/resource/{}/{}/changes", scope.minion, scope.rtype)
}

impl Watch {
    fn wants(&self, entry: &Entry) -> bool {
        let tag = tag(&entry.scope);
        entry.time >= self.since.0
            && self.filter.may_match(&entry.scope)
            && self.tags.iter().any(|glob| glob.matches(&tag).unwrap_or(false))
    }
}

pub(super) async fn follow(reactor: &Reactor, deps: &ReactorDeps) {
    let (mut rules, mut warning) = (reactor.0.rules.subscribe(), WarnOnce::default());
    loop {
        let current = rules.borrow_and_update().clone();
        let failure = tokio::select! {
            Err(error) = follow_with(&current, deps) => Some(error),
            _ = rules.changed() => None,
        };
        if let Some(error) = failure {
            warning.warn(format!("the reactor cannot read the inventory's changes: {error:#}"));
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }
}

/// Continues from the saved place.
async fn follow_with(rules: &Rules, deps: &ReactorDeps) -> Result<Infallible> {
    let ReactorDeps { history, registry, events, .. } = deps;
    let saved: Option<Place> = registry.reactor_record().await?;
    if rules.watches.is_empty() {
        if saved.is_some() {
            registry.set_reactor_record(None::<Place>).await?;
        }
        return std::future::pending().await;
    }
    let mut watches = rules.watches.clone();
    for watch in &mut watches {
        let since = saved.as_ref().and_then(|place| place.since.get(&watch.tgt));
        watch.since = since.copied().unwrap_or(watch.since);
    }
    let since = BTreeMap::from_iter(watches.iter().map(|it| (it.tgt.clone(), it.since)));
    let save = |cursor: &Cursor| {
        let place = Place { cursor: cursor.to_string(), since: since.clone() };
        async move {
            events.flush().await?;
            registry.set_reactor_record(Some(place)).await
        }
    };
    history.catch_up().await;
    let cursor = match saved {
        Some(place) => place.cursor.parse()?,
        None => history.cursor(Since::Oldest, Arc::new(|_: &Scope| true)).await?,
    };
    let watches: Arc<[Watch]> = watches.into();
    let wanted = watches.clone();
    let wants = move |entry: &Entry| wanted.iter().any(|watch| watch.wants(entry));
    let mut feed = history.feed(cursor, Arc::new(wants));
    save(&feed.cursor).await?;
    let (mut saved_at, mut saved_cursor) = (Instant::now(), feed.cursor.clone());
    loop {
        let deltas = match feed.next().await {
            Err(error) if error.downcast_ref() == Some(&CursorError::TooOld) => {
                report_missed(events, None, "they have left the history");
                feed.skip_missed().await;
                continue;
            }
            deltas => deltas?,
        };
        let is_at_end = deltas.is_empty();
        let (history, events, watches) = (history.clone(), events.clone(), watches.clone());
        let mut publisher = Publisher { history, events, runtime: Handle::current(), unflushed: 0 };
        if let Err((error, done)) = blocking(move || publisher.publish_all(&watches, &deltas)).await
        {
            if let Some(done) = done {
                save(&done).await?;
            }
            return Err(error);
        }
        if feed.cursor != saved_cursor && (!is_at_end || saved_at.elapsed() > SAVE_INTERVAL) {
            save(&feed.cursor).await?;
            (saved_at, saved_cursor) = (Instant::now(), feed.cursor.clone());
        }
        if is_at_end {
            feed.wait().await;
        }
    }
}

struct Publisher {
    history: History,
    events: EventLog,
    runtime: Handle,
    unflushed: usize,
}

struct Batch<'a> {
    watch: &'a Watch,
    /// How many batches of this step came before.
    number: u64,
    changes: Vec<Value>,
    bytes: usize,
}

impl Publisher {
    /// An error comes with the cursor after the last step that was published.
    fn publish_all(
        &mut self,
        watches: &[Watch],
        deltas: &[Delta],
    ) -> Result<(), (anyhow::Error, Option<Cursor>)> {
        let mut done = None::<&Cursor>;
        for delta in deltas {
            self.publish_step(watches, delta).map_err(|error| (error, done.cloned()))?;
            done = Some(&delta.step.to);
        }
        Ok(())
    }

    /// Fails only if trying again may help.
    fn publish_step(&mut self, watches: &[Watch], delta: &Delta) -> Result<()> {
        let (entry, history) = (&delta.step.entry, self.history.clone());
        if delta.step.is_gap {
            if entry.base != Some(Base::Initial) {
                report_missed(&self.events, Some(&entry.scope), "they have left the history");
            }
            return Ok(());
        }
        let batches = watches.iter().filter(|watch| watch.wants(entry));
        let batches =
            batches.map(|watch| Batch { watch, number: 0, changes: Vec::new(), bytes: 0 });
        let (mut batches, mut match_error) = (Vec::from_iter(batches), None);
        let compared = history.for_each_change(delta, &mut |_, change| {
            for batch in &mut batches {
                let matched = batch.watch.filter.matches(&entry.scope, change);
                if !matched.map_err(|error| match_error = Some(error)).unwrap_or(false) {
                    continue;
                }
                let records = change.before.iter().chain(&change.after);
                batch.bytes +=
                    records.map(|it| it.id.len() + it.packed.len() + ROW_BYTES).sum::<usize>();
                batch.changes.push(row(entry, change));
                if batch.changes.len() == BATCH_CHANGES || batch.bytes >= BATCH_BYTES {
                    self.publish(delta, batch)?;
                }
            }
            Ok(())
        });
        let missed = match compared {
            Err(error) if !error.is::<Lost>() => return Err(error),
            compared => compared.err().or(match_error),
        };
        if let Some(error) = missed {
            report_missed(&self.events, Some(&entry.scope), &format!("{error:#}"));
        }
        let mut unfinished = batches.iter_mut().filter(|batch| !batch.changes.is_empty());
        unfinished.try_for_each(|batch| self.publish(delta, batch))
    }

    fn publish(&mut self, Delta { step, .. }: &Delta, batch: &mut Batch<'_>) -> Result<()> {
        let (Entry { scope, version, changed, .. }, tgt) = (&step.entry, &batch.watch.tgt);
        batch.number += 1;
        let mut body =
            json!({"id": scope.minion, "type": scope.rtype, "tgt": tgt, "batch": batch.number});
        body["changes"] = Value::Array(std::mem::take(&mut batch.changes));
        // Members that compare different versions get different batches, so the key names both.
        let (epoch, before) = (version.epoch.0, step.before_manifest);
        let change = format!("{epoch} {before} {} {} {tgt}", version.manifest, batch.number);
        self.events.publish_shared(tag(scope), body, *changed, &change);
        self.unflushed += std::mem::take(&mut batch.bytes);
        if self.unflushed >= MAX_UNFLUSHED_BYTES {
            self.unflushed = 0;
            self.runtime.block_on(self.events.flush())?;
        }
        Ok(())
    }
}

fn report_missed(events: &EventLog, scope: Option<&Scope>, why: &str) {
    let what = scope.map_or("the inventory".into(), Scope::to_string);
    tracing::warn!("the reactor has missed changes of {what}: {why}");
    let (minion, rtype) = scope.map(|scope| (&scope.minion, &scope.rtype)).unzip();
    let body = json!({"id": minion, "type": rtype, "why": why});
    events.publish(format!("{REPORT_TAG_PREFIX}missed_changes"), body);
}
