//! Starts at most one job for a client's idempotency key.
//!
//! A key is a group in the job cache, which is written in the same transaction as its job, and
//! leaves the cache with it. In a cluster, a member first stores a claim, then reads every member's,
//! and withdraws its own if it finds another. So of two that try at once, at least one withdraws,
//! with no need for a quorum.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use brine_runtime::cli::UsageError;
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::blocking;
use brine_runtime::ipc::{NotFound, ReplySink, Unavailable};
use brine_wire::minion::jobs::Jid;
use brine_wire::{StoreId, codec};
use serde::{Deserialize, Serialize};

use super::dispatcher::REPLICATION_TIMEOUT;
use super::plan::Plan;
use super::store::{Write, group};
use super::{Jobs, Progress};
use crate::cluster::banks::{Copies, Pin};

/// How long a request waits for another member that has claimed its key.
const WAIT_TIMEOUT: Duration = Duration::from_secs(10);

/// A reachable member that has started no job this long after its claim never will.
const CLAIM_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy)]
pub(crate) struct IdempotencyKey {
    name: [u8; 32],
    /// A hash of the request, so that a key which is used for another is refused.
    request: u64,
}

#[derive(Serialize, Deserialize)]
enum KeyRow {
    Claimed { member: StoreId, at: Timestamp },
    Withdrawn,
    Started { jid: Jid, request: u64 },
}

pub(super) enum Submission {
    New((Jid, Pin)),
    Earlier(Jid),
}

enum KeyState {
    Free,
    ClaimedByPeer,
    Started(Jid),
}

impl IdempotencyKey {
    /// Each account has its own keys.
    pub(crate) fn new(account: &str, key: &str, request: &[u8]) -> Self {
        let name = *blake3::hash(&codec::encode(&(account, key))).as_bytes();
        Self { name, request: first_bits(blake3::hash(request).as_bytes()) }
    }

    /// The writes that tie the key to its job.
    pub(super) fn started(self, jid: Jid) -> [Write; 2] {
        let row = codec::encode(&KeyRow::Started { jid, request: self.request });
        [
            Write::Idempotency(self.group(), self.name.into(), row),
            Write::KeyGroup(jid, self.group()),
        ]
    }

    /// Every release reads a group's name as a jid. This one is from before 2006, so no job has it.
    fn group(self) -> Jid {
        Jid(first_bits(&self.name) >> 14)
    }
}

impl Jobs {
    /// The job that the key has started, if any.
    pub(super) async fn started_with(&self, key: IdempotencyKey) -> Result<Option<Jid>> {
        Ok(match self.key_state(key).await? {
            KeyState::Started(jid) => Some(jid),
            KeyState::Free | KeyState::ClaimedByPeer => None,
        })
    }

    /// Like [`submit`](Self::submit), unless the plan's key has started a job meanwhile.
    pub(super) async fn submit_once(&self, plan: Plan) -> Result<Submission> {
        let Some(key) = plan.idempotency else {
            return self.submit(plan).await.map(Submission::New);
        };
        let jobs = self.clone();
        // The lock must be held until the job is stored, even if the client leaves and tries again.
        let task = tokio::spawn(async move {
            let _lock = jobs.key_locks.acquire(key.name).await;
            if let Some(jid) = jobs.claim_key(key).await? {
                return Ok(Submission::Earlier(jid));
            }
            let submitted = jobs.submit(plan).await;
            if submitted.is_err() && jobs.has_peers() {
                // A claim that cannot be withdrawn expires.
                let _ = jobs.write_claim(key, &KeyRow::Withdrawn).await;
            }
            submitted.map(Submission::New)
        });
        task.await?
    }

    /// Answers a repeated request with the job that the first one started.
    pub(super) async fn repeat_start(&self, jid: Jid, sink: &ReplySink) -> Result<()> {
        let gone = format!("this idempotency key has started job {jid}, which has left the cache");
        let (_pin, header, _) = self.find(jid).await?.ok_or(NotFound(gone))?;
        sink.warn(format!("this idempotency key has already started job {jid}")).await?;
        sink.send(Progress::Started(jid, header.into())).await
    }

    fn has_peers(&self) -> bool {
        self.cluster.with_view(|view| !view.others().is_empty())
    }

    /// Returns the job that the key has started, or else `None` once this member may start it.
    async fn claim_key(&self, key: IdempotencyKey) -> Result<Option<Jid>> {
        let began = Instant::now();
        loop {
            let mut state = self.key_state(key).await?;
            if self.has_peers() && matches!(state, KeyState::Free) {
                let claim = KeyRow::Claimed { member: self.store_id, at: Timestamp::now() };
                self.write_claim(key, &claim).await?;
                let after_claim = self.key_state(key).await;
                if !matches!(after_claim, Ok(KeyState::Free)) {
                    self.write_claim(key, &KeyRow::Withdrawn).await?;
                }
                state = after_claim?;
            }
            match state {
                KeyState::Free => return Ok(None),
                KeyState::Started(jid) => return Ok(Some(jid)),
                KeyState::ClaimedByPeer if began.elapsed() > WAIT_TIMEOUT => bail!(Unavailable(
                    "another member has this idempotency key, and has not said whether it started \
                     the job; try again once that member is reachable"
                        .into()
                )),
                KeyState::ClaimedByPeer => {
                    tokio::time::sleep(Duration::from_millis(fastrand::u64(10..200))).await;
                }
            }
        }
    }

    async fn write_claim(&self, key: IdempotencyKey, row: &KeyRow) -> Result<()> {
        let name = [&key.name[..], &codec::encode(&self.store_id)].concat();
        let (store, write) =
            (self.store.clone(), Write::Idempotency(key.group(), name, codec::encode(row)));
        let receipt = blocking(move || store.write(vec![write])).await?;
        self.store.0.wait_replicated(&receipt, Copies::All, REPLICATION_TIMEOUT).await;
        Ok(())
    }

    async fn key_state(&self, key: IdempotencyKey) -> Result<KeyState> {
        let _pin = self.store.0.fetch_group(&group(key.group())).await?;
        let store = self.store.clone();
        let read = move || store.read(|view| view.idempotency_rows(key.group(), &key.name));
        let mut state = KeyState::Free;
        for row in blocking(read).await? {
            match codec::decode(&row)? {
                KeyRow::Started { jid, request } if request == key.request => {
                    return Ok(KeyState::Started(jid));
                }
                KeyRow::Started { jid, .. } => bail!(UsageError(format!(
                    "this idempotency key has started job {jid}, whose request was different"
                ))),
                KeyRow::Claimed { member, at } if member != self.store_id => {
                    let is_reachable = self.cluster.with_view(|view| view.is_reachable(member));
                    if !is_reachable || Timestamp::now().since(at) < CLAIM_LIFETIME {
                        state = KeyState::ClaimedByPeer;
                    }
                }
                KeyRow::Claimed { .. } | KeyRow::Withdrawn => {}
            }
        }
        Ok(state)
    }
}

fn first_bits(hash: &[u8; 32]) -> u64 {
    u64::from_be_bytes(std::array::from_fn(|index| hash[index]))
}
