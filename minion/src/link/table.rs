//! The state of the service's links.
//!
//! It is kept by master, since one master may have two names, and one name may lead to another
//! member of a cluster each time. An address only remembers how its last try went.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use brine_common::transport::{Address, Sender};
use brine_wire::{MasterIdentity, MemberId, StoreId, ToMaster};
use tokio::sync::watch;

use crate::inventory::Registrar;

#[derive(Clone, Default)]
pub(crate) struct Links(watch::Sender<Table>);

#[derive(Default)]
struct Table {
    masters: BTreeMap<StoreId, Entry>,
    last_tries: BTreeMap<Address, Try>,
}

struct Entry {
    address: Address,
    master: MasterIdentity,
    /// `None` until the master has let the service in.
    connected: Option<(Connected, Instant)>,
}

enum Try {
    Reached(StoreId),
    Failed(String),
}

/// The way to one master, for as long as its session lasts.
#[derive(Clone)]
pub(crate) struct Connected {
    pub(crate) sender: Sender<ToMaster>,
    pub(crate) registrar: Registrar,
}

/// How it stands with one address.
pub(crate) enum LinkState {
    /// `by` is another address if the master has two.
    Up { master: MasterIdentity, by: Address, age: Duration },
    /// With the last reason, if there is one.
    Down(Option<String>),
}

impl Links {
    /// Each master once.
    pub(crate) fn connected(&self) -> Vec<(Address, Connected)> {
        let link = |entry: &Entry| Some((entry.address.clone(), entry.connected.clone()?.0));
        self.0.borrow().masters.values().filter_map(link).collect()
    }

    pub(crate) async fn wait_for_any(&self) {
        let any = |table: &Table| table.masters.values().any(|entry| entry.connected.is_some());
        let _ = self.0.subscribe().wait_for(any).await;
    }

    /// Waits until each address has led to a session or has failed.
    pub(crate) async fn wait_for_each(&self, addresses: &[Address]) {
        let is_tried = |table: &Table, address| match table.last_tries.get(address) {
            Some(Try::Reached(store)) => {
                table.masters.get(store).is_some_and(|it| it.connected.is_some())
            }
            other => other.is_some(),
        };
        let _ = self
            .0
            .subscribe()
            .wait_for(|table| addresses.iter().all(|it| is_tried(table, it)))
            .await;
    }

    pub(crate) fn state(&self, address: &Address) -> LinkState {
        let table = self.0.borrow();
        let entry = match table.last_tries.get(address) {
            Some(Try::Reached(store)) => table.masters.get(store),
            Some(Try::Failed(why)) => return LinkState::Down(Some(why.clone())),
            None => None,
        };
        match entry {
            Some(Entry { address, master, connected: Some((_, since)) }) => {
                LinkState::Up { master: master.clone(), by: address.clone(), age: since.elapsed() }
            }
            _ => LinkState::Down(None),
        }
    }

    /// Takes the right to the one session with a master, or says who has it, and by which address.
    pub(super) fn reserve(
        &self,
        address: &Address,
        master: &MasterIdentity,
    ) -> Result<Reservation, (Address, MemberId)> {
        let (store, mut holder) = (master.store, None);
        self.0.send_modify(|table| {
            table.last_tries.insert(address.clone(), Try::Reached(store));
            holder =
                table.masters.get(&store).map(|it| (it.address.clone(), it.master.member.clone()));
            let entry = Entry { address: address.clone(), master: master.clone(), connected: None };
            table.masters.entry(store).or_insert(entry);
        });
        holder.map_or_else(|| Ok(Reservation { links: self.clone(), store }), Err)
    }

    /// Waits until no address has this master.
    pub(super) async fn released(&self, store: StoreId) {
        let _ = self.0.subscribe().wait_for(|table| !table.masters.contains_key(&store)).await;
    }

    pub(super) fn failed(&self, address: &Address, why: String) {
        self.0
            .send_modify(|table| drop(table.last_tries.insert(address.clone(), Try::Failed(why))));
    }
}

/// Lists a master until it is dropped.
pub(super) struct Reservation {
    links: Links,
    store: StoreId,
}

impl Reservation {
    pub(super) fn connect(&self, connected: Connected) {
        self.links.0.send_modify(|Table { masters, last_tries }| {
            if let Some(entry) = masters.get_mut(&self.store) {
                entry.connected = Some((connected, Instant::now()));
                last_tries.insert(entry.address.clone(), Try::Reached(self.store));
            }
        });
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.links.0.send_modify(|table| drop(table.masters.remove(&self.store)));
    }
}
