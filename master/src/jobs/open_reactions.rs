//! Counts open reaction jobs by the sender of the triggering event, and limits how many each sender
//! may have.

use std::collections::BTreeMap;

use brine_wire::minion::jobs::Jid;
use brine_wire::minion::reactions::SenderId;

use super::job::Job;

/// The limit on the total weight of open reaction jobs: about 15,000 small ones.
const MAX_WEIGHT: usize = 64 << 20;

const MAX_PER_SENDER: usize = 1000;

#[derive(Clone, Default, PartialEq)]
pub(crate) struct OpenReactions {
    weight: usize,
    senders: BTreeMap<SenderId, SenderUsage>,
}

#[derive(Clone, Copy, PartialEq)]
struct SenderUsage {
    count: usize,
    weight: usize,
    oldest: Jid,
}

impl OpenReactions {
    /// `jobs` must be sorted by jid.
    pub(super) fn from_jobs<'a>(jobs: impl Iterator<Item = &'a Job>) -> Self {
        let mut open = Self::default();
        for job in jobs {
            let Some(dedup) = job.header.meta.reaction() else { continue };
            let first = SenderUsage { count: 0, weight: 0, oldest: job.jid };
            let usage = open.senders.entry(dedup.sender).or_insert(first);
            usage.count += 1;
            usage.weight += job.weight();
            open.weight += job.weight();
        }
        open
    }

    pub(super) fn has_room(&self) -> bool {
        self.weight < MAX_WEIGHT
    }

    /// A sender may start another job only while the free weight exceeds its own, so some is always
    /// left for other senders.
    pub(crate) fn has_room_for(&self, sender: SenderId) -> bool {
        let (count, weight) = self.senders.get(&sender).map_or((0, 0), |it| (it.count, it.weight));
        count < MAX_PER_SENDER && self.weight + weight < MAX_WEIGHT
    }

    /// Each sender with its number of open jobs and its oldest jid.
    pub(crate) fn by_sender(&self) -> impl Iterator<Item = (SenderId, usize, Jid)> {
        self.senders.iter().map(|(sender, usage)| (*sender, usage.count, usage.oldest))
    }
}
