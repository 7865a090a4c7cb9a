//! Decides when a sender's unfinished reactions are reported to the operator as a backlog.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;

use brine_runtime::clock::Timestamp;
use brine_wire::MinionId;
use brine_wire::minion::reactions::SenderId;

use super::queue::FairQueue;
use crate::jobs::OpenReactions;

/// Thresholds for a backlog, as (count, age of the oldest). A short burst or a few long runs do not
/// qualify.
const LARGE_BACKLOG: (usize, Duration) = (100, Duration::from_secs(5));
const SLOW_BACKLOG: (usize, Duration) = (10, Duration::from_secs(60));

/// A single reaction that has not started after this long is also a backlog.
const MAX_WAIT: Duration = Duration::from_secs(60);

const MAX_NAMED_SENDERS: usize = 3;

pub(super) struct Backlogs(HashMap<SenderId, Backlog>);

#[derive(Default)]
struct Backlog {
    count: usize,
    age: Duration,
    /// The age of the oldest reaction that has not started.
    wait: Duration,
}

impl Backlog {
    fn is_problem(&self) -> bool {
        self.wait >= MAX_WAIT
            || [LARGE_BACKLOG, SLOW_BACKLOG]
                .iter()
                .any(|&(count, age)| self.count >= count && self.age >= age)
    }
}

impl Backlogs {
    pub(super) fn from_jobs(open: &OpenReactions) -> Self {
        let now = Timestamp::now();
        let backlogs = open.by_sender().map(|(sender, count, oldest)| {
            (sender, Backlog { count, age: now.since(Timestamp(oldest.0)), wait: Duration::ZERO })
        });
        Self(backlogs.collect())
    }

    pub(super) fn add_queue<T>(&mut self, queue: &FairQueue<T>) {
        let now = Timestamp::now();
        for head in queue.heads() {
            let backlog = self.0.entry(SenderId::of(head.sender)).or_default();
            backlog.count += head.len;
            backlog.wait = backlog.wait.max(now.since(head.queued));
            backlog.age = backlog.age.max(backlog.wait);
        }
    }

    pub(super) fn problem<'a>(
        self,
        minions: impl IntoIterator<Item = &'a MinionId>,
    ) -> Option<String> {
        let mut backlogs = Vec::from_iter(self.0.into_iter().filter(|(_, it)| it.is_problem()));
        let oldest = backlogs.iter().map(|(_, backlog)| backlog.age.as_secs()).max()?;
        let total: usize = backlogs.iter().map(|(_, backlog)| backlog.count).sum();
        backlogs.sort_by_key(|(sender, backlog)| (Reverse(backlog.count), *sender));
        let names: HashMap<_, _> =
            minions.into_iter().map(|id| (SenderId::of(id.as_str()), id.as_str())).collect();
        let mut shares =
            Vec::from_iter(backlogs.iter().take(MAX_NAMED_SENDERS).map(|(sender, backlog)| {
                format!("{} from {}", backlog.count, names.get(sender).unwrap_or(&"other sources"))
            }));
        shares.extend((backlogs.len() > MAX_NAMED_SENDERS).then(|| "and more".to_owned()));
        Some(format!(
            "the reactor has a backlog of {total} reactions, the oldest from {oldest} s ago: {}",
            shares.join(", ")
        ))
    }
}
