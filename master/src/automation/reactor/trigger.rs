//! A logged event, parsed for the reactor.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use brine_access::Principal;
use brine_matchers::TargetSpec;
use brine_runtime::clock::Timestamp;
use brine_wire::Call;
use brine_wire::minion::events::EventId;
use brine_wire::minion::jobs::JobMeta;
use brine_wire::minion::reactions::{Dedup, MAX_EVENT_AGE, ReactionKey, SenderId};
use brine_wire::value::{Value, from_value, text};

use super::reaction::Batch;
use super::rules::REPORT_TAG_PREFIX;
use crate::jobs::{JobOptions, JobRequest, ReactionJob};

/// The tag of a webhook's event, before its path. Minions cannot use it.
pub(crate) const HOOK_TAG: &str = "salt/netapi/hook";

/// How far ahead a sender's clock may be. Keys are evicted oldest first, so keys from the future
/// would push out current ones.
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(60 * 60);

/// How long a reaction waits for its minion's first grains, if the target needs them. The start
/// event arrives just before the grains.
const GRAINS_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct Trigger {
    pub(super) seq: u64,
    pub(super) tag: String,
    pub(super) data: Value,
    pub(super) id: EventId,
    /// The length of the chain of reactions that led to this event.
    pub(super) depth: u8,
    pub(super) key: ReactionKey,
    /// Who sent the event, if it is a webhook.
    pub(super) hook_principal: Option<Principal>,
}

impl Trigger {
    /// Returns `None` for a history event, which triggers nothing.
    pub(super) fn new(seq: u64, tag: String, json: &str) -> Result<Option<Self>> {
        let data = text::decode(json)?;
        let id = data["event_id"].as_str().and_then(EventId::from_hex).context("it has no id")?;
        let depth = data["reaction_depth"].as_u64().map_or(0, |it| it.min(u8::MAX.into()) as u8);
        let key = shared_key(&tag, &data).unwrap_or(id.into());
        let sent_by = data.get("principal").filter(|_| tag.starts_with(HOOK_TAG));
        let hook_principal = sent_by.cloned().map(from_value::<Principal>).transpose();
        let hook_principal = hook_principal.context("its principal is malformed")?;
        let is_history = data["history"] == true;
        Ok((!is_history).then_some(Self { seq, tag, data, id, depth, key, hook_principal }))
    }

    /// The minion that sent the event, or that it is about.
    pub(super) fn minion(&self) -> Option<&str> {
        self.data["id"].as_str()
    }

    /// The account that sent the event, if it is a webhook.
    pub(super) fn hook_sender(&self) -> Option<&str> {
        self.hook_principal.as_ref().and(self.data["sender"].as_str())
    }

    /// The queue that the event's reactions wait in: its minion's, its hook's, or a shared one: "".
    /// Unauthenticated clients use the shared one, since they can sign on under any number of ids.
    pub(super) fn sender(&self) -> &str {
        let is_unauthenticated = self.tag == "salt/auth" && self.data["act"] != "accept";
        self.minion().filter(|_| !is_unauthenticated).or(self.hook_sender()).unwrap_or_default()
    }

    /// Whether other events may describe the same run, as happens when several members start a job
    /// for one reaction.
    pub(super) fn may_have_duplicates(&self) -> bool {
        let is_job_event = self.tag.starts_with("salt/job/") || self.tag.starts_with("brine/job/");
        is_job_event && self.key != self.id.into()
    }

    /// When the event was created. This is the same on every master, however late it reads the
    /// event.
    pub(super) fn time(&self) -> Duration {
        self.id.created_at().min(now())
    }

    /// How long the event has been in this master's log.
    fn waited(&self) -> Duration {
        let stamp = self.data["_stamp"].as_str().and_then(|it| it.parse::<jiff::Timestamp>().ok());
        Timestamp::now().since(Timestamp(stamp.map_or(0, |it| it.as_microsecond() as u64)))
    }

    /// Fails if the event is too old, or too far in the future, for its reactions to be
    /// deduplicated reliably.
    pub(super) fn check_time(&self) -> Result<()> {
        let created = self.key.created_at();
        ensure!(
            now().saturating_sub(created) <= MAX_EVENT_AGE,
            "the event is more than 7 days old, or its sender's clock is that far behind"
        );
        ensure!(created <= now() + MAX_CLOCK_SKEW, "its sender's clock is more than an hour ahead");
        Ok(())
    }

    pub(super) fn dedup(&self, reaction: &[u8]) -> Dedup {
        let (depth, sender) = (self.depth.saturating_add(1), SenderId::of(self.sender()));
        Dedup { key: self.key.derive(reaction), depth, sender }
    }

    /// The job of one of the event's reactions. It waits up to `queue` for disconnected minions.
    pub(super) fn job(
        &self,
        (target, call, dedup): (TargetSpec, Call, Dedup),
        batch: Option<Batch>,
        queue: Duration,
    ) -> ReactionJob {
        // The API takes the user from the principal.
        let (tgt_type, user) = (target.kind.to_string(), String::new());
        let request = JobRequest {
            call,
            meta: JobMeta { tgt: target.text.clone(), tgt_type, user, dedup: Some(dedup) },
            options: JobOptions {
                timeout: queue,
                queue: Some(queue),
                batch_wait: batch.map_or(Duration::ZERO, |batch| batch.wait),
                failhard: batch.is_some_and(|batch| batch.failhard),
            },
            batch: batch.map(|batch| batch.size),
            subset: None,
            idempotency: None,
        };
        ReactionJob {
            target,
            request,
            minion: self.minion().map(str::to_owned),
            grains_deadline: Instant::now() + GRAINS_TIMEOUT.saturating_sub(self.waited()),
        }
    }
}

fn now() -> Duration {
    Duration::from_micros(Timestamp::now().0)
}

/// The common key of events that each master publishes separately about the same thing, such as a
/// reaction's job, a rule's error or a key change. Minions cannot use these tags.
fn shared_key(tag: &str, data: &Value) -> Option<ReactionKey> {
    let key = ReactionKey::from_hex(data["reaction_key"].as_str()?)?;
    if ["brine/resource/", "brine/git/", HOOK_TAG].iter().any(|prefix| tag.starts_with(prefix)) {
        return Some(key);
    }
    if tag == "salt/key" || tag.starts_with(REPORT_TAG_PREFIX) {
        return Some(
            ["id", "file", "error"]
                .iter()
                .fold(key.derive(tag), |key, it| key.derive(data[*it].to_string())),
        );
    }
    let job_suffix = tag.strip_prefix("salt/job/").or_else(|| tag.strip_prefix("brine/job/"))?;
    let key = key.derive(job_suffix.split_once('/')?.1);
    let Some(returns) = data["returns"].as_object() else { return Some(key) };
    let mut resources = Vec::from_iter(returns.keys().map(|key| key.as_str()));
    resources.sort_unstable();
    Some(key.derive(data["type"].as_str()?).derive(resources.join("\n")))
}
