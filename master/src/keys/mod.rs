//! Minions' keys: who is accepted, under which epoch, and who is waiting.

mod keeper;
mod ledger;
mod store;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use brine_common::settings;
use brine_wire::peer_link::KeyRecord;
use brine_wire::{Epoch, MinionId, PublicKey};
use keeper::{Change, Command, Keeper};
pub(crate) use ledger::{Action, KeyState, Standing};
use serde::{Deserialize, Serialize};
pub(crate) use store::KeyStore;
use tokio::sync::watch;

use crate::cluster::Catalog;
use crate::events::EventLog;
use crate::registry::Registry;
use crate::worker::Worker;

settings! {
    pub(crate) struct KeySettings {
        /// Accept the key of every minion whose id is free, without asking.
        auto_accept: bool = false,
        /// The most keys that may wait for acceptance.
        max_pending_keys: usize = 100_000,
    }
}

/// One line of `brine-key`'s lists.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ListedKey {
    pub(crate) id: MinionId,
    pub(crate) state: KeyState,
    pub(crate) key: PublicKey,
}

/// A live view of the accepted minions' epochs.
#[derive(Clone)]
pub(crate) struct Epochs(watch::Sender<HashMap<MinionId, Epoch>>);

impl Epochs {
    pub(crate) fn of(&self, id: &MinionId) -> Option<Epoch> {
        self.0.borrow().get(id).copied()
    }
}

#[derive(Clone)]
pub(crate) struct Keys {
    worker: Worker<Command>,
    accepted: watch::Receiver<Arc<BTreeSet<MinionId>>>,
    epochs: Epochs,
    registry: Registry,
}

impl Keys {
    pub(crate) fn start(
        store: KeyStore,
        settings: KeySettings,
        catalog: &Catalog,
        registry: &Registry,
        events: &EventLog,
    ) -> Result<Self> {
        let (mut keeper, accepted) = Keeper::new(store, settings, catalog, registry, events);
        let epochs = keeper.epochs.clone();
        let worker = Worker::spawn("keys", keeper::SWEEP, move |group| keeper.handle(group))?;
        Ok(Self { worker, accepted, epochs, registry: registry.clone() })
    }

    pub(crate) fn accepted(&self) -> Arc<BTreeSet<MinionId>> {
        self.accepted.borrow().clone()
    }

    /// The epoch of each accepted minion. What another epoch wrote is void.
    pub(crate) fn epochs(&self) -> Epochs {
        self.epochs.clone()
    }

    /// Records that a minion has signed on with this key, and follows its standing from then on.
    pub(crate) async fn present(
        &self,
        id: MinionId,
        key: PublicKey,
    ) -> Result<watch::Receiver<Standing>> {
        let (standing, watcher) = watch::channel(Standing::Unknown);
        self.change(Change::Present { id, key, standing }).await?;
        Ok(watcher)
    }

    pub(crate) async fn list(&self) -> Vec<ListedKey> {
        self.worker.ask(Command::List).await
    }

    /// Acts on those of the keys that are still as they were listed, and returns them. By then the
    /// sessions of those that lost their acceptance have been told, and no query finds their data.
    pub(crate) async fn act(&self, action: Action, keys: Vec<ListedKey>) -> Result<Vec<ListedKey>> {
        let done = self.change(Change::Act { action, keys }).await?;
        self.registry.settled().await;
        Ok(done)
    }

    /// Takes those of a peer's records that are higher than this master's.
    pub(crate) async fn merge(&self, records: Vec<(MinionId, KeyRecord)>) -> Result<()> {
        self.change(Change::Merge(records)).await.map(drop)
    }

    async fn change(&self, change: Change) -> Result<Vec<ListedKey>> {
        self.worker.ask(|reply| Command::Change(change, reply)).await.map_err(|why| anyhow!(why))
    }
}
