//! This master's replica of one bank, and its replication logic. Time and peer messages are passed
//! in; its only I/O is the local store.
//!
//! A master keeps a group that it does not own until every owner has confirmed a full copy under
//! the current placement. Placement ids never repeat, so two masters can never both drop a group on
//! the strength of the other's copy.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Result, ensure};
use brine_runtime::clock::Timestamp;
use brine_runtime::locked::Locked;
use brine_wire::StoreId;
use brine_wire::peer::banks::{
    BankDigest, BankPage, BankQuery, Checksum, Checksums, RowBatch, Slot, TailBatch,
};
use tokio::sync::watch;

use super::feed::{Feed, Receipt};
use super::pages::PageBuilder;
use super::pins::{Pin, PinPurpose, Pins};
use super::placement::{Placement, SLOTS};
use super::store::{Change, ExpiryCutoff, Store};

/// How long data taken over from a leaving member is kept if that member is not removed after all.
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(600);

/// The most groups removed in one commit, so that writers are never blocked for long.
const REMOVE_BATCH_SIZE: usize = 1000;

pub(super) struct Replica {
    pub(super) store: Store,
    pub(super) feed: watch::Sender<Feed>,
    /// How long a group is kept after its last write.
    pub(super) retention: Option<Duration>,
    batch_size: usize,
    pins: Pins,
    state: Mutex<PlacementState>,
    /// Held from the decision to remove groups or change the covered slots until that is on disk.
    /// Anything that would invalidate such a decision takes it too.
    maintenance: Mutex<LeavingMembers>,
}

/// The members being removed, each with a deadline. Handoff pauses until each is gone or past its
/// deadline; otherwise the data taken over would go straight back.
type LeavingMembers = BTreeMap<StoreId, Timestamp>;

/// State that is reset whenever the placement changes.
struct PlacementState {
    placement: Arc<Placement>,
    /// The reachable peers.
    peers: BTreeMap<StoreId, PeerSync>,
}

#[derive(Default)]
struct PeerSync {
    /// The local slot checksums up to which the peer has copied everything.
    synced: Checksums,
    /// Whether this master has copied its share of what the peer had when the link came up.
    is_caught_up: bool,
}

impl Replica {
    pub(super) fn new(
        store: Store,
        placement: Placement,
        retention: Option<Duration>,
        batch_size: usize,
    ) -> Result<Self> {
        let state = Mutex::new(PlacementState::new(placement));
        let (feed, pins, maintenance) = Default::default();
        let replica = Self { store, feed, retention, batch_size, pins, state, maintenance };
        replica.update_covered(&lock(&replica.maintenance), &BTreeSet::new())?;
        Ok(replica)
    }

    pub(super) fn placement(&self) -> Arc<Placement> {
        lock(&self.state).placement.clone()
    }

    pub(super) fn set_placement(&self, placement: Placement) -> Result<()> {
        let maintenance = lock(&self.maintenance);
        let mut covered = self.store.read(|snapshot| snapshot.covered())?;
        // Persist this first: a slot that was given up must never appear covered after a crash.
        if covered.extract_if(.., |slot| !placement.owns(*slot)).count() > 0 {
            self.store.set_covered(&covered)?;
        }
        *lock(&self.state) = PlacementState::new(placement);
        self.update_covered(&maintenance, &BTreeSet::new())
    }

    pub(super) fn set_reachable(&self, reachable: &BTreeSet<StoreId>) {
        let peers = &mut lock(&self.state).peers;
        peers.retain(|store, _| reachable.contains(store));
        for &store in reachable {
            peers.entry(store).or_default();
        }
        self.feed.send_modify(|feed| feed.set_reachable(reachable));
    }

    pub(super) fn write(&self, changes: Vec<Change>, now: Timestamp) -> Result<Receipt> {
        let (row_ids, placement) = (self.store.write(changes, now)?, self.placement());
        let mut receipt = Receipt::default();
        self.feed.send_modify(|feed| receipt = feed.push(&row_ids, &placement));
        Ok(receipt)
    }

    /// Merges rows from a peer. They are not added to the feed.
    pub(super) fn merge(&self, row_batches: &[RowBatch], now: Timestamp) -> Result<()> {
        if row_batches.is_empty() {
            Ok(())
        } else {
            self.store.merge(row_batches, self.expiry_cutoff(now))
        }
    }

    /// May block on a commit in progress.
    pub(super) fn pin(&self, group: &[u8], purpose: PinPurpose) -> Pin {
        let _guard = lock(&self.maintenance);
        self.pins.add(group, purpose)
    }

    pub(super) fn expiry_cutoff(&self, now: Timestamp) -> ExpiryCutoff {
        ExpiryCutoff {
            touched: self.retention.map_or(Timestamp(0), |retention| time_before(now, retention)),
            now,
        }
    }

    /// The next batch of local writes queued for the peer, if any.
    pub(super) fn batch(&self, peer: StoreId) -> Result<Option<TailBatch>> {
        let (numbers, row_ids): (Vec<_>, Vec<_>) =
            self.feed.borrow().pending(peer).take(self.batch_size).cloned().unzip();
        let (row_batches, count) = self
            .store
            .read(|snapshot| PageBuilder::new(snapshot, self.batch_size).batch(&row_ids))?;
        Ok(numbers[..count].last().map(|&through| TailBatch { batches: row_batches, through }))
    }

    pub(super) fn digest(
        &self,
        peer: StoreId,
        placement: Checksum,
        synced: Checksums,
    ) -> Result<BankDigest> {
        let placement = {
            let mut state = self.state_for(placement)?;
            state.peers.entry(peer).and_modify(|sync| sync.synced = synced);
            state.placement.clone()
        };
        self.store.read(|snapshot| {
            let mut checksums = snapshot.checksums()?;
            checksums.retain(|slot, _| placement.owners(*slot).contains(&peer));
            Ok(BankDigest { checksums, covered: snapshot.covered()? })
        })
    }

    pub(super) fn page(&self, placement: Checksum, query: &BankQuery) -> Result<BankPage> {
        self.store.read(|snapshot| {
            // Check after taking the snapshot, so that it cannot reflect a handoff under another
            // placement.
            let placement = self.state_for(placement).map(|it| it.placement.clone());
            let pager = PageBuilder::new(snapshot, self.batch_size);
            Ok(placement.and_then(|placement| pager.answer(query, |slot| placement.owns(slot))))
        })?
    }

    /// Records that this master has copied its share of the peer's data. `covered` are the slots
    /// that the peer covered.
    pub(super) fn mark_caught_up(
        &self,
        peer: StoreId,
        placement: Checksum,
        covered: &BTreeSet<Slot>,
    ) -> Result<()> {
        let maintenance = lock(&self.maintenance);
        self.state_for(placement)?.peers.entry(peer).and_modify(|it| it.is_caught_up = true);
        self.update_covered(&maintenance, covered)
    }

    /// Whether this master has everything that these peers have, except their latest writes.
    pub(super) fn has_everything(&self, reachable: &BTreeSet<StoreId>) -> Result<bool> {
        let is_caught_up = {
            let state = lock(&self.state);
            state.placement.is_fully_replicated()
                && reachable.iter().all(|it| state.is_caught_up(it))
        };
        Ok(is_caught_up && self.store.read(|snapshot| snapshot.covered())?.len() == SLOTS.len())
    }

    /// Whether the peer has confirmed a full copy of the slot as of `checksum`.
    pub(super) fn is_synced(&self, peer: StoreId, slot: Slot, checksum: Checksum) -> bool {
        let state = lock(&self.state);
        state.peers.get(&peer).is_some_and(|it| it.synced.get(&slot) == Some(&checksum))
    }

    /// Pauses handoff until the leaving member is removed, or `TAKEOVER_TIMEOUT` passes.
    pub(super) fn begin_takeover(&self, leaving: StoreId, now: Timestamp) {
        lock(&self.maintenance)
            .insert(leaving, Timestamp(now.0 + TAKEOVER_TIMEOUT.as_micros() as u64));
    }

    /// Drops the groups that this master does not own and that all their owners have copied.
    pub(super) fn hand_off(&self, now: Timestamp) -> Result<()> {
        let (mut leaving_members, placement) = (lock(&self.maintenance), self.placement());
        leaving_members
            .retain(|leaving, until| now < *until && placement.others().any(|it| it == *leaving));
        if !placement.has_owners() || !leaving_members.is_empty() {
            return Ok(());
        }
        let mut handed_off = Vec::new();
        self.store.read(|snapshot| {
            for (slot, checksum) in snapshot.checksums()? {
                let mut owners = placement.owners(slot).iter();
                if !placement.owns(slot)
                    && owners.all(|&owner| self.is_synced(owner, slot, checksum))
                {
                    snapshot.heads_in(slot, &[], |group, head| {
                        handed_off
                            .extend((!self.pins.is_pinned(group)).then(|| (group.into(), head)));
                        handed_off.len() < REMOVE_BATCH_SIZE
                    })?;
                }
                if handed_off.len() >= REMOVE_BATCH_SIZE {
                    break;
                }
            }
            Ok(())
        })?;
        self.store.remove_groups(&handed_off)
    }

    /// Removes expired groups, and renews those pinned for writing.
    pub(super) fn expire(&self, now: Timestamp) -> Result<()> {
        let (expiry_cutoff, halfway) = (
            self.expiry_cutoff(now),
            self.retention.map(|retention| time_before(now, retention / 2)),
        );
        let (mut expired, mut renewed) = (Vec::new(), Vec::new());
        self.store.read(|snapshot| {
            snapshot.heads(&[], |group, head| {
                if halfway.is_some_and(|it| head.touched < it.0)
                    && self.pins.is_pinned_for(group, PinPurpose::Writing)
                {
                    renewed.push(Change::touch(group));
                } else if expiry_cutoff.is_expired(&head) {
                    expired.push((group.to_vec(), head));
                }
                Ok(true)
            })
        })?;
        if !renewed.is_empty() {
            self.write(renewed, now)?;
        }
        for batch in expired.chunks(REMOVE_BATCH_SIZE) {
            let _guard = lock(&self.maintenance);
            let unpinned = batch.iter().filter(|(group, _)| !self.pins.is_pinned(group));
            self.store.remove_groups(&Vec::from_iter(unpinned.cloned()))?;
        }
        Ok(())
    }

    /// Updates the covered slots. An owned slot is covered once it has been copied from a member
    /// that covers it, or from every member.
    fn update_covered(
        &self,
        _guard: &MutexGuard<'_, LeavingMembers>,
        copied: &BTreeSet<Slot>,
    ) -> Result<()> {
        let (placement, has_copied_all) = {
            let state = lock(&self.state);
            let placement = &state.placement;
            (placement.clone(), placement.others().all(|peer| state.is_caught_up(&peer)))
        };
        let before = self.store.read(|snapshot| snapshot.covered())?;
        let is_known =
            |slot: &Slot| has_copied_all || before.contains(slot) || copied.contains(slot);
        let after = SLOTS.filter(|slot| placement.owns(*slot) && is_known(slot)).collect();
        if before == after { Ok(()) } else { self.store.set_covered(&after) }
    }

    fn state_for(&self, placement: Checksum) -> Result<MutexGuard<'_, PlacementState>> {
        let state = lock(&self.state);
        ensure!(state.placement.id == placement, "the masters disagree on members or routes");
        Ok(state)
    }
}

impl PlacementState {
    fn new(placement: Placement) -> Self {
        Self { placement: Arc::new(placement), peers: BTreeMap::new() }
    }

    fn is_caught_up(&self, peer: &StoreId) -> bool {
        self.peers.get(peer).is_some_and(|sync| sync.is_caught_up)
    }
}

fn time_before(now: Timestamp, by: Duration) -> Timestamp {
    Timestamp(now.0.saturating_sub(by.as_micros() as u64))
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.locked()
}
