//! Tracks whether the log has caught up with its peers since startup. Until it has, the log is
//! indistinguishable from an old backup of itself.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use brine_eventlog::SyncStatus;
use brine_runtime::locked::Locked;
use brine_wire::MemberId;

/// How long after startup the peer links may take to connect.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct CatchUp {
    started: Instant,
    state: Mutex<CatchUpState>,
}

struct CatchUpState {
    may_be_stale: bool,
    /// The peers whose logs have been read to the end.
    synced_peers: BTreeSet<MemberId>,
    /// How many [`InitialSync`]s are in progress.
    active_syncs: usize,
}

/// A guard that is held while a link first reads a peer's log to its end.
pub(super) struct InitialSync<'a>(&'a CatchUp);

impl CatchUp {
    pub(super) fn new(has_peers: bool) -> Self {
        let state = CatchUpState {
            may_be_stale: has_peers,
            synced_peers: BTreeSet::new(),
            active_syncs: 0,
        };
        Self { started: Instant::now(), state: state.into() }
    }

    pub(super) fn sync_status(&self) -> SyncStatus {
        let CatchUpState { may_be_stale, active_syncs, .. } = *self.state();
        let is_connecting = may_be_stale && self.started.elapsed() < CONNECT_TIMEOUT;
        SyncStatus { may_be_stale, expects_replication: active_syncs > 0 || is_connecting }
    }

    pub(super) fn begin(&self) -> InitialSync<'_> {
        self.state().active_syncs += 1;
        InitialSync(self)
    }

    /// Clears `may_be_stale` if the logs of all of `peers` have been read.
    pub(super) fn update<'a>(&self, mut peers: impl Iterator<Item = &'a MemberId>) {
        let mut state = self.state();
        if peers.all(|peer| state.synced_peers.contains(peer)) {
            state.may_be_stale = false;
        }
    }

    fn state(&self) -> MutexGuard<'_, CatchUpState> {
        self.state.locked()
    }
}

impl InitialSync<'_> {
    pub(super) fn finish(self, peer: &MemberId) {
        self.0.state().synced_peers.insert(peer.clone());
    }
}

impl Drop for InitialSync<'_> {
    fn drop(&mut self) {
        self.0.state().active_syncs -= 1;
    }
}
