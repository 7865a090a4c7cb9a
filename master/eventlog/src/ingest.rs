//! Deduplicates and appends events from minions, from peers and from this master.

use anyhow::Result;
use brine_wire::minion::events::{
    EventBatch, EventId, EventKey, EventReply, StreamOffset, escape_tag_part,
};
use brine_wire::peer::log::{JOB_STREAM, StreamEntry, StreamItem, job_sender};
use brine_wire::value::{Value, json};
use brine_wire::{Epoch, MinionId};

use super::appender::Appender;
use super::body::{Body, MasterEvent, Recipients};
use super::offsets::Offsets;
use super::row::StreamPosition;
use super::{BatchError, SyncStatus};

pub(super) struct Ingest<'t> {
    pub(super) log: Appender<'t>,
    pub(super) offsets: Offsets<'t>,
}

impl Ingest<'_> {
    /// Logs the new events of a batch and advances the stream's offset past it. An invalid event is
    /// replaced by a `refused` report, so that it does not block the stream.
    pub(super) fn minion_batch(
        &mut self,
        minion: &MinionId,
        epoch: Epoch,
        batch: &EventBatch,
        sync_status: SyncStatus,
    ) -> Result<Result<EventReply, BatchError>> {
        let mut streams = self.offsets.get(minion)?;
        if epoch < streams.epoch {
            return Ok(Err(BatchError::Superseded));
        }
        let offset = streams.offset(batch.stream);
        let Some(unseen) = batch.after(offset) else {
            return Ok(Ok(EventReply { offset }));
        };
        let skipped = batch.start.count.saturating_sub(offset.map_or(0, |offset| offset.count));
        let lost = if sync_status.may_be_stale { skipped } else { unseen.lost };
        if lost > 0 && sync_status.expects_replication {
            return Ok(Err(BatchError::CatchingUp));
        }
        streams.epoch = epoch;
        let stream = streams.touch(batch.stream);
        let at = |offset, lost| StreamPosition {
            minion: minion.as_str(),
            stream: batch.stream,
            offset,
            lost,
        };
        if lost > 0 {
            self.log_gap(minion, at(batch.start, lost), false)?;
        }
        stream.advance(batch.start.count, batch.start);
        for event in unseen.events {
            stream.offset = stream.offset.advanced_by(event.id);
            let Some(content) = &event.content else {
                stream.min_accepted = stream.offset.count;
                continue;
            };
            let (key, body) = match Body::from_minion(minion, content) {
                Ok(body) => (content.key.map(|key| key.for_minion(minion)), body),
                Err(why) => {
                    (None, outbox_report(minion, "refused", "reason", why.to_string().into()))
                }
            };
            self.log_event(minion, at(stream.offset, 0), key, &body)?;
        }
        stream.offset = batch.end();
        self.offsets.put(minion, streams)?;
        Ok(Ok(EventReply { offset: Some(batch.end()) }))
    }

    /// Logs a master event. A cluster-wide one is appended to this run's job stream.
    pub(super) fn master_event(&mut self, event: &MasterEvent, run: u64) -> Result<()> {
        let Recipients::Cluster(key) = event.recipients else {
            return self.log.append(event.id, None, &event.body, None).map(drop);
        };
        let sender = job_sender(run);
        let mut streams = self.offsets.get(&sender)?;
        let stream = streams.touch(JOB_STREAM);
        let offset = stream.offset.advanced_by(event.id);
        let stream_position =
            StreamPosition { minion: sender.as_str(), stream: JOB_STREAM, offset, lost: 0 };
        if self.log_event(&sender, stream_position, key, &event.body)? {
            stream.offset = offset;
            self.offsets.put(&sender, streams)?;
        }
        Ok(())
    }

    /// Logs a peer's entries, skipping duplicates. The peer's earlier entries must have been
    /// ingested already.
    pub(super) fn peer_entries(&mut self, entries: &[StreamEntry], is_history: bool) -> Result<()> {
        let (mut missed, mut last_missed) = (0, StreamOffset::ORIGIN);
        for run in entries.chunk_by(|one, next| one.minion == next.minion) {
            let minion = &run[0].minion;
            let mut streams = self.offsets.get(minion)?;
            for &StreamEntry { stream: id, offset, ref item, .. } in run {
                let stream = streams.touch(id);
                let at =
                    |lost| StreamPosition { minion: minion.as_str(), stream: id, offset, lost };
                // Every member should get every offset of a job stream, so a skipped offset is a
                // lost event.
                let preceding = offset
                    .count
                    .saturating_sub(u64::from(matches!(item, StreamItem::Event { .. })));
                if id == JOB_STREAM && preceding > stream.offset.count {
                    (missed, last_missed) = (missed + (preceding - stream.offset.count), offset);
                }
                match item {
                    StreamItem::Event { .. } if offset.count <= stream.min_accepted => {}
                    StreamItem::Event { tag, fields, key } => {
                        let body = Body { tag: tag.clone(), fields: fields.clone(), is_history };
                        self.log_event(minion, at(0), *key, &body)?;
                        stream.advance(offset.count - 1, offset);
                    }
                    StreamItem::Gap { count } => {
                        let lost = offset.count.saturating_sub(stream.offset.count).min(*count);
                        if lost > 0 && id != JOB_STREAM {
                            self.log_gap(minion, at(lost), is_history)?;
                        }
                        stream.advance(offset.count, offset);
                    }
                }
            }
            self.offsets.put(minion, streams)?;
        }
        if missed > 0 {
            let gap_report = Body::from_value("brine/log/gap".into(), json!({"count": missed}));
            self.log.append(gap_id(last_missed), None, &Body { is_history, ..gap_report }, None)?;
        }
        Ok(())
    }

    fn log_event(
        &mut self,
        minion: &MinionId,
        stream_position: StreamPosition,
        key: Option<EventKey>,
        body: &Body,
    ) -> Result<bool> {
        self.log.append(
            stream_position.offset.last.for_minion(minion),
            key,
            body,
            Some(stream_position),
        )
    }

    fn log_gap(
        &mut self,
        minion: &MinionId,
        stream_position: StreamPosition,
        is_history: bool,
    ) -> Result<()> {
        let body = Body {
            is_history,
            ..outbox_report(minion, "gap", "count", stream_position.lost.into())
        };
        self.log
            .append(
                gap_id(stream_position.offset).for_minion(minion),
                None,
                &body,
                Some(stream_position),
            )
            .map(drop)
    }
}

/// Derives a gap's id from its end, so that it is the same on every master.
pub(super) fn gap_id(end: StreamOffset) -> EventId {
    let mut id = end.last;
    id.0[15] ^= 1;
    id
}

fn outbox_report(minion: &MinionId, kind: &str, field: &str, value: Value) -> Body {
    let tag = format!("brine/outbox/{}/{kind}", escape_tag_part(minion));
    Body::from_value(tag, json!({"id": minion, field: value}))
}
