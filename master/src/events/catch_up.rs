//! Whether the log has caught up with its peers' logs since the master started. Until then nothing
//! tells it from a backup of itself.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use brine_common::locked::Locked;
use brine_wire::MemberId;

use super::store::Standing;

/// How long after the start the links to the peers may take to come up.
const LINKING: Duration = Duration::from_secs(5);

pub(super) struct CatchUp {
    started: Instant,
    state: Mutex<State>,
}

struct State {
    is_in_doubt: bool,
    /// The peers whose logs have been read to the end.
    read: BTreeSet<MemberId>,
    /// How many links are on their way to the end of a log.
    passes: usize,
}

/// A link's first pass through a peer's log.
pub(super) struct Pass<'a>(&'a CatchUp);

impl CatchUp {
    pub(super) fn new(has_peers: bool) -> Self {
        let state = State { is_in_doubt: has_peers, read: BTreeSet::new(), passes: 0 };
        Self { started: Instant::now(), state: state.into() }
    }

    pub(super) fn standing(&self) -> Standing {
        let State { is_in_doubt, passes, .. } = *self.state();
        let is_linking = is_in_doubt && self.started.elapsed() < LINKING;
        Standing { is_in_doubt, expects_copies: passes > 0 || is_linking }
    }

    pub(super) fn begin(&self) -> Pass<'_> {
        self.state().passes += 1;
        Pass(self)
    }

    /// Ends the doubt if the logs of all these peers have been read.
    pub(super) fn review<'a>(&self, mut peers: impl Iterator<Item = &'a MemberId>) {
        let mut state = self.state();
        if peers.all(|peer| state.read.contains(peer)) {
            state.is_in_doubt = false;
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.locked()
    }
}

impl Pass<'_> {
    pub(super) fn finish(self, peer: &MemberId) {
        self.0.state().read.insert(peer.clone());
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.state().passes -= 1;
    }
}
