//! The services that are connected to the other members of the cluster.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use brine_wire::jobs::Nudge;
use brine_wire::relay::{Challenge, FollowPresence, PresenceNews, RelayNudges, RollCall};
use brine_wire::{Admission, InstanceId, MinionId, StoreId};
use futures_util::future::join_all;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::roster::{PROBE_LIMIT, Roster, Service};
use crate::cluster::{CatchingUp, Peer};

/// The most minions that one message names.
const MINIONS_PER_MESSAGE: usize = 5000;

/// What a peer is allowed beyond the time that it gives its minions.
const PEER_MARGIN: Duration = Duration::from_secs(1);

/// The last change of each seat, in order, for peers to follow.
#[derive(Default)]
pub(super) struct Journal {
    numbers: HashMap<MinionId, u64>,
    changes: BTreeMap<u64, MinionId>,
}

/// What one peer has said, for as long as the link to it lasts.
pub(super) struct Outpost {
    peer: Peer,
    services: HashMap<MinionId, InstanceId>,
}

impl Journal {
    pub(super) fn note(&mut self, id: &MinionId) {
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

impl Roster {
    /// The service that runs a minion's jobs, wherever it is connected. Of two it is the earlier.
    pub(crate) fn instance(&self, id: &MinionId) -> Option<InstanceId> {
        let here = self.service(id).map(|service| service.instance);
        let outposts = self.outposts();
        outposts.values().filter_map(|outpost| outpost.services.get(id).copied()).chain(here).min()
    }

    /// A peer to which the service that runs a minion's jobs is connected.
    pub(crate) fn host(&self, id: &MinionId) -> Option<Peer> {
        let outposts = self.outposts();
        let hosts = outposts.values().filter_map(|it| Some((it.services.get(id)?, &it.peer)));
        hosts.min_by_key(|(instance, _)| *instance).map(|(_, peer)| peer.clone())
    }

    /// Tells each minion that `asker` has something for it, through each peer that it is connected
    /// to if it is not connected here.
    pub(crate) fn nudge(&self, asker: StoreId, minions: impl IntoIterator<Item = MinionId>) {
        let absent = self.nudge_here(asker, minions);
        for (peer, minions) in self.share_out(&absent) {
            peer.sender.notify(RelayNudges(minions));
        }
    }

    /// Returns those that are not connected here.
    pub(crate) fn nudge_here(
        &self,
        asker: StoreId,
        minions: impl IntoIterator<Item = MinionId>,
    ) -> Vec<MinionId> {
        let is_absent =
            |id: &MinionId| self.sender(id).map(|it| it.notify(Nudge { asker })).is_none();
        minions.into_iter().filter(is_absent).collect()
    }

    /// The release of each minion that answers in time, at any member.
    pub(crate) async fn call_roll(
        &self,
        minions: Vec<MinionId>,
        limit: Duration,
    ) -> BTreeMap<MinionId, Option<String>> {
        let absent =
            Vec::from_iter(minions.iter().filter(|id| self.service(id).is_none()).cloned());
        let asked = self.share_out(&absent).into_iter().map(async |(peer, minions)| {
            let call = RollCall { minions: minions.clone(), limit_ms: limit.as_millis() as u64 };
            let releases = timeout(limit + PEER_MARGIN, peer.sender.call(call)).await;
            minions.into_iter().zip(releases.into_iter().flatten().flatten())
        });
        let (here, there) = tokio::join!(self.call_roll_here(&minions, limit), join_all(asked));
        let answered = there.into_iter().flatten().filter(|(_, release)| release.is_some());
        minions.into_iter().zip(here).chain(answered).collect()
    }

    /// A link that is open proves little, so each minion must answer.
    pub(crate) async fn call_roll_here(
        &self,
        minions: &[MinionId],
        limit: Duration,
    ) -> Vec<Option<String>> {
        let probe = async |id| {
            let service = self.service(id)?;
            service.answers_within(limit).await.then_some(service.release)
        };
        join_all(minions.iter().map(probe)).await
    }

    /// Asks the peers that have an earlier service with this id whether it is alive. If one is,
    /// this returns where both are.
    pub(super) async fn challenge(&self, id: &MinionId, service: &Service) -> Option<String> {
        let is_earlier =
            |it: &&Outpost| it.services.get(id).is_some_and(|&it| it < service.instance);
        let peers =
            Vec::from_iter(self.outposts().values().filter(is_earlier).map(|it| it.peer.clone()));
        let asked = peers.into_iter().map(async |peer| {
            let (minion, address) = (id.clone(), service.address.clone());
            let challenge = Challenge { minion, instance: service.instance, address };
            timeout(PROBE_LIMIT + PEER_MARGIN, peer.sender.call(challenge)).await.ok()?.ok()?
        });
        join_all(asked).await.into_iter().flatten().next()
    }

    pub(crate) async fn news(&self, FollowPresence { after }: FollowPresence) -> PresenceNews {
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
            let instance = self.service(&id).map(|service| service.instance);
            (id, instance)
        });
        PresenceNews { minions: minions.collect(), last, more: last < newest }
    }

    /// Keeps track of a peer's services until the link ends.
    pub(crate) async fn follow(
        &self,
        peer: &Peer,
        mut catching_up: CatchingUp,
    ) -> Result<Infallible> {
        self.outposts()
            .insert(peer.store, Outpost { peer: peer.clone(), services: HashMap::new() });
        let _posting = Posting(self, peer);
        let (mut after, mut contests) = (None, JoinSet::new());
        loop {
            let PresenceNews { minions, last, more } =
                peer.sender.call(FollowPresence { after }).await?;
            after = Some(last);
            if let Some(Outpost { services, .. }) = self.outposts().get_mut(&peer.store) {
                for (id, instance) in &minions {
                    services.remove(id);
                    services.extend(instance.map(|instance| (id.clone(), instance)));
                }
            }
            // Two clones that sign on at the same moment are both let in.
            for (id, instance) in &minions {
                if let Some(own) =
                    self.service(id).filter(|own| instance.is_some_and(|it| it < own.instance))
                {
                    contests.spawn(self.clone().give_way(id.clone(), own));
                }
            }
            while contests.try_join_next().is_some() {}
            self.note_moved(minions.into_iter().map(|(id, _)| id));
            if !more {
                catching_up.done();
            }
        }
    }

    async fn give_way(self, id: MinionId, own: Service) {
        if let Some(conflict) = self.challenge(&id, &own).await {
            own.sender.notify(Admission::Duplicate(conflict));
            own.sender.close();
        }
    }

    /// Each peer with those of the minions that are connected to it, as many as fit a message.
    fn share_out(&self, minions: &[MinionId]) -> Vec<(Peer, Vec<MinionId>)> {
        let mut shares = Vec::new();
        for Outpost { peer, services } in self.outposts().values() {
            let theirs =
                Vec::from_iter(minions.iter().filter(|id| services.contains_key(*id)).cloned());
            shares.extend(
                theirs.chunks(MINIONS_PER_MESSAGE).map(|some| (peer.clone(), some.to_vec())),
            );
        }
        shares
    }
}

/// Forgets a peer's services when it is dropped.
struct Posting<'a>(&'a Roster, &'a Peer);

impl Drop for Posting<'_> {
    fn drop(&mut self) {
        let Self(roster, peer) = self;
        let is_own = |_: &StoreId, outpost: &mut Outpost| outpost.peer.sender.same(&peer.sender);
        let gone = Vec::from_iter(roster.outposts().extract_if(is_own));
        roster.note_moved(gone.into_iter().flat_map(|(_, outpost)| outpost.services.into_keys()));
    }
}
