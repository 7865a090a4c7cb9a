//! Wakes the readers of a job when it is written to, and few others.

use std::sync::Arc;

use brine_wire::minion::jobs::Jid;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

/// Jobs share this many lists of readers. It is prime, because jids are times.
const LISTS: usize = 251;

#[derive(Clone)]
pub(super) struct Wakeups(Arc<[Notify; LISTS]>);

impl Default for Wakeups {
    fn default() -> Self {
        Self(Arc::new([const { Notify::const_new() }; LISTS]))
    }
}

impl Wakeups {
    /// Completes at the job's next write, or earlier. Call it before reading the job.
    pub(super) fn next_write(&self, jid: Jid) -> Notified<'_> {
        self.list(jid).notified()
    }

    pub(super) fn wake(&self, jid: Jid) {
        self.list(jid).notify_waiters();
    }

    fn list(&self, jid: Jid) -> &Notify {
        &self.0[(jid.0 % LISTS as u64) as usize]
    }
}
