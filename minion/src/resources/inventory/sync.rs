//! Keeps one master's inventories in sync with the minion's for the duration of a session.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use brine_runtime::locked::Locked;
use brine_transport::{Address, Sender};
use brine_wire::minion::register::InventoryHeads;
use brine_wire::{BootstrapId, Manifest, ResourceType, ToMaster};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::Inventories;
use super::type_inventory::TypeInventory;
use super::uploader::{self, MasterState, Progress, Uploader};

/// Runs one uploader per resource type. Dropping the last clone stops the uploaders.
#[derive(Clone)]
pub(crate) struct InventorySync {
    sender: Sender<ToMaster>,
    address: Address,
    cluster: Option<BootstrapId>,
    inventories: Inventories,
    state: Arc<Mutex<SyncState>>,
}

#[derive(Default)]
struct SyncState {
    by_type: BTreeMap<ResourceType, UploaderHandle>,
    uploaders: JoinSet<()>,
    /// `None` until the master has sent its heads.
    window_ttl: Option<Duration>,
}

/// The channels to and from one type's uploader.
struct UploaderHandle {
    inventory: Arc<TypeInventory>,
    /// `None` until the master has sent its heads.
    master_state: watch::Sender<Option<MasterState>>,
    progress: watch::Receiver<Progress>,
}

impl InventorySync {
    pub(crate) fn new(
        inventories: &Inventories,
        sender: Sender<ToMaster>,
        address: &Address,
        cluster: Option<BootstrapId>,
    ) -> Self {
        let (address, inventories) = (address.clone(), inventories.clone());
        let sync = Self { sender, address, cluster, inventories, state: Arc::default() };
        sync.start_uploaders();
        sync
    }

    /// Starts an uploader for each type that has none. One that starts after the heads arrived
    /// assumes that the master has nothing, and is corrected by the reply to its registration.
    pub(crate) fn start_uploaders(&self) {
        let SyncState { by_type, uploaders, window_ttl } = &mut *self.state();
        for (rtype, inventory) in self.inventories.by_type.get().iter() {
            by_type.entry(rtype.clone()).or_insert_with(|| {
                let master_state =
                    window_ttl.map(|window_ttl| MasterState { head: None, window_ttl });
                let (master_state, progress) =
                    (watch::Sender::new(master_state), watch::Sender::default());
                let lease = inventory.leases.for_cluster(self.cluster);
                let Self { sender, address, .. } = self;
                let uploader =
                    Uploader::new(rtype, inventory, sender, address, progress.clone(), lease);
                uploaders.spawn(uploader.run(master_state.subscribe()));
                UploaderHandle {
                    inventory: inventory.clone(),
                    master_state,
                    progress: progress.subscribe(),
                }
            });
        }
    }

    /// Each type's status at this master: its record count, or the error that keeps it out of date.
    /// `None` while an upload is pending.
    pub(crate) fn statuses(&self) -> BTreeMap<ResourceType, Option<Result<u64, String>>> {
        let status = |UploaderHandle { inventory, progress, .. }: &UploaderHandle| {
            let (versions, progress) = (inventory.versions.borrow(), progress.borrow());
            if let Some(why) = versions.error.as_ref().or(progress.refusal.as_ref()) {
                return Some(Err(why.to_string()));
            }
            let version = versions
                .current
                .as_ref()
                .filter(|it| progress.generation >= Some(it.generation))?;
            Some(Ok(version.totals()?.count))
        };
        self.state().by_type.iter().map(|(rtype, handle)| (rtype.clone(), status(handle))).collect()
    }

    /// Records which inventories the master has, and empties any whose type the minion no longer
    /// has.
    pub(crate) fn handle_heads(&self, InventoryHeads { heads, window_ttl_ms }: InventoryHeads) {
        let window_ttl = Duration::from_millis(window_ttl_ms);
        let mut state = self.state();
        state.window_ttl = Some(window_ttl);
        for (rtype, handle) in &state.by_type {
            let head = heads.iter().find(|head| head.rtype == *rtype).cloned();
            handle.master_state.send_replace(Some(MasterState { head, window_ttl }));
        }
        for head in heads {
            if !state.by_type.contains_key(&head.rtype)
                && head.manifest != Manifest::default().hash()
            {
                tokio::spawn(uploader::remove_inventory(
                    head,
                    self.inventories.started,
                    self.sender.clone(),
                ));
            }
        }
    }

    /// Rereads the source of one type, or of all. The future completes once this master has the
    /// result, and its error lists every failure.
    pub(crate) fn refresh(
        &self,
        only: Option<&ResourceType>,
    ) -> impl Future<Output = Result<()>> + use<> {
        let mut refreshes = JoinSet::new();
        for (rtype, handle) in
            self.state().by_type.iter().filter(|(rtype, _)| only.is_none_or(|only| only == *rtype))
        {
            let (rtype, refresh) =
                (rtype.clone(), refresh(handle.inventory.clone(), handle.progress.clone()));
            refreshes
                .spawn(async move { refresh.await.err().map(|error| format!("{rtype}: {error}")) });
        }
        let unknown = only.filter(|_| refreshes.is_empty()).cloned();
        async move {
            if let Some(rtype) = unknown {
                bail!("the minion has no resources of type {rtype}");
            }
            let mut errors: Vec<_> = refreshes.join_all().await.into_iter().flatten().collect();
            errors.sort();
            if errors.is_empty() { Ok(()) } else { Err(anyhow!(errors.join("\n"))) }
        }
    }

    fn state(&self) -> MutexGuard<'_, SyncState> {
        self.state.locked()
    }
}

async fn refresh(
    inventory: Arc<TypeInventory>,
    mut progress: watch::Receiver<Progress>,
) -> Result<()> {
    let versions = inventory.refresh().await;
    let progress = progress
        .wait_for(|progress| progress.completed_request >= versions.completed_request)
        .await?;
    match versions.error.as_ref().or(progress.refusal.as_ref()) {
        Some(error) => bail!("{error}"),
        None => Ok(()),
    }
}
