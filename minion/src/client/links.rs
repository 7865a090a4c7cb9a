//! The state of the daemon's links.
//!
//! The table is keyed by master, since one master may have two addresses, and one address may reach
//! a different cluster member each time. For an address, only the result of the last attempt is
//! stored.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_transport::{Address, Sender};
use brine_wire::{MasterIdentity, MemberId, StoreId, ToMaster};
use tokio::sync::watch;

use crate::resources::inventory::InventorySync;

#[derive(Clone, Default)]
pub(crate) struct Links(watch::Sender<LinkTable>);

#[derive(Default)]
struct LinkTable {
    masters: BTreeMap<StoreId, LinkEntry>,
    last_attempts: BTreeMap<Address, Attempt>,
}

struct LinkEntry {
    address: Address,
    master: MasterIdentity,
    /// `None` until the master has admitted the daemon.
    connected: Option<(Connected, Instant)>,
}

enum Attempt {
    Reached(StoreId),
    Failed(String),
}

/// Handles for a live session with one master.
#[derive(Clone)]
pub(crate) struct Connected {
    pub(crate) sender: Sender<ToMaster>,
    pub(crate) inventory_sync: InventorySync,
}

/// The connection state of one address.
pub(crate) enum LinkState {
    /// `via` is the address that holds the session, which may differ if the master has two.
    Up { master: MasterIdentity, via: Address, age: Duration },
    /// Holds the last error, if any.
    Down(Option<String>),
}

impl Links {
    /// Returns one link per connected master.
    pub(crate) fn connected(&self) -> Vec<(Address, Connected)> {
        let link = |entry: &LinkEntry| Some((entry.address.clone(), entry.connected.clone()?.0));
        self.0.borrow().masters.values().filter_map(link).collect()
    }

    pub(crate) async fn wait_for_any(&self) {
        let any = |table: &LinkTable| table.masters.values().any(|entry| entry.connected.is_some());
        let _ = self.0.subscribe().wait_for(any).await;
    }

    /// Waits until every address has either connected or failed.
    pub(crate) async fn wait_for_each(&self, addresses: &[Address]) {
        let is_tried = |table: &LinkTable, address| match table.last_attempts.get(address) {
            Some(Attempt::Reached(store)) => {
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
        let entry = match table.last_attempts.get(address) {
            Some(Attempt::Reached(store)) => table.masters.get(store),
            Some(Attempt::Failed(why)) => return LinkState::Down(Some(why.clone())),
            None => None,
        };
        match entry {
            Some(LinkEntry { address, master, connected: Some((_, since)) }) => {
                LinkState::Up { master: master.clone(), via: address.clone(), age: since.elapsed() }
            }
            _ => LinkState::Down(None),
        }
    }

    /// Reserves the only session with a master. If it is taken, returns the holder's address and
    /// member id.
    pub(crate) fn reserve(
        &self,
        address: &Address,
        master: &MasterIdentity,
    ) -> Result<Reservation, (Address, MemberId)> {
        let (store, mut holder) = (master.store, None);
        self.0.send_modify(|table| {
            table.last_attempts.insert(address.clone(), Attempt::Reached(store));
            holder =
                table.masters.get(&store).map(|it| (it.address.clone(), it.master.member.clone()));
            let entry =
                LinkEntry { address: address.clone(), master: master.clone(), connected: None };
            table.masters.entry(store).or_insert(entry);
        });
        holder.map_or_else(|| Ok(Reservation { links: self.clone(), store }), Err)
    }

    /// Waits until no address holds this master's reservation.
    pub(crate) async fn wait_for_release(&self, store: StoreId) {
        let _ = self.0.subscribe().wait_for(|table| !table.masters.contains_key(&store)).await;
    }

    pub(crate) fn record_failure(&self, address: &Address, why: String) {
        self.0.send_modify(|table| {
            drop(table.last_attempts.insert(address.clone(), Attempt::Failed(why)))
        });
    }
}

/// Keeps a master in the table until dropped.
pub(crate) struct Reservation {
    links: Links,
    store: StoreId,
}

impl Reservation {
    pub(crate) fn connect(&self, connected: Connected) {
        self.links.0.send_modify(|LinkTable { masters, last_attempts }| {
            if let Some(entry) = masters.get_mut(&self.store) {
                entry.connected = Some((connected, Instant::now()));
                last_attempts.insert(entry.address.clone(), Attempt::Reached(self.store));
            }
        });
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.links.0.send_modify(|table| drop(table.masters.remove(&self.store)));
    }
}
