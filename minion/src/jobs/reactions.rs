//! Runs a reaction at most once per target, and stores its return for every master that asks.
//!
//! A [`ReactionGuard`] gives exclusive access to one reaction. So a stored key without a return
//! means that an earlier run was interrupted.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::{WarnOnce, blocking};
use brine_runtime::locked::Locked;
use brine_wire::minion::jobs::Part;
use brine_wire::minion::reactions::ReactionKey;
use tokio::sync::{OwnedMutexGuard, mpsc, oneshot};

use super::reaction_store::{LIMITS, ReactionStatus, ReactionStore, RunOutcome, StoreOp};
use super::unwritten_keys::UnwrittenKeys;

/// The most requests that share one fsync. Further requests wait for channel capacity.
const MAX_GROUP_COMMIT: usize = 1024;

/// The most bytes of returns stored for one part.
const MAX_PART_BYTES: usize = 16 << 20;

type Request = (StoreOp, oneshot::Sender<Result<Vec<ReactionStatus>>>);

#[derive(Clone)]
pub(super) struct Reactions {
    locks: Arc<Mutex<HashMap<ReactionKey, Weak<tokio::sync::Mutex<()>>>>>,
    store: mpsc::Sender<Request>,
    unwritten: Arc<Mutex<UnwrittenKeys>>,
}

/// Exclusive access to one reaction on the targets of one resource type.
pub(super) struct ReactionGuard {
    reactions: Reactions,
    scope: ReactionKey,
    /// One key per target, by index.
    keys: Vec<ReactionKey>,
    outcomes: Vec<(ReactionKey, RunOutcome)>,
    bytes: usize,
    guard: OwnedMutexGuard<()>,
}

impl Reactions {
    /// Starts the store's task. The file is not opened until the first reaction. `installed_at` is
    /// when the minion's key was created, since the Unix epoch.
    pub(super) fn start(path: PathBuf, installed_at: Duration) -> Self {
        let (store, requests) = mpsc::channel(MAX_GROUP_COMMIT);
        tokio::spawn(run_store(
            ReactionStore::new(path, LIMITS).ignore_before_install(installed_at),
            requests,
        ));
        let unwritten = UnwrittenKeys::new(Duration::from_micros(Timestamp::now().0));
        Self { locks: Arc::default(), store, unwritten: Arc::new(Mutex::new(unwritten)) }
    }

    /// Locks the reaction, waiting while another master's job is running it.
    pub(super) async fn lock(&self, key: ReactionKey, part: &Part) -> ReactionGuard {
        let scope = key.derive(part.rtype.as_str());
        let lock = {
            let mut locks = self.locks.locked();
            let lock = locks.get(&scope).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(scope, Arc::downgrade(&lock));
            lock
        };
        ReactionGuard {
            reactions: self.clone(),
            scope,
            guard: lock.lock_owned().await,
            keys: part.ids.lines().map(|id| scope.derive(id)).collect(),
            outcomes: Vec::new(),
            bytes: 0,
        }
    }

    async fn apply(&self, op: StoreOp) -> Result<Vec<ReactionStatus>> {
        let (reply, answer) = oneshot::channel();
        let _ = self.store.send((op, reply)).await;
        answer.await.context("the minion is stopping")?
    }
}

impl ReactionGuard {
    /// Returns each target's status. The keys of new targets are on disk when this returns.
    pub(super) async fn begin(&self) -> Result<Vec<ReactionStatus>> {
        self.reactions.apply(StoreOp::Begin(self.keys.clone())).await
    }

    /// Like [`begin`](Self::begin), but keeps in memory the keys that cannot be written.
    pub(super) async fn begin_despite_disk(&self) -> Vec<ReactionStatus> {
        let mut stored = self.begin().await.unwrap_or_default().into_iter();
        let mut unwritten = self.reactions.unwritten.locked();
        self.keys.iter().map(|key| unwritten.begin(*key, stored.next())).collect()
    }

    /// Records the return of a new target.
    pub(super) fn record_return(&mut self, index: u32, retcode: i32, json: &[u8]) {
        let json = (self.bytes + json.len() <= MAX_PART_BYTES).then(|| json.to_vec());
        self.bytes += json.as_ref().map_or(0, Vec::len);
        self.outcomes.push((self.keys[index as usize], RunOutcome::Returned(retcode, json)));
    }

    /// Records that a new target does not support the function.
    pub(super) fn record_unsupported(&mut self, index: u32) {
        self.outcomes.push((self.keys[index as usize], RunOutcome::NotRun));
    }

    /// Stores the recorded outcomes and releases the lock.
    pub(super) async fn end(self) {
        let Self { reactions, scope, outcomes, guard, .. } = self;
        for (key, outcome) in &outcomes {
            reactions.unwritten.locked().end(*key, outcome);
        }
        if !outcomes.is_empty() {
            // The store's task logs any failure. Later jobs then report that the outcome is
            // unknown.
            let _ = reactions.apply(StoreOp::End(outcomes)).await;
        }
        let mut locks = reactions.locks.locked();
        drop(guard);
        if locks.get(&scope).is_some_and(|lock| lock.strong_count() == 0) {
            locks.remove(&scope);
        }
    }
}

/// Applies requests with group commit: all that arrive during one fsync share the next.
async fn run_store(mut store: ReactionStore, mut requests: mpsc::Receiver<Request>) {
    let (mut group, mut warn_once) = (Vec::new(), WarnOnce::default());
    while requests.recv_many(&mut group, MAX_GROUP_COMMIT).await > 0 {
        let (ops, replies): (Vec<_>, Vec<_>) = group.drain(..).unzip();
        let outcome;
        (outcome, store) = blocking(move || (store.apply(ops, Timestamp::now()), store)).await;
        match outcome {
            Ok(answers) => {
                warn_once.clear();
                replies.into_iter().zip(answers).for_each(|(to, it)| drop(to.send(Ok(it))));
            }
            Err(error) => {
                warn_once.warn(format!("no reaction can run: {error:#}"));
                replies.into_iter().for_each(|to| drop(to.send(Err(anyhow!("{error:#}")))));
            }
        }
    }
}
