//! Minion keys: which are accepted, under which epoch, and which are pending.

mod automatic;
mod autosign;
mod confirmation;
pub(crate) mod lists;
mod operations;
mod rules;
mod store;
mod writer;

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use brine_runtime::config::Settings;
use brine_runtime::worker::Worker;
use brine_runtime::{settings, storage};
use brine_wire::peer::messages::{ApplyKeyRecords, KeyRecord, PendingKeys};
use brine_wire::{Epoch, MinionId, PublicKey};
pub(crate) use confirmation::UNCONFIRMED;

pub(crate) use rules::{Action, IncludedStates, KeyState, KeyStatus};
use serde::{Deserialize, Serialize};
pub(crate) use store::KeyStore;
use tokio::sync::{Mutex, oneshot, watch};

use crate::audit::Audit;
use crate::cluster::membership::SyncDigest;
use crate::events::EventLog;
use crate::inventory::registry::Registry;
use autosign::AutosignFile;
use writer::{Change, Command, KeyWriter};

/// The most ids in one reply to a peer.
const MAX_PENDING_PER_REPLY: usize = 5000;

/// The setting that the audit log names for the keys that it accepts.
const AUTOSIGN_FILE: &str = "autosign_file";

settings! {
    pub(crate) struct KeySettings {
        /// Accept the key of every minion whose id is free, without asking.
        auto_accept: bool = false,
        /// A file with an id, a glob or a regex on each line. It is like auto_accept for the ids
        /// that match.
        autosign_file: Option<PathBuf> = None,
        /// The most keys that may wait for acceptance.
        max_pending_keys: usize = 100_000,
    }
}

impl KeySettings {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        let section: Self = settings.section()?;
        let path = section.autosign_file.filter(|path| !path.as_os_str().is_empty());
        Ok(Self { autosign_file: path.map(|path| settings.dir().join(path)), ..section })
    }

    /// Fails if the `autosign_file` exists and cannot be used.
    pub(crate) fn check(&self) -> Result<()> {
        let path = self.autosign_file.clone().filter(|path| path.exists());
        path.map_or(Ok(()), |path| AutosignFile::new(path).patterns().map(drop))
    }
}

/// One entry in `brine-key`'s lists.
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
    audit: Audit,
    auto_accept: bool,
    autosign: Option<Arc<AutosignFile>>,
    /// The directory of pre-seeded keys.
    preseeded: Arc<Path>,
    /// Held from reading a pre-seeded key until its file is deleted.
    importing: Arc<Mutex<()>>,
    is_confirmed: watch::Sender<bool>,
}

impl Keys {
    pub(crate) fn start(
        store: KeyStore,
        settings: KeySettings,
        pki: &Path,
        sync_digest: &SyncDigest,
        registry: &Registry,
        (events, audit): (&EventLog, &Audit),
    ) -> Result<Self> {
        let KeySettings { auto_accept, autosign_file, max_pending_keys } = settings;
        let preseeded = pki.join("minions");
        // A read-only `pki_dir` only rules out pre-seeding.
        if let Err(error) = storage::private_dir(&preseeded) {
            tracing::debug!("{error:#}");
        }
        let is_confirmed = watch::Sender::new(store.is_confirmed());
        let (mut writer, accepted) =
            KeyWriter::new(store, max_pending_keys, sync_digest, registry, events);
        let epochs = writer.epochs.clone();
        let worker =
            Worker::spawn("keys", writer::SWEEP_INTERVAL, move |group| writer.handle(group))?;
        Ok(Self {
            worker,
            accepted,
            epochs,
            registry: registry.clone(),
            audit: audit.clone(),
            auto_accept,
            autosign: autosign_file.map(|path| AutosignFile::new(path).into()),
            preseeded: preseeded.into(),
            importing: Arc::default(),
            is_confirmed,
        })
    }

    pub(crate) fn accepted(&self) -> Arc<BTreeSet<MinionId>> {
        self.accepted.borrow().clone()
    }

    /// The epoch of each accepted minion. Data written under any other epoch is invalid.
    pub(crate) fn epochs(&self) -> Epochs {
        self.epochs.clone()
    }

    /// The number of pending keys on this master.
    pub(crate) async fn pending(&self) -> usize {
        self.with_store(KeyStore::pending).await
    }

    /// One page of the keys that are pending or denied on this master, for a peer's listing.
    pub(crate) async fn list_pending(&self, after: Option<MinionId>) -> Vec<PendingKeys> {
        self.with_store(move |store| {
            let later = store.all().filter(|(id, _)| Some(*id) > after.as_ref());
            let waiting = later.filter(|(_, entry)| entry.pending.or(entry.denied).is_some());
            let keys = waiting.map(|(id, &rules::KeyEntry { pending, denied, .. })| PendingKeys {
                id: id.clone(),
                pending,
                denied,
            });
            keys.take(MAX_PENDING_PER_REPLY).collect()
        })
        .await
    }

    /// Applies key changes. On return, the sessions of minions that are no longer accepted have
    /// been notified, and no query finds their data.
    pub(crate) async fn apply(&self, update: ApplyKeyRecords) -> Result<()> {
        self.change(Change::Apply(update)).await?;
        self.registry.barrier().await;
        Ok(())
    }

    /// Adopts each record that is higher than the local one.
    pub(crate) async fn merge(&self, records: Vec<(MinionId, KeyRecord)>) -> Result<()> {
        self.change(Change::Apply(ApplyKeyRecords { records, dismissed: Vec::new() })).await
    }

    async fn with_store<T: Send + 'static>(
        &self,
        f: impl FnOnce(&KeyStore) -> T + Send + 'static,
    ) -> T {
        let command =
            |reply: oneshot::Sender<T>| Command::Read(Box::new(|store| drop(reply.send(f(store)))));
        self.worker.call(command).await
    }

    async fn change(&self, change: Change) -> Result<()> {
        self.worker.call(|reply| Command::Change(change, reply)).await.map_err(|why| anyhow!(why))
    }
}
