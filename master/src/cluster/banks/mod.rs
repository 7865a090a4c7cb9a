//! Banks: bulk data that the masters of a cluster replicate without Raft.
//!
//! A bank holds rows in groups. A group's name hashes to one of 256 slots, and `placement` assigns
//! each slot its owners. Any master may write to any group: the write goes to its own disk first,
//! and its `feed` then sends it to the owners. `repair` (anti-entropy) copies whatever the feed
//! missed. An owner that has caught up on a slot is said to cover it.
//!
//! `replica` holds the logic, without sockets or clocks. `sync` and `read` run it over the peer
//! links.

mod coverage;
mod encrypted;
mod feed;
mod group_commit;
mod pages;
mod per_minion;
mod pins;
mod placement;
mod read;
mod repair;
mod replica;
#[cfg(test)]
mod simulation;
mod snapshot;
mod stats;
mod store;
mod sync;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::blocking;
use brine_runtime::storage;
use brine_wire::StoreId;
use brine_wire::peer::banks::{
    BankDigest, BankName, BankPage, GetBankDigest, InheritBanks, ReadBank, TailBank, TailBatch,
};
use brine_wire::types::seal::SealKey;
pub(crate) use feed::{Copies, Receipt};
pub(crate) use group_commit::BatchWriter;
pub(crate) use per_minion::{Stamps, group};
pub(crate) use pins::Pin;
use pins::PinPurpose;
use placement::Placement;
use replica::Replica;
pub(crate) use snapshot::Snapshot;
use store::Store;
pub(crate) use store::{Change, size_on_disk};
use tokio::sync::Semaphore;

use super::membership::{CatchingUp, Cluster, Peer, Route, View};
use crate::data_dir::disk;

/// The most cluster-wide reads of one bank that run at once, so that their pages fit in a link's
/// queue. Further reads wait.
const MAX_CONCURRENT_READS: usize = 3;

const MAJORITY_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct Banks {
    pub(crate) jobs: Bank,
    pub(crate) mine: Bank,
    pub(crate) pillar: Bank,
}

impl Banks {
    /// Opens the banks. A job expires `keep_jobs` after the last write to it.
    pub(crate) fn open(
        data: &Path,
        cluster: &Cluster,
        keep_jobs: Option<Duration>,
        pillar_key: SealKey,
    ) -> Result<Self> {
        let dir = data.join("banks");
        storage::private_dir(&dir)?;
        Ok(Self {
            jobs: Bank::open(&dir, BankName::Jobs, cluster, keep_jobs, None)?,
            mine: Bank::open(&dir, BankName::Mine, cluster, None, None)?,
            pillar: Bank::open(&dir, BankName::Pillar, cluster, None, Some(pillar_key))?,
        })
    }

    /// Starts handoff and expiry. Pin the groups that are in use before calling this.
    pub(crate) fn start(&self) {
        self.all().for_each(|bank| drop(tokio::spawn(bank.clone().run_maintenance())));
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Bank> {
        [&self.jobs, &self.mine, &self.pillar].into_iter()
    }

    /// Replicates every bank from one peer until the link ends.
    pub(crate) async fn follow(&self, peer: &Peer, catching_up: CatchingUp) -> Result<Infallible> {
        let banks = self.all().map(move |bank| Box::pin(bank.follow(peer, catching_up.clone())));
        Ok(futures_util::future::select_all(banks).await.0)
    }

    /// Makes a remaining member copy everything that `leaving` stores. That member passes the data
    /// to the new owners after the removal. Does nothing if `leaving` is unreachable.
    pub(crate) async fn evacuate(&self, leaving: StoreId) -> Result<()> {
        let cluster = &self.jobs.cluster;
        if cluster.with_view(|view| view.store != leaving) {
            return self.take_over(InheritBanks(leaving)).await;
        }
        let mut others = cluster.with_view(View::others).into_iter();
        let successor = others.find_map(|(_, store)| cluster.peer(store));
        Ok(successor
            .context("no other member is reachable")?
            .sender
            .call(InheritBanks(leaving))
            .await?)
    }

    pub(crate) async fn take_over(&self, InheritBanks(leaving): InheritBanks) -> Result<()> {
        for bank in self.all() {
            bank.take_over(leaving).await?;
        }
        Ok(())
    }

    pub(crate) async fn tail(&self, peer: StoreId, request: TailBank) -> Result<TailBatch> {
        self.by_name(request.bank)?.next_batch_for(peer, request.stored).await
    }

    pub(crate) async fn digest(&self, peer: StoreId, request: GetBankDigest) -> Result<BankDigest> {
        let GetBankDigest { bank, placement, synced } = request;
        self.by_name(bank)?
            .with_replica(move |replica| replica.digest(peer, placement, synced))
            .await
    }

    pub(crate) async fn page(
        &self,
        ReadBank { bank, placement, query }: ReadBank,
    ) -> Result<BankPage> {
        self.by_name(bank)?.with_replica(move |replica| replica.page(placement, &query)).await
    }

    fn by_name(&self, name: BankName) -> Result<&Bank> {
        match self.all().find(|bank| bank.name == name) {
            Some(bank) => Ok(bank),
            None => bail!("this master stores no rows of the bank {name}"),
        }
    }
}

/// A handle to one bank. Its non-`async` methods block on the disk, so call them off the I/O
/// threads.
#[derive(Clone)]
pub(crate) struct Bank {
    pub(crate) name: BankName,
    route: Route,
    replica: Arc<Replica>,
    cluster: Cluster,
    read_permits: Arc<Semaphore>,
    directory: Arc<Path>,
}

impl Bank {
    /// Applies the changes atomically, with one fsync. They replicate in batches, so another master
    /// may see some before the rest.
    pub(crate) fn write(&self, changes: Vec<Change>) -> Result<Receipt> {
        self.replica.write(changes, Timestamp::now())
    }

    /// Reads the local replica. To read across the cluster, use [`fetch_group`](Self::fetch_group)
    /// or [`pick`](Self::pick).
    pub(crate) fn read<T>(&self, read: impl FnOnce(&Snapshot) -> Result<T>) -> Result<T> {
        self.replica.store.read(read)
    }

    /// The disk space that the local rows use.
    pub(crate) fn bytes(&self) -> u64 {
        self.replica.store.bytes()
    }

    /// The most disk space that the bank may use now. See [`disk::limit`].
    pub(crate) fn limit(&self, setting: u64, used: u64) -> u64 {
        disk::limit(&self.directory, setting, used)
    }

    /// Pins a group that is being written: it stays on this master whoever owns it, and expires
    /// nowhere.
    pub(crate) fn pin_for_write(&self, group: &[u8]) -> Pin {
        self.replica.pin(group, PinPurpose::Writing)
    }

    /// Pins a group on this master whoever owns it. Other masters may still expire it.
    pub(crate) fn pin_for_read(&self, group: &[u8]) -> Pin {
        self.replica.pin(group, PinPurpose::Reading)
    }

    /// Waits up to `limit` for peers to store a write, and returns whether at least one has.
    /// Returns immediately if it was queued for no reachable peer.
    pub(crate) async fn wait_replicated(
        &self,
        receipt: &Receipt,
        copies: Copies,
        limit: Duration,
    ) -> bool {
        let mut feed = self.replica.feed.subscribe();
        let decided = feed.wait_for(|feed| feed.is_replicated(receipt, copies).is_some());
        drop(tokio::time::timeout(limit, decided).await);
        feed.borrow().is_replicated(receipt, Copies::One) == Some(true)
    }

    /// Waits until a majority of the members has stored a write, or as many as own its slot.
    pub(crate) async fn wait_for_majority(&self, receipt: &Receipt) -> Result<()> {
        let needed = self.replica.placement().majority_peers();
        let has_enough = |feed: &feed::Feed| feed.copies(receipt).is_none_or(|it| it >= needed);
        let mut feed = self.replica.feed.subscribe();
        let decided = feed.wait_for(|feed| {
            has_enough(feed) || feed.is_replicated(receipt, Copies::All).is_some()
        });
        drop(tokio::time::timeout(MAJORITY_TIMEOUT, decided).await);
        let is_stored = has_enough(&feed.borrow());
        ensure!(is_stored, "too few members are reachable");
        Ok(())
    }

    /// Whether so few members are unreachable that a read finds every write that passed
    /// [`wait_for_majority`](Self::wait_for_majority).
    pub(crate) fn reaches_a_copy_of_each_majority_write(&self) -> bool {
        let placement = self.replica.placement();
        let absent = placement.others().filter(|store| self.cluster.peer(*store).is_none());
        absent.count() <= placement.majority_peers()
    }

    fn open(
        dir: &Path,
        name: BankName,
        cluster: &Cluster,
        retention: Option<Duration>,
        encryption_key: Option<SealKey>,
    ) -> Result<Self> {
        let path = dir.join(format!("{name}.redb"));
        let store = encryption_key
            .map_or_else(|| Store::open((&path).into()), |key| encrypted::open(&path, key))?;
        let view = cluster.with_view(View::clone);
        let route = view.routing.route(name);
        let replica =
            Replica::new(store, placement_in(&view, route), retention, view.routing.batch_size)?;
        let read_permits = Arc::new(Semaphore::new(MAX_CONCURRENT_READS));
        Ok(Self {
            name,
            route,
            replica: Arc::new(replica),
            cluster: cluster.clone(),
            read_permits,
            directory: dir.into(),
        })
    }

    async fn with_replica<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Replica) -> T + Send + 'static,
    ) -> T {
        let replica = self.replica.clone();
        blocking(move || work(&replica)).await
    }
}

fn placement_in(view: &View, route: Route) -> Placement {
    Placement::new(view.store, view.member_list(), route, view.routing.replicas)
}
