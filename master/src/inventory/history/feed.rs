//! A reader of the changes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use brine_history::{Change, Cursor, CursorError, Log};
use brine_runtime::clock::Timestamp;
use brine_runtime::ipc::NotFound;
use brine_wire::peer::history::{Base, Entry, Position};
use brine_wire::value::{Value, json};
use brine_wire::{Record, Scope};
use tokio::sync::watch;
use tokio::time::timeout;

use super::{History, format_time, too_early};
use crate::inventory::registry::{Delta, Wants};

/// How long a reader waits for this member to copy what its peers have.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(5);

/// Where a feed starts.
pub(crate) enum Since {
    Oldest,
    Time(Timestamp),
    Cursor(Cursor),
    Now,
}

pub(crate) struct Feed {
    history: History,
    /// The place after the steps that have been returned.
    pub(crate) cursor: Cursor,
    wants: Wants,
    stops_at_gap: bool,
    end: watch::Receiver<Position>,
}

impl History {
    /// Finds the cursor at which a reader of the wanted scopes starts.
    pub(crate) async fn cursor(
        &self,
        since: Since,
        wants: Arc<dyn Fn(&Scope) -> bool + Send + Sync>,
    ) -> Result<Cursor> {
        self.catch_up().await;
        let (registry, Timestamp(now)) = (&self.registry, Timestamp::now());
        Ok(match since {
            Since::Oldest => registry.with_history(move |log| log.cursor_at_oldest(now)).await,
            Since::Now => registry.with_history(Log::cursor_at_end).await,
            Since::Time(Timestamp(time)) => {
                let find = move |log: &Log| log.cursor_at(time, now, &*wants);
                registry.with_history(find).await.map_err(too_early)?
            }
            Since::Cursor(cursor) => {
                self.wait_for_cursor(&cursor).await?;
                cursor
            }
        })
    }

    /// When the history began, if that is after `time` and there were inventories already.
    pub(crate) async fn began_after(&self, Timestamp(time): Timestamp) -> Option<u64> {
        let find = move |log: &Log| {
            let began = log.extent().began;
            (time < began && log.entries().any(|it| it.base == Some(Base::Initial)))
                .then_some(began)
        };
        self.registry.with_history(find).await
    }

    /// The names that `part` takes from the wanted scopes that the history has ever had.
    pub(crate) async fn names(
        &self,
        part: fn(&Scope) -> &str,
        wants: impl Fn(&Scope) -> bool + Send + 'static,
    ) -> BTreeSet<String> {
        let find = move |log: &Log| {
            BTreeSet::from_iter(log.scopes().filter(|it| wants(it)).map(|it| part(it).to_owned()))
        };
        self.registry.with_history(find).await
    }

    pub(crate) fn feed(&self, cursor: Cursor, wants: Wants) -> Feed {
        Feed {
            history: self.clone(),
            cursor,
            wants,
            stops_at_gap: false,
            end: self.registry.history_end(),
        }
    }

    pub(crate) fn end(&self) -> Position {
        self.registry.history_end().borrow().clone()
    }

    /// Gives a member that has just started some time to copy what it missed.
    pub(crate) async fn catch_up(&self) {
        let caught_up = self.cluster.wait_for(|view| (!view.is_catching_up()).then_some(()));
        let _ = timeout(CATCH_UP_TIMEOUT, caught_up).await;
    }

    /// Another member may have issued the cursor a moment ago.
    async fn wait_for_cursor(&self, cursor: &Cursor) -> Result<()> {
        let has_peers = self.cluster.with_view(|view| !view.others().is_empty());
        let mut end = self.registry.history_end();
        let is_known = async {
            loop {
                let cursor = cursor.clone();
                let checked = self.registry.with_history(move |log| log.check(&cursor)).await;
                if checked != Err(CursorError::Unknown) {
                    return true;
                }
                if !has_peers || end.changed().await.is_err() {
                    return false;
                }
            }
        };
        if timeout(CATCH_UP_TIMEOUT, is_known).await == Ok(true) {
            return Ok(());
        }
        let cause = match has_peers {
            true => {
                "try again once the member that gave it is reachable, or if that has lost its data,"
            }
            false => "it is another master's, or this one was wiped or restored;",
        };
        let why =
            format!("{}: {cause} read the inventory again, and start anew", CursorError::Unknown);
        Err(NotFound(why).into())
    }
}

impl Feed {
    /// Makes a gap anywhere ahead the next step, and the last. For a reader that hands out cursors.
    pub(crate) fn stopping_at_gap(self) -> Self {
        Self { stops_at_gap: true, ..self }
    }

    /// Returns the next steps, and none at the end. A refusal is a [`CursorError`].
    pub(crate) async fn next(&mut self) -> Result<Vec<Delta>> {
        self.end.mark_unchanged();
        let (cursor, wants) = (self.cursor.clone(), self.wants.clone());
        let steps = self.history.registry.history_steps(cursor, wants, self.stops_at_gap);
        let (deltas, cursor) = steps.await?;
        self.cursor = cursor;
        Ok(deltas)
    }

    /// Waits until the history has changed since the last call of [`next`](Self::next).
    pub(crate) async fn wait(&mut self) {
        if self.end.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
    }

    /// Moves a feed that is [too old](CursorError::TooOld) to where it can go on.
    pub(crate) async fn skip_missed(&mut self) {
        let mut cursor = self.cursor.clone();
        let skip = move |log: &Log| {
            log.skip_to_floor(&mut cursor);
            cursor
        };
        self.cursor = self.history.registry.with_history(skip).await;
    }
}

/// A change as users see it, without its cursor.
pub(crate) fn row(entry: &Entry, change: Change<'_>) -> Value {
    let Scope { minion, rtype } = &entry.scope;
    let grains = |side: Option<Record<'_>>| side.map_or(Value::Null, |it| it.grains(rtype).into());
    let mut row = json!({
        "time": format_time(entry.time), "type": rtype, "id": change.id, "minion": minion,
        "change": change.kind(),
    });
    row["before"] = grains(change.before);
    row["after"] = grains(change.after);
    row
}
