//! Keeps the job cache within its limit by evicting the oldest jobs of the largest owner.

use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::{WarnOnce, blocking};
use brine_wire::MinionId;
use brine_wire::minion::jobs::{Jid, PartId};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::relay;
use super::store::{Store, View, Write};
use crate::cluster::membership::Cluster;

/// How often the cache's size is checked. Polling is needed because replicated rows arrive without
/// a notification.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The delay after an eviction pass that could not free enough space.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// An operator's job is not evicted for this long after it ends, so that the client can read it.
const GRACE_PERIOD: Duration = Duration::from_secs(5);

/// How long a return waits for free space before it is stored anyway.
const SPACE_TIMEOUT: Duration = Duration::from_secs(15);

/// How long an eviction is reported as a problem.
const PROBLEM_DURATION: Duration = Duration::from_secs(600);

const JOBS_PER_COMMIT: usize = 1000;

/// The owner that a job's size is charged to.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    /// A minion's scheduled runs, and reactions that target only that minion.
    Minion(MinionId),
    /// A user and a function.
    Operator(String, String),
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Minion(id) => write!(f, "minion {id}"),
            Self::Operator(user, function) => write!(f, "{function} by {user}"),
        }
    }
}

#[derive(Default)]
struct Usage {
    /// The total size of the owner's finished jobs.
    bytes: u64,
    /// The jobs that can be evicted now, oldest first, with their sizes.
    evictable: VecDeque<(Jid, u64)>,
}

#[derive(Clone)]
pub(super) struct Eviction {
    store: Store,
    setting: u64,
    limit: watch::Sender<u64>,
    /// When jobs were last evicted, and the largest owner at that time.
    last: watch::Sender<Option<(Instant, Owner)>>,
}

impl Eviction {
    pub(super) fn new(store: Store, setting: u64) -> Self {
        let limit = watch::Sender::new(store.0.limit(setting, store.0.bytes()));
        Self { store, setting, limit, last: watch::Sender::default() }
    }

    pub(super) fn limit(&self) -> u64 {
        *self.limit.borrow()
    }

    pub(super) fn is_over_limit(&self) -> bool {
        self.store.0.bytes() > self.limit()
    }

    pub(super) async fn wait_for_space(&self) {
        let mut limit = self.limit.subscribe();
        let has_space = limit.wait_for(|limit| self.store.0.bytes() <= *limit);
        let _ = timeout(SPACE_TIMEOUT, has_space).await;
    }

    pub(super) fn problem(&self) -> Option<String> {
        let (_, owner) =
            self.last.borrow().clone().filter(|it| it.0.elapsed() < PROBLEM_DURATION)?;
        Some(format!(
            "the job cache is full at {} bytes, so jobs of {owner} are removed early; see \
             job_cache_max_bytes and the disk",
            self.limit()
        ))
    }

    pub(super) async fn run(self, cluster: Cluster) {
        let (mut peak, mut warning) = (0, WarnOnce::default());
        loop {
            // Use the peak size, so that the limit never falls below what the cache was already
            // allowed to hold.
            peak = self.store.0.bytes().max(peak).min(self.limit());
            self.limit.send_replace(self.store.0.limit(self.setting, peak));
            if self.is_over_limit() {
                let (eviction, cluster) = (self.clone(), cluster.clone());
                if let Err(error) = blocking(move || eviction.evict(&cluster)).await {
                    warning.warn(format!("cannot make room in the job cache: {error:#}"));
                }
                self.problem().into_iter().for_each(|problem| warning.warn(problem));
                self.limit.send_modify(|_| {});
            }
            sleep(if self.is_over_limit() { RETRY_DELAY } else { POLL_INTERVAL }).await;
        }
    }

    /// Evicts down to seven eighths of the limit. The margin keeps passes rare, since each reads
    /// every job's header.
    fn evict(&self, cluster: &Cluster) -> Result<()> {
        let usage = self.store.read(|view| usage(view, cluster))?;
        let excess = self.store.0.bytes().saturating_sub(self.limit() - self.limit() / 8);
        let (jobs, largest) = choose_victims(usage, excess);
        for batch in jobs.chunks(JOBS_PER_COMMIT) {
            let of_keys: Vec<Option<Jid>> =
                self.store.read(|view| batch.iter().map(|jid| view.key_group(*jid)).collect())?;
            let groups = batch.iter().copied().chain(of_keys.into_iter().flatten());
            self.store.write(groups.map(Write::Eviction).collect())?;
        }
        if let Some(owner) = largest.filter(|_| !jobs.is_empty()) {
            self.last.send_replace(Some((Instant::now(), owner)));
        }
        Ok(())
    }
}

fn usage(view: View<'_>, cluster: &Cluster) -> Result<BTreeMap<Owner, Usage>> {
    let (mut owners, now) = (BTreeMap::<_, Usage>::new(), Timestamp::now());
    for (jid, job_state) in view.jobs()? {
        let is_open = job_state.is_open && !relay::has_left_cluster(job_state.origin, cluster);
        let is_open = is_open || (job_state.is_stored_run && job_state.is_running_runner);
        let Some((header, _)) = view.job(jid)?.filter(|_| !is_open) else { continue };
        let is_automatic = job_state.local_run_key.is_some() || header.meta.reaction().is_some();
        let owner = match view.find_part(PartId(jid, 0))? {
            Some(only) if is_automatic && header.targets == 1 => Owner::Minion(only.minion),
            _ => Owner::Operator(header.meta.user, header.call.function),
        };
        let (usage, bytes) = (owners.entry(owner).or_default(), view.bytes(jid)?);
        usage.bytes += bytes;
        if is_automatic || now.since(job_state.updated_at) > GRACE_PERIOD {
            usage.evictable.push_back((jid, bytes));
        }
    }
    Ok(owners)
}

/// Returns the jobs to evict and the largest owner. Stops when the largest owner has nothing
/// evictable, so that smaller owners do not pay for it.
fn choose_victims(mut owners: BTreeMap<Owner, Usage>, excess: u64) -> (Vec<Jid>, Option<Owner>) {
    let mut by_size =
        BinaryHeap::from_iter(owners.iter().map(|(owner, it)| (it.bytes, owner.clone())));
    let largest = by_size.peek().map(|(_, owner)| owner.clone());
    let (mut jobs, mut freed) = (Vec::new(), 0);
    while freed < excess
        && let Some((bytes, owner)) = by_size.pop()
        && let Some((jid, size)) = owners.get_mut(&owner).and_then(|it| it.evictable.pop_front())
    {
        jobs.push(jid);
        freed += size;
        by_size.push((bytes - size, owner));
    }
    (jobs, largest)
}
