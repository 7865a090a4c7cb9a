//! The registry's part of the history: it writes the entries, keeps their chunks, and trims both.
//!
//! A version that a minion commits here gets its entry in the same transaction. One copied from a
//! peer normally comes with the peer's entry. If that does not arrive, because the peer is of
//! release 0.1.0 or has failed, this master writes its own.

mod calls;
mod kept;
pub(super) mod store;

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_history::{Draft, Log, Retention, Update};
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::WarnOnce;
use brine_runtime::database::Database;
use brine_wire::peer::history::{Entry, EntryId, Extent, Position, StreamId};
use brine_wire::peer::messages::Decision;
use brine_wire::{ChunkRef, Epoch, Manifest, MinionId, Scope, StoreId};
pub(crate) use calls::{Delta, LocalChunks, Wants};
use kept::KeptChunks;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::commit::PendingCommit;
use super::manifests::InventoryVersion;
use super::writer::RegistryWriter;
use super::{RegistrySettings, events};
use crate::data_dir::disk;
use crate::inventory::placement::Shard;

/// How long a copied inventory waits for its peer's entry, while no history is being copied.
const PEER_GRACE: Duration = Duration::from_secs(1);

/// Trimming reads every entry, so it waits at least this long, and this many times what it took.
const TRIM_INTERVAL: Duration = Duration::from_secs(1);
const TRIM_PAUSE_FACTOR: u32 = 50;

pub(super) struct HistoryWriter {
    log: Log,
    pub(super) kept: KeptChunks,
    /// The end of the log, for those who wait for more.
    pub(super) end: watch::Sender<Position>,
    /// Each task holds a clone while it has entries of a peer's to copy.
    copying: Arc<()>,
    /// The scopes whose inventory or key may be ahead of their history, and when to look.
    unchecked: BTreeMap<Scope, Instant>,
    /// The entries that may list chunks which this master should have, and does not.
    incomplete: VecDeque<EntryId>,
    retention: Retention,
    bytes: u64,
    /// When there is next something to trim, in microseconds since 1970.
    trim_due: Option<u64>,
    next_trim: Instant,
    warning: WarnOnce,
    /// Whether this start created the history.
    is_new: bool,
}

/// The stream that a data directory writes.
#[derive(Serialize, Deserialize)]
struct Owner {
    store: StoreId,
    stream: StreamId,
}

impl HistoryWriter {
    pub(super) fn open(
        database: &Database,
        settings: &RegistrySettings,
        epochs: &HashMap<MinionId, Epoch>,
        (store, is_restored): (StoreId, bool),
    ) -> Result<Self> {
        let entries = database.write(store::entries)?;
        let owner: Option<Owner> = store::record(database, store::OWNER)?;
        let new_extent = || Extent { began: Timestamp::now().0, ..Extent::default() };
        let extent = store::record(database, store::EXTENT)?.unwrap_or_else(new_extent);
        let mut is_new = owner.is_none();
        // Readers may have seen entries that restored data lacks, so its stream must not continue.
        let kept_stream = owner.filter(|it| it.store == store && !is_restored).map(|it| it.stream);
        let stream = kept_stream.unwrap_or(StreamId(u32::from_le_bytes(brine_wire::random())));
        let mut log = Log::new(stream, extent, entries);
        if kept_stream.is_none() {
            let mut update = log.no_update();
            if !is_of_these_keys(&log, epochs) {
                update.removed.extend(log.entries().map(|entry| entry.id));
                (update.extent, is_new) = (new_extent(), true);
            }
            database.write(|transaction| {
                store::set_record(transaction, store::OWNER, &Owner { store, stream })?;
                store::remove_record(transaction, store::REACTOR)?;
                store::write(transaction, &update)
            })?;
            log.apply(update);
        }
        let age = settings.inventory_history_max_age.0.as_micros() as u64;
        Ok(Self {
            end: watch::Sender::new(log.extent().end.clone()),
            log,
            kept: KeptChunks::default(),
            copying: Arc::default(),
            unchecked: BTreeMap::new(),
            incomplete: VecDeque::new(),
            retention: Retention { age, bytes: settings.inventory_history_max_bytes },
            bytes: 0,
            trim_due: Some(0),
            next_trim: Instant::now(),
            warning: WarnOnce::default(),
            is_new,
        })
    }

    /// Applies an update that is on disk.
    pub(super) fn apply(&mut self, update: Update) {
        if self.log.is_changed_by(&update) {
            self.log.apply(update);
            self.trim_due = Some(0);
            self.end.send_replace(self.log.extent().end.clone());
        }
    }

    /// Has every entry's chunks looked for again, as when their owners have changed.
    pub(super) fn recheck_chunks(&mut self) {
        self.incomplete = self.log.entries().map(|entry| entry.id).collect();
    }

    fn is_copying(&self) -> bool {
        Arc::strong_count(&self.copying) > 1
    }
}

/// Whether the history was written under the keys that this master has. It was not if only the keys
/// were restored, or if the master has yielded to another cluster. Its versions would then outrank
/// new ones.
fn is_of_these_keys(log: &Log, epochs: &HashMap<MinionId, Epoch>) -> bool {
    let mut latest = log.scopes().filter_map(|scope| log.latest(scope));
    !epochs.is_empty()
        && latest.all(|entry| match epochs.get(&entry.scope.minion) {
            Some(&epoch) if epoch == entry.version.epoch => entry.version.generation.0 < u64::MAX,
            accepted => entry.chunks == 0 && accepted.is_none_or(|&it| it > entry.version.epoch),
        })
}

impl RegistryWriter {
    /// Finishes the startup, once the stored inventories are installed and before any unlisted
    /// chunk is released.
    pub(super) fn start_history(&mut self) -> Result<()> {
        let mut draft = Draft::new(&self.history.log, Timestamp::now().0);
        let due = Instant::now() + PEER_GRACE;
        for (_, _, state) in self.scopes.iter_mut() {
            let Some(inventory) = &state.committed else { continue };
            self.history.unchecked.insert(inventory.scope().clone(), due);
            if self.history.is_new {
                add(&mut draft, inventory);
            }
        }
        let update = draft.finish_as_initial();
        self.save_history(update)?;
        self.history.unchecked.extend(self.history.log.scopes().map(|it| (it.clone(), due)));
        for entry in Vec::from_iter(self.history.log.entries().cloned()) {
            if self.missing_chunks(&entry)?.is_none_or(|missing| !missing.is_empty()) {
                self.history.incomplete.push_back(entry.id);
            }
        }
        Ok(())
    }

    /// The entries to store together with these commits.
    pub(super) fn draft_entries(&self, commits: &[PendingCommit]) -> Update {
        let mut draft = Draft::new(&self.history.log, Timestamp::now().0);
        for PendingCommit { inventory, call } in commits {
            if call.is_some() || !self.history.is_copying() {
                self.draft_missing(inventory.scope(), &mut draft);
            }
            if call.is_some() {
                add(&mut draft, inventory);
            }
        }
        draft.finish()
    }

    /// Keeps the chunks that `inventory` is about to replace.
    pub(super) fn keep_replaced(&mut self, inventory: &InventoryVersion) {
        let scope = inventory.scope();
        if let Some(before) = self.scopes.committed(scope) {
            let staying = inventory.local_hashes();
            for chunk in before.chunks.iter().filter(|it| !staying.contains(&it.name().hash)) {
                self.history.kept.keep(chunk, before.head.version);
                self.history.trim_due = Some(0);
            }
        }
        self.history.kept.release(scope, &inventory.chunks);
        if self.history.log.latest(scope).is_none_or(|it| it.version != inventory.head.version) {
            self.history.unchecked.insert(scope.clone(), Instant::now() + PEER_GRACE);
        }
    }

    /// Records the removal of the inventories of minions whose keys have changed. Runs before those
    /// are dropped.
    pub(super) fn end_epochs<'a>(&mut self, minions: impl Iterator<Item = &'a MinionId>) {
        let mut ended = Vec::new();
        for minion in minions {
            for (_, state) in self.scopes.of_minion(minion) {
                let Some(inventory) = &state.committed else { continue };
                for chunk in inventory.chunks.iter() {
                    self.history.kept.keep(chunk, inventory.head.version);
                }
                self.history.trim_due = Some(0);
                ended.push(inventory.scope().clone());
            }
        }
        self.reconcile(ended);
    }

    pub(super) fn maintain_history(&mut self, now: Instant) {
        if !self.history.is_copying() {
            let due = self.history.unchecked.extract_if(.., |_, due| *due <= now);
            let due = due.map(|(scope, _)| scope).collect();
            self.reconcile(due);
        }
        let Timestamp(time) = Timestamp::now();
        let HistoryWriter { log, kept, retention, trim_due, next_trim, .. } = &self.history;
        if now < *next_trim || trim_due.is_none_or(|due| time <= due) {
            return;
        }
        let bytes = disk::limit(&self.quota.dir, retention.bytes, self.history.bytes);
        let began = Instant::now();
        let trim = log.trim(time, Retention { bytes, ..*retention }, &|scope| kept.sizes(scope));
        self.history.next_trim = now + TRIM_INTERVAL.max(began.elapsed() * TRIM_PAUSE_FACTOR);
        match self.save_history(trim.update) {
            Ok(()) => (self.history.bytes, self.history.trim_due) = (trim.bytes, trim.next_expiry),
            Err(error) => self.history.warning.warn(format!("cannot trim the history: {error:#}")),
        }
        self.history.kept.release_trimmed(&self.history.log);
    }

    /// Writes the entries that these scopes lack.
    fn reconcile(&mut self, mut scopes: Vec<Scope>) {
        let mut draft = Draft::new(&self.history.log, Timestamp::now().0);
        scopes.iter().for_each(|scope| self.draft_missing(scope, &mut draft));
        let update = draft.finish();
        match self.save_history(update) {
            // A key can arrive after the history of its minion.
            Ok(()) => scopes.retain(|scope| self.sync_digest.key(&scope.minion).is_none()),
            Err(error) => self.history.warning.warn(format!("cannot write the history: {error:#}")),
        }
        let due = Instant::now() + PEER_GRACE;
        self.history.unchecked.extend(scopes.into_iter().map(|scope| (scope, due)));
    }

    /// Adds what the scope's history lacks: the end of its minion's key, and its current inventory.
    fn draft_missing(&self, scope: &Scope, draft: &mut Draft<'_>) {
        let end_if_revoked = |draft: &mut Draft<'_>| {
            if let Some((key, latest)) =
                self.sync_digest.key(&scope.minion).zip(draft.latest(scope))
                && (key.epoch, key.decision) > (latest.epoch, Decision::Accepted)
            {
                let time = Some(key.requested_at).filter(|&time| time > 0);
                draft.end_epoch(scope, time.unwrap_or(Timestamp::now().0));
            }
        };
        if let Some(inventory) = self.scopes.inventory(scope) {
            if draft.latest(scope).is_some_and(|it| it.epoch < inventory.head.version.epoch) {
                end_if_revoked(draft);
            }
            add(draft, inventory);
        }
        end_if_revoked(draft);
    }

    /// Keeps the stored chunks of an entry that the current inventory does not list, and returns
    /// those to fetch. `None` if the entry is ahead of the inventory, whose own copy comes first.
    fn missing_chunks(&mut self, entry: &Entry) -> Result<Option<Vec<ChunkRef>>> {
        let Entry { scope, version, .. } = entry;
        let current = self.scopes.inventory(scope);
        if entry.chunks == 0
            || current.is_some_and(|it| it.head.version.manifest == version.manifest)
        {
            return Ok(Some(Vec::new()));
        }
        let current = current.map(InventoryVersion::manifest).unwrap_or_default();
        let (current, mut missing) = (HashSet::<_>::from_iter(current.0), Vec::new());
        let Manifest(listed) = store::manifest(self.chunks.database(), entry.id)?;
        for chunk in listed.into_iter().filter(|chunk| !current.contains(chunk)) {
            if let Some(stored) = self.chunks.get(scope, chunk) {
                self.history.kept.keep(&stored, *version);
            } else if self.shards.placement.owns(Shard { scope, chunk }) {
                missing.push(chunk);
            }
        }
        Ok((!self.scopes.wants(scope, *version)).then_some(missing))
    }

    fn save_history(&mut self, update: Update) -> Result<()> {
        if self.history.log.is_changed_by(&update) {
            self.chunks.database().write(|transaction| store::write(transaction, &update))?;
            self.history.warning.clear();
            self.history.apply(update);
        }
        Ok(())
    }
}

fn add(draft: &mut Draft<'_>, inventory: &InventoryVersion) {
    if !inventory.is_lost {
        let (version, changed) = (inventory.head.version, events::changed_at(inventory));
        draft.add(inventory.scope(), version, changed, || inventory.manifest());
    }
}
