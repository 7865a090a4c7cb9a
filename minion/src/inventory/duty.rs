//! Which of the sessions with one cluster sends it a type's chunks. The members pass them on.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use brine_common::locked::Locked;
use brine_wire::cluster::FoundingId;
use tokio::sync::watch;
use tokio::time::timeout;

/// How long a member has to get an inventory from its peer, once the minion has stopped sending.
const PASSING_ON: Duration = Duration::from_secs(2);

/// For each cluster, whether a session has the duty. Each sign of its work wakes the watchers.
#[derive(Default)]
pub(super) struct Duties(Mutex<BTreeMap<FoundingId, watch::Sender<bool>>>);

/// One session's part in it. Dropping it leaves the duty to another.
pub(super) struct Duty {
    is_taken: watch::Sender<bool>,
    is_mine: bool,
}

impl Duties {
    /// A master that is alone has one session, which always gets the duty.
    pub(super) fn share(&self, cluster: Option<FoundingId>) -> Duty {
        let mut all = self.0.locked();
        all.retain(|_, is_taken| is_taken.sender_count() > 1);
        let is_taken = cluster.map(|cluster| all.entry(cluster).or_default().clone());
        Duty { is_taken: is_taken.unwrap_or_default(), is_mine: false }
    }
}

impl Duty {
    /// Takes the duty if it is free, and returns whether this session has it.
    pub(super) fn claim(&mut self) -> bool {
        self.is_mine |= self.is_taken.send_if_modified(|taken| !std::mem::replace(taken, true));
        self.is_mine
    }

    pub(super) fn resign(&mut self) {
        if std::mem::take(&mut self.is_mine) {
            self.is_taken.send_replace(false);
        }
    }

    /// Says that a member is taking chunks.
    pub(super) fn note_work(&self) {
        self.is_taken.send_modify(|_| {});
    }

    pub(super) async fn vacancy(&self) {
        let _ = self.is_taken.subscribe().wait_for(|is_taken| !is_taken).await;
    }

    /// Waits until no member has taken a chunk for so long that passing them on must have failed.
    pub(super) async fn lull(&self) {
        let mut work = self.is_taken.subscribe();
        while timeout(PASSING_ON, work.changed()).await.is_ok() {}
    }
}

impl Drop for Duty {
    fn drop(&mut self) {
        self.resign();
    }
}
