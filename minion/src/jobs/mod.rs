//! Jobs on the minion: claiming parts from a master, running them, and sending back their returns.

mod execution;
mod returns;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_common::clock::Timestamp;
use brine_common::transport::{Backoff, CallError, Sender};
use brine_wire::jobs::{About, Claim, Jid, Order, PartId};
use brine_wire::{Call, StoreId, ToMaster};
use execution::Execution;
use returns::ReturnQueue;
pub(crate) use returns::ReturnSettings;
use tokio::sync::{Notify, watch};

use crate::config::Config;
use crate::service::Minion;

/// How long a job is remembered after its last part has ended. A part can come twice only while
/// two sessions with one master overlap.
const MEMORY: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub(crate) struct Jobs {
    /// By the store of the master that asked, which alone gets the returns.
    known: Arc<Mutex<HashMap<(StoreId, Jid), Known>>>,
    returns: ReturnQueue,
}

/// What a job is, and whether it has been killed.
pub(crate) struct Job {
    pub(crate) jid: Jid,
    pub(crate) call: Arc<Call>,
    pub(crate) about: About,
    killed: watch::Sender<bool>,
}

struct Known {
    job: Arc<Job>,
    started: roaring::RoaringBitmap,
    running: Vec<u32>,
    touched: Instant,
}

impl Jobs {
    pub(crate) fn open(config: &Config) -> Result<Self> {
        let returns = ReturnQueue::open(config.paths.data.join("returns"), config.returns.clone())?;
        Ok(Self { known: Arc::default(), returns })
    }

    /// The jobs that have a part running.
    pub(crate) fn running(&self) -> Vec<Arc<Job>> {
        let mut jobs: Vec<_> = self
            .known()
            .values()
            .filter(|known| !known.running.is_empty())
            .map(|known| known.job.clone())
            .collect();
        jobs.sort_by_key(|job| job.jid);
        jobs
    }

    /// Whether a job of this master is running, or its return is waiting.
    pub(crate) fn owes(&self, master: StoreId) -> bool {
        !self.holding(master).is_empty()
    }

    /// Puts the returns that no master has yet on disk, for the next start.
    pub(crate) async fn save_returns(&self) {
        self.returns.save(Duration::ZERO).await;
    }

    /// Takes jobs from one master and sends it their returns, until the session ends.
    pub(crate) async fn serve(
        &self,
        minion: &Minion,
        master: StoreId,
        sender: &Sender<ToMaster>,
        nudged: &Notify,
    ) -> Result<Infallible> {
        tokio::select! {
            ended = self.claim(minion, master, sender, nudged) => ended,
            ended = self.returns.deliver(master, sender) => ended,
        }
    }

    /// The first claim of a session also tells the master what a restart has cut off.
    async fn claim(
        &self,
        minion: &Minion,
        master: StoreId,
        sender: &Sender<ToMaster>,
        nudged: &Notify,
    ) -> Result<Infallible> {
        let mut backoff = Backoff::default();
        loop {
            let asked = (Instant::now(), Timestamp::now());
            let orders = match sender.call(Claim { holding: self.holding(master) }).await {
                Err(CallError::Failed(why)) => {
                    tracing::debug!("cannot claim jobs: {why}");
                    tokio::time::sleep(backoff.next_wait()).await;
                    continue;
                }
                orders => orders?,
            };
            backoff = Backoff::default();
            // The wall clock too, since the other stands still while a machine is suspended.
            let waited = asked.0.elapsed().max(Timestamp::now().since(asked.1));
            let (fresh, stale): (_, Vec<_>) =
                orders.into_iter().partition(|order| waited.as_millis() <= order.valid_ms.into());
            fresh.into_iter().for_each(|order| self.start(order, minion, master, sender));
            // Claiming again without a stale order gives it back, for the master to judge afresh.
            if stale.is_empty() {
                nudged.notified().await;
            }
        }
    }

    /// A part leaves the running ones after its returns are queued, so this order misses none.
    fn holding(&self, master: StoreId) -> Vec<PartId> {
        let mut parts = Vec::new();
        for (&(_, jid), known) in self.known().iter().filter(|((store, _), _)| *store == master) {
            parts.extend(known.running.iter().map(|&number| PartId(jid, number)));
        }
        parts.extend(self.returns.parts(master));
        parts.dedup();
        parts
    }

    fn start(
        &self,
        Order { jid, call, about, parts, .. }: Order,
        minion: &Minion,
        master: StoreId,
        sender: &Sender<ToMaster>,
    ) {
        let mut all = self.known();
        let known = all.entry((master, jid)).or_insert_with(|| {
            tracing::debug!("job {jid} of {} runs {}", about.user, call.function);
            let job = Arc::new(Job {
                jid,
                call: Arc::new(call),
                about,
                killed: watch::Sender::new(false),
            });
            Known { job, started: Default::default(), running: Vec::new(), touched: Instant::now() }
        });
        for part in parts.into_iter().filter(|part| known.started.insert(part.number)) {
            let (jobs, number) = (self.clone(), part.number);
            known.running.push(number);
            let execution = Execution {
                minion: minion.clone(),
                job: known.job.clone(),
                master,
                sender: sender.clone(),
                number,
            };
            tokio::spawn(async move {
                execution.run(part).await;
                jobs.end(master, PartId(jid, number));
            });
        }
    }

    fn end(&self, master: StoreId, PartId(jid, number): PartId) {
        let mut all = self.known();
        if let Some(known) = all.get_mut(&(master, jid)) {
            known.running.retain(|&running| running != number);
            known.touched = Instant::now();
        }
        all.retain(|_, known| !known.running.is_empty() || known.touched.elapsed() < MEMORY);
    }

    fn known(&self) -> MutexGuard<'_, HashMap<(StoreId, Jid), Known>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Job {
    /// Stops the parts that are running, and any that come later.
    pub(crate) fn kill(&self) {
        self.killed.send_replace(true);
    }
}
