//! The ways to the masters that give jobs: a session with the master itself, or with any other
//! member of its cluster.

use std::collections::HashMap;
use std::sync::Arc;

use brine_common::transport::Sender;
use brine_wire::cluster::FoundingId;
use brine_wire::{MasterIdentity, StoreId, ToMaster};
use tokio::sync::{Notify, watch};

#[derive(Clone, Default)]
pub(super) struct Routes(watch::Sender<Table>);

#[derive(Default)]
struct Table {
    sessions: Vec<(MasterIdentity, Sender<ToMaster>)>,
    askers: HashMap<StoreId, Asker>,
}

struct Asker {
    cluster: Option<FoundingId>,
    /// The member to try first. One that has just passed on a nudge is known to reach the asker.
    relay: Option<StoreId>,
    nudged: Arc<Notify>,
}

/// One way to one asker.
pub(super) struct Route {
    pub(super) sender: Sender<ToMaster>,
    /// The member in between.
    pub(super) relay: Option<StoreId>,
}

/// Lists a session until it is dropped.
pub(super) struct Listing(Routes, Sender<ToMaster>);

impl Routes {
    pub(super) fn list(&self, master: &MasterIdentity, sender: &Sender<ToMaster>) -> Listing {
        self.0.send_modify(|table| table.sessions.push((master.clone(), sender.clone())));
        Listing(self.clone(), sender.clone())
    }

    /// Notes that an asker may have something to claim. If it is new, this returns what tells of
    /// its later nudges.
    pub(super) fn nudge(
        &self,
        asker: StoreId,
        cluster: Option<FoundingId>,
        by: Option<StoreId>,
    ) -> Option<Arc<Notify>> {
        let mut new: Option<Arc<Notify>> = None;
        self.0.send_if_modified(|table| {
            let known = table.askers.entry(asker).or_insert_with(|| Asker {
                cluster,
                relay: by,
                nudged: new.insert(Arc::default()).clone(),
            });
            known.nudged.notify_one();
            let before = (known.cluster, known.relay);
            (known.cluster, known.relay) = (known.cluster.or(cluster), by.or(known.relay));
            before != (known.cluster, known.relay)
        });
        new
    }

    pub(super) fn cluster(&self, asker: StoreId) -> Option<FoundingId> {
        self.0.borrow().askers.get(&asker)?.cluster
    }

    /// Waits until there is a way.
    pub(super) async fn to(&self, asker: StoreId) -> Route {
        let mut tables = self.0.subscribe();
        loop {
            if let Some(route) = tables.borrow_and_update().route(asker) {
                return route;
            }
            // `self` is a sender, so the channel stays open.
            let _ = tables.changed().await;
        }
    }

    /// Waits until another way is better than this one.
    pub(super) async fn bettered(&self, asker: StoreId, used: &Route) {
        let is_other =
            |table: &Table| table.route(asker).is_some_and(|best| !best.sender.same(&used.sender));
        let _ = self.0.subscribe().wait_for(is_other).await;
    }

    /// Has the next member tried, since this one did not reach the asker.
    pub(super) fn pass_over(&self, asker: StoreId, used: &Route) {
        self.0.send_modify(|table| {
            let mut relays = table.relays(asker).map(|(member, _)| member.store);
            let next =
                relays.find(|&member| Some(member) == used.relay).and_then(|_| relays.next());
            drop(relays);
            table.askers.entry(asker).and_modify(|asker| asker.relay = next);
        });
    }
}

impl Table {
    fn route(&self, asker: StoreId) -> Option<Route> {
        let preferred = self.askers.get(&asker)?.relay;
        let (master, sender) = (self.open().find(|(master, _)| master.store == asker))
            .or_else(|| self.relays(asker).find(|(member, _)| Some(member.store) == preferred))
            .or_else(|| self.relays(asker).next())?;
        Some(Route { sender: sender.clone(), relay: Some(master.store).filter(|&it| it != asker) })
    }

    fn relays(&self, asker: StoreId) -> impl Iterator<Item = &(MasterIdentity, Sender<ToMaster>)> {
        let cluster = self.askers.get(&asker).and_then(|asker| asker.cluster);
        self.open().filter(move |(member, _)| cluster.is_some() && member.founding == cluster)
    }

    fn open(&self) -> impl Iterator<Item = &(MasterIdentity, Sender<ToMaster>)> {
        self.sessions.iter().filter(|(_, sender)| !sender.is_closed())
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.0.0.send_modify(|table| table.sessions.retain(|(_, sender)| !sender.same(&self.1)));
    }
}
