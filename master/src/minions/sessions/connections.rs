//! The minion daemons connected to this master, one per minion id.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use brine_runtime::locked::Locked;
use brine_transport::Sender;
use brine_wire::peer::relay::CheckDuplicate;
use brine_wire::{Admission, InstanceId, MinionId, Probe, StoreId, ToMinion};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::KeyListeners;
use super::remote::{PeerPresence, PresenceJournal};

/// How long a daemon has to prove that it is alive when another connects with its id.
pub(super) const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// How many duplicates of a daemon are remembered, so that their retries are not reported again.
const MAX_DUPLICATES: usize = 256;

/// One session of a minion daemon.
#[derive(Clone)]
pub(super) struct MinionDaemon {
    pub(super) instance: InstanceId,
    pub(super) address: String,
    pub(super) release: String,
    pub(super) sender: Sender<ToMinion>,
}

impl MinionDaemon {
    pub(super) async fn answers_within(&self, limit: Duration) -> bool {
        matches!(timeout(limit, self.sender.call(Probe {})).await, Ok(Ok(())))
    }
}

/// Two live daemons have the same id and key, as when a machine was cloned.
pub(super) struct Conflict {
    pub(super) id: MinionId,
    pub(super) kept: MinionDaemon,
    /// The address of the daemon that was refused.
    pub(super) refused: String,
    /// Whether this is the first conflict between these two.
    pub(super) is_new: bool,
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, kept: MinionDaemon { address: kept, .. }, refused, .. } = self;
        write!(
            f,
            "two daemons have the id and key of minion {id}: the one at {kept} runs its jobs, and \
             the one at {refused} is rejected; give one of them another id and a new key"
        )
    }
}

#[derive(Clone, Default)]
pub(crate) struct Connections(pub(super) Arc<ConnectionsInner>);

#[derive(Default)]
pub(super) struct ConnectionsInner {
    daemons: Mutex<HashMap<MinionId, ConnectedDaemon>>,
    changed: Notify,
    pub(super) journal: watch::Sender<PresenceJournal>,
    peer_presence: Mutex<HashMap<StoreId, PeerPresence>>,
    rerouted: Mutex<HashSet<MinionId>>,
    key_listeners: KeyListeners,
}

struct ConnectedDaemon {
    daemon: MinionDaemon,
    duplicates: VecDeque<InstanceId>,
}

impl Connections {
    pub(crate) fn key_listeners(&self) -> &KeyListeners {
        &self.0.key_listeners
    }

    /// The sender to a minion's daemon, if it is connected.
    pub(crate) fn sender(&self, id: &MinionId) -> Option<Sender<ToMinion>> {
        Some(self.lock().get(id)?.daemon.sender.clone()).filter(|sender| !sender.is_closed())
    }

    /// Returns the minions whose route to this master has changed since the last call. A job
    /// notification may have been lost on the old route.
    pub(crate) fn take_rerouted(&self) -> HashSet<MinionId> {
        std::mem::take(&mut self.0.rerouted.locked())
    }

    /// The number of daemons connected directly to this master.
    pub(crate) fn count(&self) -> usize {
        self.lock().len()
    }

    pub(super) fn present(&self) -> BTreeSet<MinionId> {
        self.lock().keys().cloned().collect()
    }

    /// Waits until a daemon has connected or disconnected since this last returned. Only one task
    /// may call it.
    pub(super) async fn changed(&self) {
        self.0.changed.notified().await;
    }

    /// Registers the session until the guard is dropped. `on_admit` runs just before it becomes
    /// visible.
    ///
    /// A daemon has one session per master, so an existing session that answers a probe belongs to
    /// another process. That holds even with the same instance id, as on a machine cloned while
    /// running. The older of the two is kept. An existing session that does not answer, as after a
    /// power cut, is closed.
    pub(super) async fn register(
        &self,
        id: &MinionId,
        incoming: MinionDaemon,
        on_admit: impl FnOnce(),
    ) -> Result<(ConnectionGuard, Option<Conflict>), Conflict> {
        loop {
            let (probed, mut is_alive) = (self.daemon(id), false);
            if let Some(daemon) = &probed {
                is_alive = daemon.answers_within(PROBE_TIMEOUT).await;
            }
            let mut daemons = self.lock();
            let mut replacement =
                ConnectedDaemon { daemon: incoming.clone(), duplicates: VecDeque::new() };
            let mut conflict = None;
            if let Some(existing) = daemons.get_mut(id).filter(|it| !it.daemon.sender.is_closed()) {
                if !probed
                    .is_some_and(|probed| probed.sender.is_same_session(&existing.daemon.sender))
                {
                    continue;
                }
                if is_alive {
                    if existing.daemon.instance <= incoming.instance {
                        return Err(existing.record_conflict(
                            id,
                            incoming.instance,
                            &incoming.address,
                        ));
                    }
                    let MinionDaemon { instance, address, .. } = &existing.daemon;
                    let conflict =
                        conflict.insert(replacement.record_conflict(id, *instance, address));
                    existing.daemon.sender.notify(Admission::Duplicate(conflict.to_string()));
                }
                existing.daemon.sender.close();
            }
            on_admit();
            daemons.insert(id.clone(), replacement);
            drop(daemons);
            self.record_change(id);
            return Ok((
                ConnectionGuard {
                    connections: self.clone(),
                    id: id.clone(),
                    sender: incoming.sender,
                },
                conflict,
            ));
        }
    }

    /// Resolves a conflict with a daemon that signed on to a peer, as [`register`](Self::register)
    /// would. If that daemon is the older one, the local one is closed later, when the peer reports
    /// it.
    pub(super) async fn handle_challenge(
        &self,
        CheckDuplicate { minion, instance, address }: CheckDuplicate,
    ) -> Option<Conflict> {
        let local = self.daemon(&minion).filter(|local| local.instance < instance)?;
        if !local.answers_within(PROBE_TIMEOUT).await {
            local.sender.close();
            return None;
        }
        Some(self.lock().get_mut(&minion)?.record_conflict(&minion, instance, &address))
    }

    pub(super) fn mark_rerouted(&self, minions: impl IntoIterator<Item = MinionId>) {
        self.0.rerouted.locked().extend(minions);
    }

    pub(super) fn peer_presence(&self) -> MutexGuard<'_, HashMap<StoreId, PeerPresence>> {
        self.0.peer_presence.locked()
    }

    fn record_change(&self, id: &MinionId) {
        self.0.journal.send_modify(|journal| journal.record(id));
        self.0.changed.notify_one();
    }

    pub(super) fn daemon(&self, id: &MinionId) -> Option<MinionDaemon> {
        Some(self.lock().get(id)?.daemon.clone()).filter(|daemon| !daemon.sender.is_closed())
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<MinionId, ConnectedDaemon>> {
        self.0.daemons.locked()
    }
}

impl ConnectedDaemon {
    fn record_conflict(&mut self, id: &MinionId, duplicate: InstanceId, address: &str) -> Conflict {
        let is_new = !self.duplicates.contains(&duplicate);
        if is_new {
            self.duplicates.truncate(MAX_DUPLICATES - 1);
            self.duplicates.push_front(duplicate);
        }
        Conflict { id: id.clone(), kept: self.daemon.clone(), refused: address.to_owned(), is_new }
    }
}

pub(super) struct ConnectionGuard {
    connections: Connections,
    id: MinionId,
    sender: Sender<ToMinion>,
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        let mut daemons = self.connections.lock();
        if daemons.get(&self.id).is_some_and(|it| it.daemon.sender.is_same_session(&self.sender)) {
            daemons.remove(&self.id);
            drop(daemons);
            self.connections.record_change(&self.id);
            self.connections.mark_rerouted([self.id.clone()]);
        }
    }
}
