//! Runs openraft from when this master becomes a member until it leaves the cluster, a new era
//! begins, or the disk fails.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use brine_runtime::daemon::WarnOnce;
use brine_runtime::locked::Locked;
use brine_wire::peer::cluster::{Bootstrap, Incarnation, MemberInfo, MemberList};
use openraft::async_runtime::WatchReceiver;
use openraft::type_config::alias::{LogIdOf, StoredMembershipOf, VoteOf};
use openraft::{Config, Membership, Raft};

use super::network::Network;
use super::store::Store;
use super::{Node, NodeId, RaftHandle, Types};
use crate::cluster::membership::View;

/// Far above openraft's defaults, so that a busy disk or a large message does not trigger an
/// election.
const HEARTBEAT_MS: u64 = 250;
const ELECTION_MS: std::ops::Range<u64> = 1000..1600;

/// Initial members try to start the first election this far apart. It is also the delay before Raft
/// restarts after an error.
const STAGGER: Duration = Duration::from_secs(1);

pub(super) struct RaftNode {
    pub(super) raft: Raft<Types, Store>,
    pub(super) network: Network,
    /// The parts of a snapshot received so far.
    pub(super) snapshot_buffer: tokio::sync::Mutex<Vec<u8>>,
    store: Store,
    /// The vote of a leader whose log conflicts with ours. Leaders are refused until a newer one
    /// appears.
    conflicting_vote: Mutex<Option<VoteOf<Types>>>,
}

impl RaftNode {
    /// The latest membership in this master's log.
    pub(super) fn members(&self) -> Membership<NodeId, Node> {
        self.raft.server_metrics().borrow_watched().membership_config.membership().clone()
    }

    /// Refuses a leader whose log is missing entries that this master has applied, which would make
    /// openraft panic. Such a leader was elected with the vote of a rolled-back member.
    pub(super) fn check_leader(
        &self,
        vote: &VoteOf<Types>,
        mut entries: impl Iterator<Item = LogIdOf<Types>>,
    ) -> Result<()> {
        // Read `applied` before the vote, so that a leader that was just deposed is not blamed.
        let Some(applied) = self.store.state.borrow().applied else { return Ok(()) };
        let is_current = vote.leader_id >= applied.leader_id
            && *vote >= self.raft.server_metrics().borrow_watched().vote;
        let mut conflicting_vote = self.conflicting_vote.locked();
        conflicting_vote.take_if(|earlier| is_current && vote.leader_id > earlier.leader_id);
        // Within one log, ids and indexes have the same order.
        if is_current && entries.any(|id| id.cmp(&applied) != id.index.cmp(&applied.index)) {
            conflicting_vote.get_or_insert(*vote);
        }
        ensure!(
            conflicting_vote.is_none(),
            "this master has applied entries that the leader does not have"
        );
        Ok(())
    }

    /// The current vote. The one in the metrics may be older.
    pub(super) async fn vote(&self) -> Result<VoteOf<Types>> {
        Ok(self.raft.with_raft_state(|state| *state.vote_ref()).await?)
    }

    pub(super) fn has_log_conflict(&self) -> bool {
        self.conflicting_vote.locked().is_some()
    }

    pub(super) async fn wait_applied(&self, index: u64) -> Result<()> {
        self.raft.wait(None).applied_index_at_least(Some(index), "a proposal").await?;
        Ok(())
    }
}

/// Runs a Raft node whenever this master is a member, and restarts it after a failure.
pub(crate) async fn supervise(handle: &RaftHandle) {
    let (cluster, mut warning) = (&handle.cluster, WarnOnce::default());
    let bootstrap = |view: &View| view.member_list().and(view.state.bootstrap.clone());
    loop {
        let current = cluster.wait_for(bootstrap).await;
        let outcome = tokio::select! {
            ended = run_node(handle, &current) => ended,
            () = cluster.wait_for(|view| (bootstrap(view).as_ref() != Some(&current)).then_some(())) => Ok(()),
        };
        if let Some(raft_node) = handle.raft_node.send_replace(None) {
            let _ = raft_node.raft.shutdown().await;
        }
        cluster.set_raft_state(None, None);
        if let Err(error) = outcome {
            warning.warn(format!("Raft has stopped, and will restart: {error:#}"));
            tokio::time::sleep(STAGGER).await;
        }
    }
}

async fn run_node(handle: &RaftHandle, bootstrap: &Bootstrap) -> Result<()> {
    let (cluster, store, initial) = (&handle.cluster, &handle.store, bootstrap.clone());
    store.run_blocking(move |store| store.init_from(&initial)).await?;
    let (local, incarnation) =
        (cluster.with_view(|view| view.store), bootstrap.initial_members.incarnation);
    let network = Network { cluster: cluster.clone(), incarnation };
    let raft = Raft::new(NodeId(local), config()?, network.clone(), store.clone(), store.clone());
    let (raft, (snapshot_buffer, conflicting_vote)) = (raft.await?, Default::default());
    let raft_node = Arc::new(RaftNode {
        raft,
        network,
        snapshot_buffer,
        store: store.clone(),
        conflicting_vote,
    });
    handle.raft_node.send_replace(Some(raft_node.clone()));

    let mut metrics = raft_node.raft.server_metrics();
    let report = async {
        loop {
            let now = metrics.borrow_watched().clone();
            let elected = now.current_leader.map(|NodeId(store)| store);
            cluster.set_raft_state(
                member_list(incarnation, &now.committed_membership_config),
                elected,
            );
            if metrics.changed().await.is_err() {
                raft_node.raft.metrics().borrow_watched().running_state.clone()?;
                bail!("openraft has ended");
            }
        }
    };
    tokio::join!(report, initialize(&raft_node, &bootstrap.initial_members)).0
}

/// Initializes an empty log with the initial members. The master that does so starts the first
/// election.
async fn initialize(raft_node: &RaftNode, initial_members: &MemberList) {
    let local = raft_node.raft.node_id().0;
    let Some(position) = initial_members.members.keys().position(|&store| store == local) else {
        return;
    };
    tokio::time::sleep(STAGGER * position as u32).await;
    // Wait for the others to adopt the bootstrap record, because a lost vote request is not resent.
    let cluster = &raft_node.network.cluster;
    let all_linked = cluster.wait_for(|view| {
        initial_members
            .members
            .keys()
            .all(|&store| store == local || view.is_active_peer(store))
            .then_some(())
    });
    let _ = tokio::time::timeout(STAGGER, all_linked).await;
    let nodes = initial_members.members.iter().map(|(store, member_info)| {
        (
            NodeId(*store),
            Node { member: member_info.member.to_string(), address: member_info.address.clone() },
        )
    });
    // This fails if the log is already initialized, which is fine.
    let _ = raft_node.raft.initialize(BTreeMap::from_iter(nodes)).await;
}

fn config() -> Result<Arc<Config>> {
    let config = Config {
        heartbeat_interval: HEARTBEAT_MS,
        election_timeout_min: ELECTION_MS.start,
        election_timeout_max: ELECTION_MS.end,
        install_snapshot_timeout: 60_000,
        backoff: Some("50ms 100ms ...250ms".into()),
        enable_pre_vote: Some(true),
        // A member restored from an older image must not crash the leader.
        allow_log_reversion: Some(true),
        // A former leader would start an election as soon as it restarts, without a pre-vote, and
        // could depose its successor.
        enable_leader_restore: Some(false),
        ..Config::default()
    };
    Ok(Arc::new(config.validate()?))
}

fn member_list(incarnation: Incarnation, stored: &StoredMembershipOf<Types>) -> Option<MemberList> {
    let voters: Vec<_> = stored.voter_ids().collect();
    let nodes = stored.nodes().map(|(id, Node { member, address })| {
        let (member, address) = (member.parse().ok()?, address.clone());
        Some((id.0, MemberInfo { member, address, voter: voters.contains(id) }))
    });
    Some(MemberList {
        incarnation,
        index: stored.log_id().as_ref()?.index,
        members: nodes.collect::<Option<_>>()?,
    })
}
