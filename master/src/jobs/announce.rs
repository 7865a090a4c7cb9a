//! A job's events: Salt's for its start and for each minion's return, and one of ours for each
//! batch of returns from resources. Every member of a cluster logs them.

use anyhow::Result;
use brine_wire::events::EventKey;
use brine_wire::jobs::{About, Answer, Jid, PartId};
use brine_wire::value::{Map, Value, json};
use roaring::RoaringBitmap;

use super::plan::Plan;
use super::report::{Header, Miss, Report};
use super::results::parse_return;
use super::store::{Bookmark, Store};
use crate::events::EventLog;

/// What an event carries of returns. The job cache has the whole of those that do not fit.
pub(super) const EVENT_BYTES: usize = 512 << 10;

/// What Salt puts in the place of a value that is too large for an event.
pub(super) const TRIMMED: &str = "VALUE_TRIMMED";

/// An event that waits until what it tells of is on disk.
pub(super) enum Announcement {
    New(Jid, Value),
    /// The tag and body of the return of a run that no master asked for.
    Adopted(String, Value),
    /// Each target's index, retcode and return.
    Returned(PartId, Vec<(u32, i32, Value)>),
    /// A reaction's part that has expired or is lost. No operator is waiting to hear of that.
    Unfinished(PartId, Miss),
}

pub(super) fn new_job(jid: Jid, Plan { header, parts, .. }: &Plan) -> Announcement {
    let minions =
        parts.iter().map(|(planned, _)| planned).filter(|planned| planned.part.rtype.is_minion());
    let minions: Vec<_> = minions.map(|planned| &planned.minion).collect();
    let resources = header.targets - minions.len() as u64;
    let body = json!({
        "jid": jid.to_string(), "tgt_type": header.about.tgt_type, "tgt": header.about.tgt, "user": header.about.user,
        "fun": header.call.function, "arg": header.call.as_list(), "minions": minions, "missing": header.unknown, "resources": resources,
    });
    Announcement::New(jid, marked(body, &header.about))
}

pub(super) fn answers(part: PartId, answers: &[Answer]) -> Announcement {
    let mut bytes = 0;
    let returns = answers.iter().map(|answer| {
        bytes += answer.json.len();
        let value = if answer.pieces == 0 && bytes <= EVENT_BYTES {
            parse_return(&answer.json)
        } else {
            TRIMMED.into()
        };
        (answer.index, answer.retcode, value)
    });
    Announcement::Returned(part, returns.collect())
}

/// Fires the event of answers whose job's master has left the cluster, but for those that it had taken.
pub(super) fn orphaned(
    part: PartId,
    mut unseen: Vec<Answer>,
    store: &Store,
    events: &EventLog,
) -> Result<()> {
    let job = store.read(|view| {
        view.reports(part.0, (&mut Bookmark::default(), false), |report| {
            if let Report::Answers(number, taken) = report
                && number == part.1
            {
                let taken = RoaringBitmap::from_iter(taken.iter().map(|answer| answer.index));
                unseen.retain(|answer| !taken.contains(answer.index));
            }
            Ok(true)
        })?;
        view.job(part.0)
    })?;
    let Some((header, _)) = job.filter(|_| !unseen.is_empty()) else { return Ok(()) };
    answers(part, &unseen).fire(|_| Some(&header), store, events)
}

/// A reaction's events say so, by which the reactor tells a loop, and the same run on two masters.
fn marked(mut body: Value, about: &About) -> Value {
    if let Some(once) = about.once {
        body["reaction_key"] = once.key.to_string().into();
        body["reaction_depth"] = once.depth.into();
    }
    body
}

impl Announcement {
    pub(super) fn fire<'a>(
        self,
        header_of: impl FnOnce(Jid) -> Option<&'a Header>,
        store: &Store,
        events: &EventLog,
    ) -> Result<()> {
        let (part, outcome) = match self {
            Self::New(jid, body) => {
                events.publish_to_cluster(format!("salt/job/{jid}/new"), body, None);
                return Ok(());
            }
            Self::Adopted(tag, body) => {
                // A minion that missed the acknowledgement may give the same run to a second member.
                let key = body["reaction_key"].as_str().map(EventKey::new);
                events.publish_to_cluster(tag, body, key);
                return Ok(());
            }
            Self::Returned(part, returns) => (part, Ok(returns)),
            Self::Unfinished(part, miss) => (part, Err(miss)),
        };
        let Some(header) = header_of(part.0) else { return Ok(()) };
        let planned = store.read(|view| view.part(part))?;
        let (jid, minion, function) = (part.0.to_string(), &planned.minion, &header.call.function);
        let mut returns = match outcome {
            Ok(returns) => returns,
            Err(miss) => {
                let body =
                    json!({"id": minion, "jid": jid, "fun": function, "why": miss.to_string()});
                events.publish("brine/reactor/unfinished".into(), marked(body, &header.about));
                return Ok(());
            }
        };
        if let Some((_, retcode, value)) = returns.pop_if(|_| planned.part.rtype.is_minion()) {
            let body = json!({
                "cmd": "_return", "id": minion, "success": retcode == 0, "return": value, "retcode": retcode,
                "jid": jid, "fun": function, "fun_args": header.call.as_list(),
            });
            let tag = format!("salt/job/{jid}/ret/{minion}");
            events.publish_to_cluster(tag, marked(body, &header.about), None);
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
        events.publish_to_cluster(tag, marked(body, &header.about), None);
        Ok(())
    }
}
