//! Job events: Salt's `new` and per-minion `ret` events, and a Brine event for each batch of
//! resource returns. They are replicated to every member.

use anyhow::Result;
use brine_wire::minion::events::EventKey;
use brine_wire::minion::jobs::{Jid, PartId, TargetReturn};
use brine_wire::value::{Map, Value, json};
use brine_wire::{Call, MinionId};
use roaring::RoaringBitmap;

use super::calls::shown_arguments;
use super::plan::Plan;
use super::report::{JobHeader, NoReturn, Report};
use super::results::parse_return;
use super::store::{ReportCursor, Store};
use crate::events::EventLog;

/// The most return data in one event. Returns that do not fit are only in the job cache.
pub(super) const MAX_EVENT_BYTES: usize = 512 << 10;

/// Salt's placeholder for a value that is too large for an event.
pub(super) const TRIMMED: &str = "VALUE_TRIMMED";

/// An event to publish once the change that it describes is durable.
pub(super) enum PendingEvent {
    New(Jid, Value),
    /// The tag and body of the return event of a run that the minion started itself.
    LocalRun(String, Value),
    /// The tag and body of an event of a runner.
    Runner(String, Value),
    /// Each target's index, retcode and return.
    Returned(PartId, Vec<(u32, i32, Value)>),
    /// A part of a reaction's job expired or was lost. It gets an event because no client is
    /// watching.
    Unfinished(PartId, NoReturn),
}

pub(super) fn new_job(jid: Jid, Plan { header, parts, .. }: &Plan) -> PendingEvent {
    let minions =
        parts.iter().map(|(planned, _)| planned).filter(|planned| planned.part.rtype.is_minion());
    let minions: Vec<_> = minions.map(|planned| &planned.minion).collect();
    let resources = header.targets - minions.len() as u64;
    let body = json!({
        "jid": jid.to_string(), "tgt_type": header.meta.tgt_type, "tgt": header.meta.tgt, "user": header.meta.user,
        "fun": header.call.function, "arg": shown_arguments(&header.call), "minions": minions, "missing": header.unknown, "resources": resources,
    });
    PendingEvent::New(jid, with_reaction_fields(body, header))
}

pub(super) fn returns(part: PartId, returns: &[TargetReturn]) -> PendingEvent {
    let mut bytes = 0;
    let values = returns.iter().map(|target_return| {
        bytes += target_return.json.len();
        let value = if target_return.pieces == 0 && bytes <= MAX_EVENT_BYTES {
            parse_return(&target_return.json)
        } else {
            TRIMMED.into()
        };
        (target_return.index, target_return.retcode, value)
    });
    PendingEvent::Returned(part, values.collect())
}

/// The tag and body of Salt's event for a minion's return.
pub(super) fn minion_return(
    jid: Jid,
    minion: &MinionId,
    call: &Call,
    retcode: i32,
    value: Value,
) -> (String, Value) {
    let body = json!({
        "cmd": "_return", "id": minion, "success": retcode == 0, "return": value, "retcode": retcode,
        "jid": jid.to_string(), "fun": call.function, "fun_args": shown_arguments(call),
    });
    (format!("salt/job/{jid}/ret/{minion}"), body)
}

/// Publishes the event for returns to a job whose origin master has left the cluster. Skips returns
/// that the origin had already recorded.
pub(super) fn publish_orphaned(
    part: PartId,
    mut unseen: Vec<TargetReturn>,
    store: &Store,
    events: &EventLog,
) -> Result<()> {
    let job = store.read(|view| {
        view.reports(part.0, (&mut ReportCursor::default(), false), |report| {
            if let Report::Returns(number, recorded) = report
                && number == part.1
            {
                let recorded = RoaringBitmap::from_iter(
                    recorded.iter().map(|target_return| target_return.index),
                );
                unseen.retain(|target_return| !recorded.contains(target_return.index));
            }
            Ok(true)
        })?;
        view.job(part.0)
    })?;
    let Some((header, _)) = job.filter(|_| !unseen.is_empty()) else { return Ok(()) };
    returns(part, &unseen).publish(|_| Some(&header), store, events)
}

/// Adds the key and depth to the events of a reaction's job. The reactor uses them to detect loops,
/// and to recognise the same run on two masters.
fn with_reaction_fields(mut body: Value, header: &JobHeader) -> Value {
    if let Some(dedup) = header.meta.dedup {
        body["reaction_key"] = dedup.key.to_string().into();
    }
    if let Some(depth) = header.reaction_depth.or(header.meta.reaction().map(|it| it.depth)) {
        body["reaction_depth"] = depth.into();
    }
    body
}

impl PendingEvent {
    pub(super) fn publish<'a>(
        self,
        header_of: impl FnOnce(Jid) -> Option<&'a JobHeader>,
        store: &Store,
        events: &EventLog,
    ) -> Result<()> {
        let (part, outcome) = match self {
            Self::New(jid, body) => {
                events.publish_to_cluster(format!("salt/job/{jid}/new"), body, None);
                return Ok(());
            }
            Self::Runner(tag, body) => {
                events.publish_to_cluster(tag, body, None);
                return Ok(());
            }
            Self::LocalRun(tag, body) => {
                // A minion that missed the acknowledgement may resend the run to another member.
                let key = body["reaction_key"].as_str().map(EventKey::new);
                events.publish_to_cluster(tag, body, key);
                return Ok(());
            }
            Self::Returned(part, returns) => (part, Ok(returns)),
            Self::Unfinished(part, reason) => (part, Err(reason)),
        };
        let Some(header) = header_of(part.0) else { return Ok(()) };
        let planned = store.read(|view| view.part(part))?;
        let (jid, minion, function) = (part.0.to_string(), &planned.minion, &header.call.function);
        let mut returns = match outcome {
            Ok(returns) => returns,
            Err(reason) => {
                let body =
                    json!({"id": minion, "jid": jid, "fun": function, "why": reason.to_string()});
                events
                    .publish("brine/reactor/unfinished".into(), with_reaction_fields(body, header));
                return Ok(());
            }
        };
        if let Some((_, retcode, value)) = returns.pop_if(|_| planned.part.rtype.is_minion()) {
            let (tag, body) = minion_return(part.0, minion, &header.call, retcode, value);
            events.publish_to_cluster(tag, with_reaction_fields(body, header), None);
            return Ok(());
        }
        let ids: Vec<_> = planned.part.ids.lines().collect();
        let id = |index: u32| ids[index as usize];
        let failed: Vec<_> = returns
            .iter()
            .filter(|(_, retcode, _)| *retcode != 0)
            .map(|(index, ..)| id(*index))
            .collect();
        let mut body = json!({"id": minion, "jid": jid, "fun": function, "type": planned.part.rtype, "failed": failed});
        body["returns"] = Map::from_iter(
            returns.into_iter().map(|(index, _, value)| (id(index).to_owned(), value)),
        )
        .into();
        let tag = format!("brine/job/{jid}/resources/{minion}");
        events.publish_to_cluster(tag, with_reaction_fields(body, header), None);
        Ok(())
    }
}
