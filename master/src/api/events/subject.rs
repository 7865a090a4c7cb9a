//! Says what an event is about.
//!
//! A minion's event is about its authenticated sender. The tag and body are trusted only under the
//! prefixes that no minion can use.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use brine_eventlog::LoggedEvent;
use brine_wire::minion::jobs::Jid;
use brine_wire::value::{Value, text};
use brine_wire::{MinionId, Scope};

use crate::jobs::{JobHeader, Jobs};

pub(crate) enum Subject {
    Host(MinionId),
    /// The whole inventory of a scope.
    Inventory(Scope),
    /// Hosts that it does not list reliably.
    Fleet,
    /// The body has lists of minions.
    Presence(Value),
    Keys,
    /// A call of a runner or a wheel function, by the account that made it.
    Account(String),
    Job(Arc<JobHeader>, JobEvent),
    /// A report that events were lost, or the event of a job that is no longer known.
    Lost,
    /// Only those with full rights see it.
    Other,
}

pub(crate) enum JobEvent {
    New(Jid, Value),
    OnMinion(MinionId),
    /// The minion sent it, and chose the jid.
    FromMinion(MinionId),
    OnResources(Scope, Value),
}

pub(super) fn reports_loss(tag: &str) -> bool {
    matches!(tag, "brine/log/gap" | "brine/log/dropped")
}

pub(super) async fn of_all(events: &[LoggedEvent], jobs: &Jobs) -> Vec<Subject> {
    let (mut headers, mut subjects) = (HashMap::<Jid, Option<Arc<JobHeader>>>::new(), Vec::new());
    for event in events {
        let Some((jid, job_event)) = of_job(event) else {
            subjects.push(of_other(event).unwrap_or(Subject::Other));
            continue;
        };
        if let Entry::Vacant(entry) = headers.entry(jid) {
            entry.insert(jobs.header_of(jid).await.ok().flatten().map(Arc::new));
        }
        subjects.push(match headers[&jid].clone() {
            Some(header) => Subject::Job(header, job_event),
            // A minion can put any jid in a tag.
            None if event.sender.is_some() => Subject::Other,
            None => Subject::Lost,
        });
    }
    subjects
}

fn of_job(event: &LoggedEvent) -> Option<(Jid, JobEvent)> {
    let parts = Vec::from_iter(event.tag.splitn(5, '/'));
    let jid: Jid = parts.get(2)?.parse().ok()?;
    let job_event = match (&event.sender, &parts[..]) {
        (Some(sender), ["salt", "state_result", ..]) => JobEvent::FromMinion(sender.parse().ok()?),
        (None, ["salt", "job", _, "new"]) => JobEvent::New(jid, body(event)?),
        (None, ["salt", "job", _, "ret", minion]) => JobEvent::OnMinion(minion.parse().ok()?),
        (None, ["brine", "job", _, "resources", _]) => {
            let body = body(event)?;
            JobEvent::OnResources(scope(&body)?, body)
        }
        _ => return None,
    };
    Some((jid, job_event))
}

fn of_other(event: &LoggedEvent) -> Option<Subject> {
    let parts = Vec::from_iter(event.tag.split('/'));
    Some(match (&event.sender, &parts[..]) {
        (Some(_), ["salt", "state_result", ..]) => Subject::Other,
        (Some(sender), _) => Subject::Host(sender.parse().ok()?),
        _ if reports_loss(&event.tag) => Subject::Lost,
        (None, ["salt", "key" | "auth"]) => Subject::Keys,
        (None, ["salt", "presence", _]) => Subject::Presence(body(event)?),
        (None, ["salt", "run" | "wheel", _, "new" | "ret"]) => {
            Subject::Account(body(event)?["account"].as_str()?.to_owned())
        }
        (None, ["brine", "minion", _, "conflict"]) => {
            Subject::Host(body(event)?["id"].as_str()?.parse().ok()?)
        }
        (None, ["brine", "resource", .., "registered"]) => {
            Subject::Inventory(scope(&body(event)?)?)
        }
        (None, ["brine", "resource", .., "conflict"]) => Subject::Fleet,
        _ => Subject::Other,
    })
}

fn body(event: &LoggedEvent) -> Option<Value> {
    text::decode(&event.json).ok()
}

fn scope(body: &Value) -> Option<Scope> {
    let (minion, rtype) = (body["id"].as_str()?, body["type"].as_str()?);
    Some(Scope { minion: minion.parse().ok()?, rtype: rtype.parse().ok()? })
}
