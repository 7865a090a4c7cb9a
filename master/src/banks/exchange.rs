//! Carries a bank's feed and repair over the links between members, and keeps its timers.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use brine_common::clock::Timestamp;
use brine_common::service::Complaint;
use brine_wire::StoreId;
use brine_wire::banks::{Batch, ReadBank, Slot, Sum, SurveyBank, TailBank};
use tokio::time::{sleep, timeout};

use super::Bank;
use super::placement::{Placement, SLOTS};
use super::repair::{Repair, Walk};
use super::replica::Replica;
use crate::cluster::{CatchingUp, Peer, Route, Trouble, View};

/// The time between rounds of repair when all is settled, and while something is due.
const CALM: Duration = Duration::from_secs(1);
const BUSY: Duration = Duration::from_millis(200);

/// The longest time between two searches for groups that have expired.
const EXPIRY: Duration = Duration::from_secs(60);

impl Bank {
    /// Runs for ever: follows the view of the cluster, hands over, and expires.
    pub(super) async fn tend(self) {
        let (mut complaint, mut next_expiry) = (Complaint::default(), Instant::now());
        let interval = self.replica.keep.map_or(EXPIRY, |keep| (keep / 4).min(EXPIRY));
        loop {
            let seen = self.cluster.look(|view| self.surroundings(view));
            let expires = Instant::now() >= next_expiry;
            if expires {
                next_expiry = Instant::now() + interval;
            }
            let (bank, reach) = (self.clone(), seen.1.clone());
            let tended = self.work(move |replica| bank.tend_once(replica, &reach, expires)).await;
            let has_work = tended.is_err() || (self.route == Route::Ring && !seen.1.is_empty());
            match tended {
                Ok(()) => complaint.clear(),
                Err(error) => complaint.warn(format!("the bank {}: {error:#}", self.name)),
            }
            let pause = if has_work { interval.min(CALM / 2) } else { interval };
            let changed = |view: &View| (self.surroundings(view) != seen).then_some(());
            let _ = timeout(pause, self.cluster.wait_for(changed)).await;
        }
    }

    /// Copies from one peer for as long as the link lasts. A failure here does not end the link,
    /// which also carries consensus.
    pub(super) async fn follow(&self, peer: &Peer, mut catching_up: CatchingUp) -> Infallible {
        if self.route == Route::None {
            catching_up.done();
            return std::future::pending().await;
        }
        let what = format!("the bank {}", self.name);
        let tail = async {
            let (mut stored, mut trouble) = (0, Trouble::default());
            loop {
                match self.take_batch(peer, stored).await {
                    Ok(through) => (stored, trouble) = (through, Trouble::default()),
                    Err(error) => trouble.bear(&what, peer, &error).await,
                }
            }
        };
        let repair = async {
            let (mut last, mut trouble) = (None, Trouble::default());
            loop {
                match self.round(peer, last.take()).await {
                    Ok((repair, is_busy)) => {
                        (last, trouble) = (Some(repair), Trouble::default());
                        catching_up.done();
                        sleep(if is_busy { BUSY } else { CALM }).await;
                    }
                    Err(error) => trouble.bear(&what, peer, &error).await,
                }
            }
        };
        tokio::select! {
            never = tail => never,
            never = repair => never,
        }
    }

    /// Waits until one of this master's writes is due to the peer.
    pub(super) async fn feed(&self, peer: StoreId, stored: u64) -> Result<Batch> {
        self.replica.feed.send_modify(|feed| feed.confirm(peer, stored));
        let mut feed = self.replica.feed.subscribe();
        loop {
            drop(feed.wait_for(|feed| feed.waiting(peer).next().is_some()).await?);
            if let Some(batch) = self.work(move |replica| replica.batch(peer)).await? {
                return Ok(batch);
            }
        }
    }

    /// Copies all that a member holds, and keeps it until that one has been removed.
    /// If its link fails and does not come back, it has stopped, and there is no more to copy.
    pub(super) async fn inherit(&self, leaver: StoreId) -> Result<()> {
        let mut first_failure = None;
        loop {
            let is_late = first_failure.is_some_and(|at: Instant| at.elapsed() > Trouble::GRACE);
            let Some(peer) = self.cluster.peer(leaver) else {
                if first_failure.is_none() || is_late {
                    return Ok(());
                }
                sleep(BUSY).await;
                continue;
            };
            let placement = self.replica.placement().id;
            self.work(move |replica| replica.begin_inheriting(leaver, Timestamp::now())).await;
            let walked = self.walk(&peer, placement, Walk::of_slots(SLOTS.collect())).await;
            if walked.is_ok() || is_late {
                let context = || format!("cannot copy the bank {}", self.name);
                return walked.map(drop).with_context(context);
            }
            first_failure.get_or_insert_with(Instant::now);
            sleep(BUSY).await;
        }
    }

    /// Returns the slots that the peer covered when the walk began.
    pub(super) async fn walk(
        &self,
        peer: &Peer,
        placement: Sum,
        mut walk: Walk,
    ) -> Result<BTreeSet<Slot>> {
        let mut covered = None;
        while let Some(query) = walk.query() {
            let page = peer.sender.call(ReadBank { bank: self.name, placement, query }).await?;
            covered.get_or_insert_with(|| page.covered.clone());
            let step = move |replica: &Replica| {
                walk.handle_page(page, replica, Timestamp::now()).map(|()| walk)
            };
            walk = self.work(step).await?;
        }
        Ok(covered.unwrap_or_default())
    }

    async fn take_batch(&self, peer: &Peer, stored: u64) -> Result<u64> {
        let batch = peer.sender.call(TailBank { bank: self.name, stored }).await?;
        self.work(move |it| it.merge(&batch.parcels, Timestamp::now()).map(|()| batch.through))
            .await
    }

    async fn round(&self, peer: &Peer, last: Option<Repair>) -> Result<(Repair, bool)> {
        let placement = self.replica.placement().id;
        let last = last.filter(|repair| repair.placement == placement);
        let mut repair = last.unwrap_or_else(|| Repair::new(peer.store, placement));
        let request = SurveyBank { bank: self.name, placement, settled: repair.settled.clone() };
        let survey = peer.sender.call(request).await?;
        let (walk, mut repair) =
            self.work(move |replica| (repair.handle_survey(survey, replica), repair)).await;
        self.walk(peer, placement, walk?).await?;
        self.work(move |replica| repair.finish(replica).map(|is_busy| (repair, is_busy))).await
    }

    /// The id of the placement, and the members within reach that route this bank the same way.
    pub(super) fn surroundings(&self, view: &View) -> (Sum, BTreeSet<StoreId>) {
        let others = view.others().into_iter().map(|(_, store)| store);
        let reach = others.filter(|&store| view.shares(store, self.name)).collect();
        (Placement::id_of(view.roll(), self.route, view.routing.replicas), reach)
    }

    fn tend_once(&self, replica: &Replica, reach: &BTreeSet<StoreId>, expires: bool) -> Result<()> {
        let id = replica.placement().id;
        let placement = self.cluster.look(|view| {
            (self.surroundings(view).0 != id).then(|| super::placement_in(view, self.route))
        });
        placement.map_or(Ok(()), |placement| replica.set_placement(placement))?;
        replica.set_reach(reach);
        if expires {
            replica.expire(Timestamp::now())?;
        }
        replica.hand_over(Timestamp::now())
    }
}
