//! Runs a bank's write feed and repair over the peer links, and its periodic maintenance.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::WarnOnce;
use brine_transport::CallError;
use brine_wire::StoreId;
use brine_wire::peer::banks::{Checksum, GetBankDigest, ReadBank, Slot, TailBank, TailBatch};
use tokio::time::{sleep, timeout};

use super::Bank;
use super::placement::{Placement, SLOTS};
use super::repair::{Repair, Walk};
use super::replica::Replica;
use crate::cluster::membership::{CatchingUp, Peer, Retry, Route, View};

/// The interval between repair rounds when in sync, and (`BUSY_INTERVAL`) while work is pending.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
const BUSY_INTERVAL: Duration = Duration::from_millis(200);

/// The longest interval between scans for expired groups.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);

/// A failure to read a peer's rows.
#[derive(Debug, thiserror::Error)]
pub(super) enum ReadError {
    #[error(transparent)]
    Peer(#[from] CallError),
    /// The rows could not be merged into the local replica.
    #[error(transparent)]
    Local(anyhow::Error),
}

impl Bank {
    /// Runs forever: tracks membership changes, hands off groups that this master does not own, and
    /// expires old groups.
    pub(super) async fn run_maintenance(self) {
        let (mut warning, mut next_expiry) = (WarnOnce::default(), Instant::now());
        let interval =
            self.replica.retention.map_or(EXPIRY_INTERVAL, |keep| (keep / 4).min(EXPIRY_INTERVAL));
        loop {
            let seen = self.cluster.with_view(|view| self.topology(view));
            let should_expire = Instant::now() >= next_expiry;
            if should_expire {
                next_expiry = Instant::now() + interval;
            }
            let (bank, reachable) = (self.clone(), seen.1.clone());
            let result = self
                .with_replica(move |replica| bank.maintain_once(replica, &reachable, should_expire))
                .await;
            let has_work = result.is_err() || (self.route == Route::Ring && !seen.1.is_empty());
            match result {
                Ok(()) => warning.clear(),
                Err(error) => warning.warn(format!("the bank {}: {error:#}", self.name)),
            }
            let pause = if has_work { interval.min(IDLE_INTERVAL / 2) } else { interval };
            let changed = |view: &View| (self.topology(view) != seen).then_some(());
            let _ = timeout(pause, self.cluster.wait_for(changed)).await;
        }
    }

    /// Replicates from one peer until the link ends. Errors are retried here and do not close the
    /// link, which Raft also uses.
    pub(super) async fn follow(&self, peer: &Peer, mut catching_up: CatchingUp) -> Infallible {
        if self.route == Route::None {
            catching_up.done();
            return std::future::pending().await;
        }
        let what = format!("the bank {}", self.name);
        let tail = async {
            let (mut stored, mut retry) = (0, Retry::default());
            loop {
                match self.pull_batch(peer, stored).await {
                    Ok(through) => (stored, retry) = (through, Retry::default()),
                    Err(error) => retry.back_off(&what, peer, &error).await,
                }
            }
        };
        let repair = async {
            let (mut last, mut retry) = (None, Retry::default());
            loop {
                match self.repair_round(peer, last.take()).await {
                    Ok((repair, is_busy)) => {
                        (last, retry) = (Some(repair), Retry::default());
                        catching_up.done();
                        sleep(if is_busy { BUSY_INTERVAL } else { IDLE_INTERVAL }).await;
                    }
                    Err(error) => retry.back_off(&what, peer, &error).await,
                }
            }
        };
        tokio::select! {
            never = tail => never,
            never = repair => never,
        }
    }

    /// Acknowledges the peer's rows through `stored`, then waits for the next batch of local writes
    /// to send it.
    pub(super) async fn next_batch_for(&self, peer: StoreId, stored: u64) -> Result<TailBatch> {
        self.replica.feed.send_modify(|feed| feed.ack(peer, stored));
        let mut feed = self.replica.feed.subscribe();
        loop {
            drop(feed.wait_for(|feed| feed.pending(peer).next().is_some()).await?);
            if let Some(batch) = self.with_replica(move |replica| replica.batch(peer)).await? {
                return Ok(batch);
            }
        }
    }

    /// Copies everything that a leaving member stores, and keeps it until that member is removed.
    /// If the link drops and does not come back, the member has stopped and nothing more can be
    /// copied.
    pub(super) async fn take_over(&self, leaving: StoreId) -> Result<()> {
        let mut first_failure = None;
        loop {
            let timed_out = first_failure.is_some_and(|at: Instant| at.elapsed() > Retry::GRACE);
            let Some(peer) = self.cluster.peer(leaving) else {
                if first_failure.is_none() || timed_out {
                    return Ok(());
                }
                sleep(BUSY_INTERVAL).await;
                continue;
            };
            let placement = self.replica.placement().id;
            self.with_replica(move |replica| replica.begin_takeover(leaving, Timestamp::now()))
                .await;
            let walked = self.walk(&peer, placement, Walk::of_slots(SLOTS.collect())).await;
            if walked.is_ok() || timed_out {
                let context = || format!("cannot copy the bank {}", self.name);
                return walked.map(drop).with_context(context);
            }
            first_failure.get_or_insert_with(Instant::now);
            sleep(BUSY_INTERVAL).await;
        }
    }

    /// Runs the walk to completion. Returns the slots that the peer covered when it began.
    pub(super) async fn walk(
        &self,
        peer: &Peer,
        placement: Checksum,
        mut walk: Walk,
    ) -> Result<BTreeSet<Slot>, ReadError> {
        let mut covered = None;
        while let Some(query) = walk.query() {
            let page = peer.sender.call(ReadBank { bank: self.name, placement, query }).await?;
            covered.get_or_insert_with(|| page.covered.clone());
            let step = move |replica: &Replica| {
                walk.handle_page(page, replica, Timestamp::now()).map(|()| walk)
            };
            walk = self.with_replica(step).await.map_err(ReadError::Local)?;
        }
        Ok(covered.unwrap_or_default())
    }

    async fn pull_batch(&self, peer: &Peer, stored: u64) -> Result<u64> {
        let batch = peer.sender.call(TailBank { bank: self.name, stored }).await?;
        self.with_replica(move |it| {
            it.merge(&batch.batches, Timestamp::now()).map(|()| batch.through)
        })
        .await
    }

    async fn repair_round(&self, peer: &Peer, last: Option<Repair>) -> Result<(Repair, bool)> {
        let placement = self.replica.placement().id;
        let last = last.filter(|repair| repair.placement == placement);
        let mut repair = last.unwrap_or_else(|| Repair::new(peer.store, placement));
        let request = GetBankDigest { bank: self.name, placement, synced: repair.synced.clone() };
        let digest = peer.sender.call(request).await?;
        let (walk, mut repair) =
            self.with_replica(move |replica| (repair.handle_digest(digest, replica), repair)).await;
        self.walk(peer, placement, walk?).await?;
        self.with_replica(move |replica| repair.finish(replica).map(|is_busy| (repair, is_busy)))
            .await
    }

    /// Returns the placement id, and the reachable members that route this bank as this master
    /// does.
    pub(super) fn topology(&self, view: &View) -> (Checksum, BTreeSet<StoreId>) {
        let others = view.others().into_iter().map(|(_, store)| store);
        let reachable = others.filter(|&store| view.has_same_routing(store, self.name)).collect();
        (Placement::id_of(view.member_list(), self.route, view.routing.replicas), reachable)
    }

    fn maintain_once(
        &self,
        replica: &Replica,
        reachable: &BTreeSet<StoreId>,
        should_expire: bool,
    ) -> Result<()> {
        let id = replica.placement().id;
        let placement = self.cluster.with_view(|view| {
            (self.topology(view).0 != id).then(|| super::placement_in(view, self.route))
        });
        placement.map_or(Ok(()), |placement| replica.set_placement(placement))?;
        replica.set_reachable(reachable);
        if should_expire {
            replica.expire(Timestamp::now())?;
        }
        replica.hand_off(Timestamp::now())
    }
}
