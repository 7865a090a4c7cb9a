//! Reads the event log from the start of a run, on any member.
//!
//! Each member numbers its own log, so a run marks its start with an event that every member copies.
//! A copy follows all that its origin had logged before, so whatever comes after the mark is new.
//! An event before the mark is new only if it was both created and logged after the run's start.

use std::time::Duration;

use anyhow::{Context, Result};
use brine_orchestration::{EventReader, LogEntry};
use brine_wire::minion::events::EventId;
use brine_wire::peer::log::LogCursor;
use brine_wire::value::text;
use futures_util::StreamExt;
use futures_util::stream::{self, LocalBoxStream};
use tokio::time::timeout;

use super::RunHost;
use crate::api::events::{EventStream, Seen};

/// How far a member's clock may be behind, for it to find the mark. In microseconds.
const MAX_SKEW: u64 = 10_000_000;

pub(super) struct RunEvents<'a> {
    host: &'a RunHost,
    /// What the user sees of each batch, and the `seq` that it reaches.
    batches: LocalBoxStream<'a, Result<(Vec<Seen>, u64)>>,
    /// The `seq` of the mark.
    mark: Option<u64>,
    position: u64,
    /// The end of the log when this was opened.
    end: u64,
}

impl<'a> RunEvents<'a> {
    pub(super) async fn open(host: &'a RunHost, tags: &str) -> Result<Self> {
        let (from, mark) = find_start(host).await?;
        let end = host.master.events.end();
        let events =
            EventStream::open(&host.master, &host.principal, Some(tags), Some(from), true).await?;
        // The stream keeps its pending read, which would lose a batch if a timeout dropped it.
        let batches = stream::unfold(events, |mut events| async move {
            let seen = events.next().await.transpose()?;
            Some((seen.map(|seen| (seen, events.seq())), events))
        });
        Ok(Self { host, batches: batches.boxed_local(), mark, position: from.seq, end })
    }

    fn entry(&self, seen: Seen) -> Option<LogEntry> {
        match seen {
            Seen::Missed { cursor, .. } => {
                self.mark.is_none_or(|mark| cursor.seq > mark).then_some(LogEntry::Gap)
            }
            Seen::Event { cursor, sender, json, .. } => {
                let body = text::decode(json).ok()?;
                let created = EventId::from_hex(body["event_id"].as_str()?)?.created_at();
                let is_new = cursor.seq > self.mark.unwrap_or(self.end)
                    || created.as_millis() >= u128::from(self.host.started.0 / 1000);
                is_new.then_some(LogEntry::Event { sender, body })
            }
        }
    }
}

impl EventReader for RunEvents<'_> {
    fn next(&mut self, patience: Duration) -> Result<Vec<LogEntry>> {
        let patience = if self.has_caught_up() { patience } else { Duration::MAX };
        let (host, batch) = (self.host, self.batches.next());
        let Ok(batch) = host.runtime.block_on(async { timeout(patience, batch).await }) else {
            return Ok(Vec::new());
        };
        let (seen, position) = batch.context("the event log has stopped")??;
        self.position = position;
        Ok(seen.into_iter().filter_map(|seen| self.entry(seen)).collect())
    }

    fn has_caught_up(&self) -> bool {
        self.position >= self.end
    }
}

/// The place after the last event that is certainly older than the run, and the `seq` of the mark.
async fn find_start(host: &RunHost) -> Result<(LogCursor, Option<u64>)> {
    let (log, started) = (&host.master.events, host.started.0);
    let (mut seq, mut stride) = (log.end(), 1);
    while seq > 0 {
        let logged = log.get(seq).await?.and_then(|(_, json)| logged_at(&json));
        if logged.is_some_and(|logged| logged + MAX_SKEW < started) {
            break;
        }
        (seq, stride) = (seq.saturating_sub(stride), stride * 2);
    }
    let (mut from, tag) = (log.cursor(Some(seq)).await?, host.start_tag());
    let mut reader = host.master.event_tail.reader(log, from, false);
    while let Some(batch) = reader.next().await? {
        for event in &batch.events {
            if event.tag == tag && event.sender.is_none() {
                return Ok((from, Some(event.cursor.seq)));
            }
            if logged_at(&event.json).is_some_and(|logged| logged < started) {
                from = event.cursor;
            }
        }
    }
    Ok((from, None))
}

/// The `_stamp` that the log puts at the end of an event's JSON, in microseconds.
fn logged_at(json: &str) -> Option<u64> {
    let (_, rest) = json.rsplit_once(r#""_stamp":""#)?;
    let time: jiff::Timestamp = rest.split('"').next()?.parse().ok()?;
    time.as_microsecond().try_into().ok()
}
