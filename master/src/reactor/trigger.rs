//! An event of the log, as the reactor sees it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brine_common::clock::Timestamp;
use brine_wire::events::EventId;
use brine_wire::reactions::{LONGEST_DELAY, Once, ReactionKey, SenderId};
use brine_wire::value::{Value, text};

use super::rules::REPORTS;

/// How far a sender's clock may be ahead. Keys make room in the order of their times, so keys from
/// the future would push out those of the present.
const LONGEST_LEAD: Duration = Duration::from_secs(60 * 60);

pub(super) struct Trigger {
    pub(super) seq: u64,
    pub(super) tag: String,
    pub(super) data: Value,
    pub(super) id: EventId,
    /// How many reactions in a row have led to it.
    pub(super) depth: u8,
    pub(super) key: ReactionKey,
}

impl Trigger {
    /// None for history, which is no news.
    pub(super) fn new(seq: u64, tag: String, json: &str) -> Result<Option<Self>> {
        let data = text::decode(json)?;
        let id = data["event_id"].as_str().and_then(EventId::from_hex).context("it has no id")?;
        let depth = data["reaction_depth"].as_u64().map_or(0, |it| it.min(u8::MAX.into()) as u8);
        let key = shared_key(&tag, &data).unwrap_or(id.into());
        Ok((data["history"] != true).then_some(Self { seq, tag, data, id, depth, key }))
    }

    /// The minion that sent it, or that it is about.
    pub(super) fn minion(&self) -> Option<&str> {
        self.data["id"].as_str()
    }

    /// Whose queue its reactions wait in: that minion's, or one with an empty name for all the rest. A
    /// stranger can sign on under any number of ids, so it has none of its own.
    pub(super) fn sender(&self) -> &str {
        let is_stranger = self.tag == "salt/auth" && self.data["act"] != "accept";
        self.minion().filter(|_| !is_stranger).unwrap_or_default()
    }

    /// Whether other events in the log may tell of the same run: those of other members' jobs for one
    /// reaction.
    pub(super) fn may_have_equals(&self) -> bool {
        let is_of_job = self.tag.starts_with("salt/job/") || self.tag.starts_with("brine/job/");
        is_of_job && self.key != self.id.into()
    }

    /// When it was made. That is the same on every master, however late one of them reads it.
    pub(super) fn time(&self) -> Duration {
        self.id.made().min(now())
    }

    /// For how long it has been in this master's log.
    pub(super) fn waited(&self) -> Duration {
        let stamp = self.data["_stamp"].as_str().and_then(|it| it.parse::<jiff::Timestamp>().ok());
        Timestamp::now().since(Timestamp(stamp.map_or(0, |it| it.as_microsecond() as u64)))
    }

    /// Fails if the keys of its reactions may not be kept for as long as it can arrive.
    pub(super) fn check_time(&self) -> Result<()> {
        let made = self.key.made();
        ensure!(
            now().saturating_sub(made) <= LONGEST_DELAY,
            "the event is more than 7 days old, or its sender's clock is that far behind"
        );
        ensure!(made <= now() + LONGEST_LEAD, "its sender's clock is more than an hour ahead");
        Ok(())
    }

    pub(super) fn once(&self, reaction: &[u8]) -> Once {
        let (depth, sender) = (self.depth.saturating_add(1), SenderId::of(self.sender()));
        Once { key: self.key.and(reaction), depth, sender }
    }
}

fn now() -> Duration {
    Duration::from_micros(Timestamp::now().0)
}

/// Each master makes its own events of a reaction's job, of a rule's fault and of a decision about a
/// key. They tell of one thing, so they get one key. No minion can use these tags.
fn shared_key(tag: &str, data: &Value) -> Option<ReactionKey> {
    let key = ReactionKey::from_hex(data["reaction_key"].as_str()?)?;
    if tag.starts_with("brine/resource/") || tag.starts_with("brine/git/") {
        return Some(key);
    }
    if tag == "salt/key" || tag.starts_with(REPORTS) {
        return Some(
            ["id", "file", "error"]
                .iter()
                .fold(key.and(tag), |key, it| key.and(data[*it].to_string())),
        );
    }
    let of_job = tag.strip_prefix("salt/job/").or_else(|| tag.strip_prefix("brine/job/"))?;
    let key = key.and(of_job.split_once('/')?.1);
    let Some(returns) = data["returns"].as_object() else { return Some(key) };
    let mut resources = Vec::from_iter(returns.keys().map(|key| key.as_str()));
    resources.sort_unstable();
    Some(key.and(data["type"].as_str()?).and(resources.join("\n")))
}
