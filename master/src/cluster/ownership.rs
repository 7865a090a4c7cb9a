//! Fenced ownership of work that one member drives and another can take over, such as a batch or a
//! run.
//!
//! The work's own record names its [`Owner`]. Its creator has term 0, which costs no write. Each
//! later term is a Raft claim, which one member wins. An owner replicates what it is about to do,
//! [confirms](Ownership::confirm) its term, and only then acts. A successor claims its term, and
//! only then reads the record. So the successor knows of everything that was done.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::WarnOnce;
use brine_wire::minion::jobs::Jid;
use brine_wire::minion::reactions::ReactionKey;
use brine_wire::{InstanceId, StoreId};
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::membership::{Cluster, View};
use super::raft::claims::{Claim, ClaimCommand, Claims, TAKEOVER};
use super::raft::{Proposal, RaftCommand, RaftHandle};

const CONFIRM_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a member has to come back before its work is taken over.
const GRACE: Duration = Duration::from_secs(2);

const RETRY_DELAY: Duration = Duration::from_secs(1);

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Owner {
    pub(crate) store: StoreId,
    pub(crate) term: u32,
}

#[derive(Clone)]
pub(crate) struct Ownership {
    store: StoreId,
    cluster: Cluster,
    raft: RaftHandle,
}

impl Ownership {
    pub(crate) fn new(cluster: &Cluster, raft: &RaftHandle) -> Self {
        let store = cluster.with_view(|view| view.store);
        Self { store, cluster: cluster.clone(), raft: raft.clone() }
    }

    /// The owner of work that this member creates.
    pub(crate) fn first(&self) -> Owner {
        Owner { store: self.store, term: 0 }
    }

    pub(crate) fn is_local(&self, owner: Owner) -> bool {
        owner.store == self.store
    }

    /// Whether the cluster has a quorum, and is large enough to have one without this member.
    pub(crate) fn has_successors(&self) -> bool {
        self.cluster.with_view(|view| view.others().len() >= 2 && view.check_quorum().is_ok())
    }

    /// Whether the term is still the latest. Fails without a quorum.
    pub(crate) async fn confirm(&self, jid: Jid, owner: Owner) -> Result<bool> {
        self.catch_up().await?;
        Ok(!self.is_superseded(jid, owner))
    }

    /// Waits until [`is_superseded`](Self::is_superseded) knows every term that was claimed before
    /// this call.
    pub(crate) async fn catch_up(&self) -> Result<()> {
        let read = timeout(CONFIRM_TIMEOUT, self.raft.read_linearizable(|_| ()));
        read.await.context("no quorum answered in time")?
    }

    /// Whether this member knows of a later term.
    pub(crate) fn is_superseded(&self, jid: Jid, owner: Owner) -> bool {
        self.raft.with_state(|state| is_claimed(&state.claims, jid, owner.term + 1))
    }

    /// Whether nobody drives the work: its owner is gone, or a successor failed before it recorded
    /// itself.
    pub(crate) fn is_abandoned(&self, jid: Jid, recorded: Owner) -> bool {
        let is_present = self.is_local(recorded)
            || self.cluster.with_view(|view| view.is_active_peer(recorded.store));
        !is_present || self.is_superseded(jid, recorded)
    }

    /// Claims the next term. The caller must then read the work's record again, and record the new
    /// owner.
    pub(crate) async fn take_over(&self, jid: Jid, recorded: Owner) -> Result<Owner> {
        self.catch_up().await?;
        let (term, key) = self.raft.with_state(|state| {
            let mut term = recorded.term + 1;
            while is_claimed(&state.claims, jid, term) {
                term += 1;
            }
            (term, key_of(&state.claims, jid, term))
        });
        let instance = InstanceId::new(Timestamp::now().0);
        let claim = Claim {
            member: self.cluster.with_view(|view| view.member.clone()),
            store: self.store,
            instance,
            file: String::new(),
            function: TAKEOVER.into(),
            event: jid.to_string(),
        };
        self.commit(ClaimCommand::Claim(vec![(key, claim)])).await?;
        let winner = self.raft.with_state(|it| it.claims.head.open.get(&key).map(|it| it.instance));
        ensure!(winner == Some(instance), "another member has taken over {jid}");
        self.commit(ClaimCommand::Finish(key)).await?;
        Ok(Owner { store: self.store, term })
    }

    /// Calls `scan` whenever work may have been abandoned, and again while it fails. It does so on
    /// the leader, so that two members that cannot reach each other do not take turns.
    pub(crate) async fn watch(&self, scan: impl Fn() -> BoxFuture<'static, Result<()>>) {
        let mut last = None;
        loop {
            let changed = |view: &View| Some(peers_if_responsible(view)).filter(|now| *now != last);
            let peers = self.cluster.wait_for(changed).await;
            last = peers;
            let (mut delay, mut warning) = (GRACE, WarnOnce::default());
            while self.cluster.with_view(peers_if_responsible).is_some() {
                sleep(std::mem::replace(&mut delay, RETRY_DELAY)).await;
                if self.cluster.with_view(peers_if_responsible).is_none() {
                    last = None;
                } else if let Err(error) = scan().await {
                    warning.warn(format!("cannot take over another member's work: {error:#}"));
                    continue;
                }
                break;
            }
        }
    }

    async fn commit(&self, command: ClaimCommand) -> Result<()> {
        self.raft.propose(Proposal::Commit(RaftCommand::Claim(command))).await.map(drop)
    }
}

/// The reachable peers, if it is for this member to take work over. A leader of release 0.1.0 leaves
/// that to the others.
fn peers_if_responsible(view: &View) -> Option<Vec<StoreId>> {
    let leader = view.leader().ok()?;
    let peers = view.others().into_iter().map(|(_, store)| store);
    (leader == view.store || view.runs_v0_1(leader))
        .then(|| peers.filter(|store| view.is_active_peer(*store)).collect())
}

fn is_claimed(claims: &Claims, jid: Jid, term: u32) -> bool {
    claims.keys.contains(&key_of(claims, jid, term))
}

/// A key starts with a time, and the oldest keys can no longer be claimed. So the time is that of
/// the jid, plus as many days as it takes.
fn key_of(claims: &Claims, jid: Jid, term: u32) -> ReactionKey {
    let mut time = Duration::from_micros(jid.0);
    loop {
        let key = ReactionKey::first_at(time).derive(format!("term {term} of {jid}"));
        if !claims.is_forgotten(key) {
            return key;
        }
        time += DAY;
    }
}
