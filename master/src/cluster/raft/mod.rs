//! Raft (through openraft) for the little state that needs consensus: members, keys, plans, and
//! which master runs a reaction.
//!
//! [`RaftHandle`] accepts proposals on any master and forwards them to the leader, where `leader`
//! handles them. A standalone master has no log, and applies them directly.

pub(crate) mod claims;
pub(crate) mod divergence;
#[cfg(test)]
mod golden;
mod leader;
mod messages;
mod network;
mod node;
pub(crate) mod plans;
mod records;
mod state_machine;
mod storage;
mod store;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use brine_runtime::daemon::blocking;
use brine_wire::peer::cluster::RaftCall;
use brine_wire::peer::messages::KeyRecord;
use brine_wire::{StoreId, codec};

use divergence::DivergenceCheck;
pub(crate) use leader::Proposal;
use serde::{Deserialize, Serialize};

use leader::{Committed, Rejected};
use node::RaftNode;
pub(crate) use state_machine::{KeyCas, RaftCommand, StateMachine};

use plans::PlanChange;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout_at};

use super::membership::{Cluster, View};
use messages::Message;
use store::Store;

/// How long a proposal may take. It is longer than an election.
pub(crate) const PROPOSAL_TIMEOUT: Duration = Duration::from_secs(8);

/// How long a proposal waits for an unreachable quorum, in case a link is just coming up.
const QUORUM_TIMEOUT: Duration = Duration::from_millis(1500);

const RETRY_DELAY: Duration = Duration::from_millis(25);

/// The most keys in one command, so that it fits in a message.
pub(crate) const KEYS_PER_COMMAND: usize = 2000;

openraft::declare_raft_types!(
    pub(crate) Types: D = RaftCommand, R = Vec<KeyRecord>, NodeId = NodeId, Node = Node
);

/// A Raft node is identified by its store, because a master that returns with an empty disk has
/// lost its votes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct NodeId(StoreId);

impl std::fmt::Display for NodeId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Node {
    member: String,
    address: String,
}

/// The opened Raft store, before there is a [`Cluster`] to build a [`RaftHandle`] with.
pub(crate) struct RaftStorage {
    store: Store,
    plan_changes: mpsc::UnboundedReceiver<PlanChange>,
}

impl RaftStorage {
    pub(crate) fn open(data: &Path) -> Result<Self> {
        Store::open(data).map(|(store, plan_changes)| Self { store, plan_changes })
    }

    pub(crate) fn has_plans(&self) -> bool {
        self.store.state.borrow().plans.iter().next().is_some()
    }

    /// Whether the stored state belongs to a cluster.
    pub(crate) fn has_cluster(&self) -> bool {
        self.store.state.borrow().incarnation.is_some()
    }

    pub(crate) fn into_handle(
        self,
        cluster: &Cluster,
    ) -> Result<(RaftHandle, mpsc::UnboundedReceiver<PlanChange>)> {
        if cluster.with_view(|view| view.state.rejoining.is_some()) {
            self.store.discard_log()?;
        }
        let (raft_node, divergence) = (watch::Sender::new(None), DivergenceCheck::default());
        let handle =
            RaftHandle { cluster: cluster.clone(), store: self.store, raft_node, divergence };
        Ok((handle, self.plan_changes))
    }
}

#[derive(Clone)]
pub(crate) struct RaftHandle {
    cluster: Cluster,
    store: Store,
    raft_node: watch::Sender<Option<Arc<RaftNode>>>,
    divergence: DivergenceCheck,
}

impl RaftHandle {
    /// Runs this master's Raft node forever, whenever the master is a member.
    pub(crate) async fn run(&self) {
        node::supervise(self).await;
    }

    /// Subscribes to changes of the local state machine.
    pub(crate) fn subscribe(&self) -> watch::Receiver<StateMachine> {
        self.store.state.subscribe()
    }

    /// The leader's periodic update of the membership. Returns false if Raft is not running.
    pub(crate) async fn reconcile_members(&self) -> bool {
        let Some(node) = self.raft_node() else { return false };
        // It waits for a quorum, which may be lost at any moment.
        let _ = tokio::time::timeout(PROPOSAL_TIMEOUT, leader::reconcile_members(&node)).await;
        true
    }

    /// Reads the local state machine, which may be stale.
    pub(crate) fn with_state<T>(&self, f: impl FnOnce(&StateMachine) -> T) -> T {
        f(&self.store.state.borrow())
    }

    /// A linearizable read of the state machine. Fails without a quorum.
    pub(crate) async fn read_linearizable<T>(
        &self,
        f: impl FnOnce(&StateMachine) -> T,
    ) -> Result<T> {
        self.propose(Proposal::Read).await?;
        Ok(self.with_state(f))
    }

    /// Commits key changes. Returns, for each, the record in effect afterwards.
    pub(crate) async fn commit_keys(&self, updates: Vec<KeyCas>) -> Result<Vec<KeyRecord>> {
        if updates.is_empty() || self.cluster.with_view(View::is_standalone) {
            return Ok(updates.into_iter().map(|cas| cas.record).collect());
        }
        self.propose(Proposal::Commit(RaftCommand::CompareAndSwapKeys(updates))).await
    }

    /// Returns once the proposal is committed. For reads, plans and claims, it also waits until the
    /// local state machine has applied it.
    pub(crate) async fn propose(&self, proposal: Proposal) -> Result<Vec<KeyRecord>> {
        if self.cluster.with_view(View::is_standalone) {
            return self.apply_standalone(proposal).await;
        }
        let (began, mut may_be_written) = (Instant::now(), false);
        let why = loop {
            let why = match self.cluster.with_view(View::check_quorum) {
                Err(why) if began.elapsed() > QUORUM_TIMEOUT => break why,
                Err(why) => why,
                Ok(()) => {
                    match timeout_at(began + PROPOSAL_TIMEOUT, self.try_once(&proposal)).await {
                        Ok(Ok(key_records)) => return Ok(key_records),
                        Ok(Err(ProposalError::Rejected(Rejected::Permanent(why)))) => bail!(why),
                        Ok(Err(ProposalError::Rejected(Rejected::Retryable(why)))) => why,
                        Ok(Err(ProposalError::Unanswered(error))) => {
                            may_be_written = true;
                            format!("the leader is unreachable: {error:#}")
                        }
                        Err(_) => {
                            may_be_written = true;
                            "no quorum answered in time".to_owned()
                        }
                    }
                }
            };
            if began.elapsed() + RETRY_DELAY >= PROPOSAL_TIMEOUT {
                break why;
            }
            sleep(RETRY_DELAY).await;
        };
        match may_be_written && !matches!(proposal, Proposal::Read) {
            true => bail!("{why}; the change may yet take effect"),
            false => bail!(why),
        }
    }

    /// Handles a Raft message from a peer.
    pub(crate) async fn handle_message(&self, call: RaftCall) -> Result<Vec<u8>> {
        let raft_node = self.raft_node().context("Raft is not running on this master")?;
        ensure!(
            call.incarnation == raft_node.network.incarnation,
            "this master is in another incarnation of the cluster"
        );
        network::handle_message(&raft_node, &call.body).await
    }

    /// Encodes the plans, as a bootstrap record carries them.
    pub(crate) fn encoded_plans(&self) -> Vec<u8> {
        self.with_state(|state| codec::encode(&state.plans))
    }

    async fn try_once(&self, proposal: &Proposal) -> Result<Vec<KeyRecord>, ProposalError> {
        let retryable = |why| ProposalError::Rejected(Rejected::Retryable(why));
        let leader = self.cluster.with_view(View::leader).map_err(retryable)?;
        let raft_node = self.raft_node().ok_or_else(|| retryable("Raft is not running".into()))?;
        let result: Result<Committed, Rejected> = match NodeId(leader) == *raft_node.raft.node_id()
        {
            true => leader::handle_proposal(&raft_node, proposal.clone()).await,
            false => {
                let message = Message::Propose(proposal.clone());
                let reply = raft_node.network.call(leader, &message, network::RPC_TIMEOUT).await;
                reply.map_err(ProposalError::Unanswered)?
            }
        };
        let Committed { index, key_records } = result.map_err(ProposalError::Rejected)?;
        // Do not wait for other proposals: a member that is removed receives no more of the log.
        if matches!(
            proposal,
            Proposal::Read | Proposal::Commit(RaftCommand::Plan(_) | RaftCommand::Claim(_))
        ) {
            raft_node.wait_applied(index).await.map_err(ProposalError::Unanswered)?;
        }
        Ok(key_records)
    }

    async fn apply_standalone(&self, proposal: Proposal) -> Result<Vec<KeyRecord>> {
        let store = self.store.clone();
        match proposal {
            Proposal::Read => Ok(Vec::new()),
            Proposal::Commit(command) => {
                Ok(blocking(move || store.commit(vec![command], None, |_| Ok(()))).await?.concat())
            }
            Proposal::Add(..) | Proposal::Remove(_) => Err(anyhow!("this master has no cluster")),
        }
    }

    fn raft_node(&self) -> Option<Arc<RaftNode>> {
        self.raft_node.borrow().clone()
    }
}

enum ProposalError {
    Rejected(Rejected),
    Unanswered(anyhow::Error),
}
