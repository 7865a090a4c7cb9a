//! Tracks and reaches the minion daemons that are connected to other members of the cluster.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use brine_wire::minion::jobs::JobsAvailable;
use brine_wire::peer::relay::{
    CheckDuplicate, FollowPresence, PingMinions, PresenceDelta, RelayJobsAvailable,
};
use brine_wire::{Admission, InstanceId, MinionId, StoreId};
use futures_util::future::join_all;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::connections::{Connections, MinionDaemon, PROBE_TIMEOUT};
use crate::cluster::membership::{CatchingUp, Peer};

/// The most minions in one message.
const MINIONS_PER_MESSAGE: usize = 5000;

/// Extra time allowed for a peer's reply, beyond the timeout that it gives its minions.
const PEER_MARGIN: Duration = Duration::from_secs(1);

/// The latest connect or disconnect of each minion, in sequence, for peers to follow.
#[derive(Default)]
pub(super) struct PresenceJournal {
    numbers: HashMap<MinionId, u64>,
    changes: BTreeMap<u64, MinionId>,
}

/// The daemons connected to one peer, as it has reported them over the current link.
pub(super) struct PeerPresence {
    peer: Peer,
    daemons: HashMap<MinionId, InstanceId>,
}

impl PresenceJournal {
    pub(super) fn record(&mut self, id: &MinionId) {
        let number = self.last() + 1;
        self.changes.insert(number, id.clone());
        if let Some(before) = self.numbers.insert(id.clone(), number) {
            self.changes.remove(&before);
        }
    }

    fn last(&self) -> u64 {
        self.changes.last_key_value().map_or(0, |(number, _)| *number)
    }
}

impl Connections {
    /// The daemon instance that runs a minion's jobs, wherever it is connected. If there are two,
    /// the older wins.
    pub(crate) fn instance(&self, id: &MinionId) -> Option<InstanceId> {
        let local = self.daemon(id).map(|daemon| daemon.instance);
        let peer_presence = self.peer_presence();
        peer_presence
            .values()
            .filter_map(|presence| presence.daemons.get(id).copied())
            .chain(local)
            .min()
    }

    /// A peer to which the daemon that runs the minion's jobs is connected.
    pub(crate) fn peer_of(&self, id: &MinionId) -> Option<Peer> {
        let peer_presence = self.peer_presence();
        let hosts = peer_presence.values().filter_map(|it| Some((it.daemons.get(id)?, &it.peer)));
        hosts.min_by_key(|(instance, _)| *instance).map(|(_, peer)| peer.clone())
    }

    /// Notifies each minion that `origin` has jobs for it. A minion that is not connected here is
    /// notified through every peer that it is connected to.
    pub(crate) fn notify_jobs(&self, origin: StoreId, minions: impl IntoIterator<Item = MinionId>) {
        let absent = self.notify_jobs_locally(origin, minions);
        for (peer, minions) in self.group_by_peer(&absent) {
            peer.sender.notify(RelayJobsAvailable(minions));
        }
    }

    /// Notifies the minions that are connected here, and returns the rest.
    pub(crate) fn notify_jobs_locally(
        &self,
        origin: StoreId,
        minions: impl IntoIterator<Item = MinionId>,
    ) -> Vec<MinionId> {
        let is_absent =
            |id: &MinionId| self.sender(id).map(|it| it.notify(JobsAvailable { origin })).is_none();
        minions.into_iter().filter(is_absent).collect()
    }

    /// Pings minions on any member. Returns the release of each, or `None` if it did not answer in
    /// time.
    pub(crate) async fn ping_minions(
        &self,
        minions: Vec<MinionId>,
        limit: Duration,
    ) -> BTreeMap<MinionId, Option<String>> {
        let absent = Vec::from_iter(minions.iter().filter(|id| self.daemon(id).is_none()).cloned());
        let asked = self.group_by_peer(&absent).into_iter().map(async |(peer, minions)| {
            let call = PingMinions { minions: minions.clone(), limit_ms: limit.as_millis() as u64 };
            let releases = timeout(limit + PEER_MARGIN, peer.sender.call(call)).await;
            minions.into_iter().zip(releases.into_iter().flatten().flatten())
        });
        let (local, remote) =
            tokio::join!(self.ping_local_minions(&minions, limit), join_all(asked));
        let answered = remote.into_iter().flatten().filter(|(_, release)| release.is_some());
        minions.into_iter().zip(local).chain(answered).collect()
    }

    /// Pings the minions connected here. An open connection does not prove that a minion is alive.
    pub(crate) async fn ping_local_minions(
        &self,
        minions: &[MinionId],
        limit: Duration,
    ) -> Vec<Option<String>> {
        let probe = async |id| {
            let daemon = self.daemon(id)?;
            daemon.answers_within(limit).await.then_some(daemon.release)
        };
        join_all(minions.iter().map(probe)).await
    }

    /// Asks each peer that has an older daemon with this id whether that one is alive. If so,
    /// returns a description of the conflict.
    pub(super) async fn challenge(&self, id: &MinionId, daemon: &MinionDaemon) -> Option<String> {
        let is_older =
            |it: &&PeerPresence| it.daemons.get(id).is_some_and(|&it| it < daemon.instance);
        let peers = Vec::from_iter(
            self.peer_presence().values().filter(is_older).map(|it| it.peer.clone()),
        );
        let asked = peers.into_iter().map(async |peer| {
            let (minion, address) = (id.clone(), daemon.address.clone());
            let challenge = CheckDuplicate { minion, instance: daemon.instance, address };
            timeout(PROBE_TIMEOUT + PEER_MARGIN, peer.sender.call(challenge)).await.ok()?.ok()?
        });
        join_all(asked).await.into_iter().flatten().next()
    }

    pub(crate) async fn presence_changes(
        &self,
        FollowPresence { after }: FollowPresence,
    ) -> PresenceDelta {
        let mut journal = self.0.journal.subscribe();
        let _ = journal.wait_for(|journal| Some(journal.last()) > after).await;
        let (changes, newest) = {
            let journal = journal.borrow();
            let later = journal.changes.range(after.unwrap_or(0).saturating_add(1)..);
            let changes = later.take(MINIONS_PER_MESSAGE).map(|(number, id)| (*number, id.clone()));
            (Vec::from_iter(changes), journal.last())
        };
        let last = changes.last().map_or(newest, |(number, _)| *number);
        let minions = changes.into_iter().map(|(_, id)| {
            let instance = self.daemon(&id).map(|daemon| daemon.instance);
            (id, instance)
        });
        PresenceDelta { minions: minions.collect(), last, more: last < newest }
    }

    /// Tracks a peer's connected daemons until the link ends.
    pub(crate) async fn follow(
        &self,
        peer: &Peer,
        mut catching_up: CatchingUp,
    ) -> Result<Infallible> {
        self.peer_presence()
            .insert(peer.store, PeerPresence { peer: peer.clone(), daemons: HashMap::new() });
        let _guard = PeerPresenceGuard(self, peer);
        let (mut after, mut challenges) = (None, JoinSet::new());
        loop {
            let PresenceDelta { minions, last, more } =
                peer.sender.call(FollowPresence { after }).await?;
            after = Some(last);
            if let Some(PeerPresence { daemons, .. }) = self.peer_presence().get_mut(&peer.store) {
                for (id, instance) in &minions {
                    daemons.remove(id);
                    daemons.extend(instance.map(|instance| (id.clone(), instance)));
                }
            }
            // Two clones that sign on to different masters at the same moment are both admitted, so
            // check again here.
            for (id, instance) in &minions {
                if let Some(local) =
                    self.daemon(id).filter(|local| instance.is_some_and(|it| it < local.instance))
                {
                    challenges.spawn(self.clone().close_if_duplicate(id.clone(), local));
                }
            }
            while challenges.try_join_next().is_some() {}
            self.mark_rerouted(minions.into_iter().map(|(id, _)| id));
            if !more {
                catching_up.done();
            }
        }
    }

    async fn close_if_duplicate(self, id: MinionId, local: MinionDaemon) {
        if let Some(conflict) = self.challenge(&id, &local).await {
            local.sender.notify(Admission::Duplicate(conflict));
            local.sender.close();
        }
    }

    /// Groups the minions by the peers that they are connected to, in batches that fit in a
    /// message.
    fn group_by_peer(&self, minions: &[MinionId]) -> Vec<(Peer, Vec<MinionId>)> {
        let mut batches = Vec::new();
        for PeerPresence { peer, daemons } in self.peer_presence().values() {
            let connected =
                Vec::from_iter(minions.iter().filter(|id| daemons.contains_key(*id)).cloned());
            batches.extend(
                connected.chunks(MINIONS_PER_MESSAGE).map(|batch| (peer.clone(), batch.to_vec())),
            );
        }
        batches
    }
}

/// Forgets a peer's daemons when dropped.
struct PeerPresenceGuard<'a>(&'a Connections, &'a Peer);

impl Drop for PeerPresenceGuard<'_> {
    fn drop(&mut self) {
        let Self(connections, peer) = self;
        let is_own = |_: &StoreId, presence: &mut PeerPresence| {
            presence.peer.sender.is_same_session(&peer.sender)
        };
        let gone = Vec::from_iter(connections.peer_presence().extract_if(is_own));
        connections
            .mark_rerouted(gone.into_iter().flat_map(|(_, presence)| presence.daemons.into_keys()));
    }
}
