//! Routes to the masters that send jobs: a direct session, or a relay through another member of the
//! same cluster.

use std::collections::HashMap;
use std::sync::Arc;

use brine_transport::Sender;
use brine_wire::{BootstrapId, MasterIdentity, StoreId, ToMaster};
use tokio::sync::{Notify, watch};

#[derive(Clone, Default)]
pub(super) struct Routes(watch::Sender<RouteTable>);

#[derive(Default)]
struct RouteTable {
    sessions: Vec<(MasterIdentity, Sender<ToMaster>)>,
    origins: HashMap<StoreId, OriginState>,
}

struct OriginState {
    cluster: Option<BootstrapId>,
    /// The relay to try first. A member that just forwarded a job notice is known to reach the
    /// origin.
    relay: Option<StoreId>,
    jobs_available: Arc<Notify>,
}

/// A route to one origin.
pub(super) struct Route {
    pub(super) sender: Sender<ToMaster>,
    /// The relaying member, or `None` for a direct session.
    pub(super) relay: Option<StoreId>,
}

/// Keeps a session in the route table until dropped.
pub(super) struct RouteGuard(Routes, Sender<ToMaster>);

impl Routes {
    pub(super) fn register(
        &self,
        master: &MasterIdentity,
        sender: &Sender<ToMaster>,
    ) -> RouteGuard {
        self.0.send_modify(|table| table.sessions.push((master.clone(), sender.clone())));
        RouteGuard(self.clone(), sender.clone())
    }

    /// Records that an origin may have jobs to claim. For a new origin, returns the `Notify` that
    /// signals this and later notices.
    pub(super) fn notify_jobs_available(
        &self,
        origin: StoreId,
        cluster: Option<BootstrapId>,
        via: Option<StoreId>,
    ) -> Option<Arc<Notify>> {
        let mut new: Option<Arc<Notify>> = None;
        self.0.send_if_modified(|table| {
            let known = table.origins.entry(origin).or_insert_with(|| OriginState {
                cluster,
                relay: via,
                jobs_available: new.insert(Arc::default()).clone(),
            });
            known.jobs_available.notify_one();
            let before = (known.cluster, known.relay);
            (known.cluster, known.relay) = (known.cluster.or(cluster), via.or(known.relay));
            before != (known.cluster, known.relay)
        });
        new
    }

    pub(super) fn cluster(&self, origin: StoreId) -> Option<BootstrapId> {
        self.0.borrow().origins.get(&origin)?.cluster
    }

    /// Waits until a route exists, and returns the best one.
    pub(super) async fn route_to(&self, origin: StoreId) -> Route {
        let mut tables = self.0.subscribe();
        loop {
            if let Some(route) = tables.borrow_and_update().route(origin) {
                return route;
            }
            // `self` is a sender, so the channel stays open.
            let _ = tables.changed().await;
        }
    }

    /// Waits until the best route differs from `used`.
    pub(super) async fn wait_for_better(&self, origin: StoreId, used: &Route) {
        let is_other = |table: &RouteTable| {
            table.route(origin).is_some_and(|best| !best.sender.is_same_session(&used.sender))
        };
        let _ = self.0.subscribe().wait_for(is_other).await;
    }

    /// Switches to the next relay, after `used` failed to reach the origin.
    pub(super) fn try_next_relay(&self, origin: StoreId, used: &Route) {
        self.0.send_modify(|table| {
            let mut relays = table.relays(origin).map(|(member, _)| member.store);
            let next =
                relays.find(|&member| Some(member) == used.relay).and_then(|_| relays.next());
            drop(relays);
            table.origins.entry(origin).and_modify(|origin| origin.relay = next);
        });
    }
}

impl RouteTable {
    fn route(&self, origin: StoreId) -> Option<Route> {
        let preferred = self.origins.get(&origin)?.relay;
        let (master, sender) = (self.open_sessions().find(|(master, _)| master.store == origin))
            .or_else(|| self.relays(origin).find(|(member, _)| Some(member.store) == preferred))
            .or_else(|| self.relays(origin).next())?;
        Some(Route { sender: sender.clone(), relay: Some(master.store).filter(|&it| it != origin) })
    }

    fn relays(&self, origin: StoreId) -> impl Iterator<Item = &(MasterIdentity, Sender<ToMaster>)> {
        let cluster = self.origins.get(&origin).and_then(|origin| origin.cluster);
        self.open_sessions()
            .filter(move |(member, _)| cluster.is_some() && member.bootstrap_id == cluster)
    }

    fn open_sessions(&self) -> impl Iterator<Item = &(MasterIdentity, Sender<ToMaster>)> {
        self.sessions.iter().filter(|(_, sender)| !sender.is_closed())
    }
}

impl Drop for RouteGuard {
    fn drop(&mut self) {
        self.0.0.send_modify(|table| {
            table.sessions.retain(|(_, sender)| !sender.is_same_session(&self.1))
        });
    }
}
