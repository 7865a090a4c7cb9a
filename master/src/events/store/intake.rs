//! Which events are new to the log, whether they come from a minion, from a peer or from this master.

use anyhow::Result;
use brine_wire::events::{
    Entry, EventBatch, EventId, EventKey, EventReply, JOB_STREAM, Mark, Step, job_sender, tag_part,
};
use brine_wire::value::{Value, json};
use brine_wire::{Epoch, MinionId};

use super::appender::Appender;
use super::body::{Audience, Body, OwnEvent};
use super::marks::Marks;
use super::row::Origin;
use super::{Refusal, Standing};

pub(super) struct Intake<'t> {
    pub(super) log: Appender<'t>,
    pub(super) marks: Marks<'t>,
}

impl Intake<'_> {
    /// Logs the part of the batch that is new, and moves the stream's mark past it. An event that
    /// breaks a rule is replaced by a report, so that its stream goes on.
    pub(super) fn receive(
        &mut self,
        minion: &MinionId,
        epoch: Epoch,
        batch: &EventBatch,
        standing: Standing,
    ) -> Result<Result<EventReply, Refusal>> {
        let mut streams = self.marks.get(minion)?;
        if epoch < streams.epoch {
            return Ok(Err(Refusal::Superseded));
        }
        let mark = streams.mark(batch.stream);
        let Some(news) = batch.after(mark) else { return Ok(Ok(EventReply { mark })) };
        let skipped = batch.start.count.saturating_sub(mark.map_or(0, |mark| mark.count));
        let lost = if standing.is_in_doubt { skipped } else { news.lost };
        if lost > 0 && standing.expects_copies {
            return Ok(Err(Refusal::Early));
        }
        streams.epoch = epoch;
        let stream = streams.advancing(batch.stream);
        let at = |mark, lost| Origin { minion: minion.as_str(), stream: batch.stream, mark, lost };
        if lost > 0 {
            self.log_gap(minion, at(batch.start, lost), false)?;
        }
        stream.advance(batch.start.count, batch.start);
        for event in news.events {
            stream.mark = stream.mark.then(event.id);
            let Some(content) = &event.content else {
                stream.closed = stream.mark.count;
                continue;
            };
            let (key, body) = match Body::of_minion(minion, content) {
                Ok(body) => (content.key.map(|key| key.of(minion)), body),
                Err(why) => (None, report(minion, "refused", "reason", why.to_string().into())),
            };
            self.log_event(minion, at(stream.mark, 0), key, &body)?;
        }
        stream.mark = batch.end();
        self.marks.put(minion, streams)?;
        Ok(Ok(EventReply { mark: Some(batch.end()) }))
    }

    /// Logs an event of the master's own. One for the cluster continues the stream of this run.
    pub(super) fn own(&mut self, event: &OwnEvent, run: u64) -> Result<()> {
        let Audience::Cluster(key) = event.audience else {
            return self.log.append(event.id, None, &event.body, None).map(drop);
        };
        let sender = job_sender(run);
        let mut streams = self.marks.get(&sender)?;
        let stream = streams.advancing(JOB_STREAM);
        let mark = stream.mark.then(event.id);
        let origin = Origin { minion: sender.as_str(), stream: JOB_STREAM, mark, lost: 0 };
        if self.log_event(&sender, origin, key, &event.body)? {
            stream.mark = mark;
            self.marks.put(&sender, streams)?;
        }
        Ok(())
    }

    /// Logs what is new of a peer's entries, which must follow all that it logged before them.
    pub(super) fn copy(&mut self, entries: &[Entry], is_history: bool) -> Result<()> {
        let (mut missed, mut last_missed) = (0, Mark::ORIGIN);
        for run in entries.chunk_by(|one, next| one.minion == next.minion) {
            let minion = &run[0].minion;
            let mut streams = self.marks.get(minion)?;
            for &Entry { stream: id, mark, ref step, .. } in run {
                let stream = streams.advancing(id);
                let at = |lost| Origin { minion: minion.as_str(), stream: id, mark, lost };
                // A stream of job events has no place that was meant for another master.
                let passed =
                    mark.count.saturating_sub(u64::from(matches!(step, Step::Event { .. })));
                if id == JOB_STREAM && passed > stream.mark.count {
                    (missed, last_missed) = (missed + (passed - stream.mark.count), mark);
                }
                match step {
                    Step::Event { .. } if mark.count <= stream.closed => {}
                    Step::Event { tag, fields, key } => {
                        let body = Body { tag: tag.clone(), fields: fields.clone(), is_history };
                        self.log_event(minion, at(0), *key, &body)?;
                        stream.advance(mark.count - 1, mark);
                    }
                    Step::Gap { count } => {
                        let lost = mark.count.saturating_sub(stream.mark.count).min(*count);
                        if lost > 0 && id != JOB_STREAM {
                            self.log_gap(minion, at(lost), is_history)?;
                        }
                        stream.advance(mark.count, mark);
                    }
                }
            }
            self.marks.put(minion, streams)?;
        }
        if missed > 0 {
            let report = Body::own("brine/log/gap".into(), json!({"count": missed}));
            self.log.append(gap_id(last_missed), None, &Body { is_history, ..report }, None)?;
        }
        Ok(())
    }

    fn log_event(
        &mut self,
        minion: &MinionId,
        origin: Origin,
        key: Option<EventKey>,
        body: &Body,
    ) -> Result<bool> {
        self.log.append(origin.mark.last.of(minion), key, body, Some(origin))
    }

    fn log_gap(&mut self, minion: &MinionId, origin: Origin, is_history: bool) -> Result<()> {
        let body = Body { is_history, ..report(minion, "gap", "count", origin.lost.into()) };
        self.log.append(gap_id(origin.mark).of(minion), None, &body, Some(origin)).map(drop)
    }
}

/// The same gap has the same id on every master.
fn gap_id(end: Mark) -> EventId {
    let mut id = end.last;
    id.0[15] ^= 1;
    id
}

fn report(minion: &MinionId, kind: &str, field: &str, value: Value) -> Body {
    let tag = format!("brine/outbox/{}/{kind}", tag_part(minion));
    Body::own(tag, json!({"id": minion, field: value}))
}
