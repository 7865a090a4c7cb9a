//! The Raft leader's handling of proposals and membership changes.

use std::collections::BTreeSet;

use brine_wire::peer::cluster::MemberInfo;
use brine_wire::peer::messages::KeyRecord;
use brine_wire::{MemberId, StoreId};
use openraft::errors::{ClientWriteError, RaftError};
use openraft::{ChangeMembers, Membership, ReadPolicy};
use serde::{Deserialize, Serialize};

use super::{Node, NodeId, RaftCommand, RaftNode, Types};
use crate::cluster::membership::View;

/// A request from any master to the leader. All are idempotent.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Proposal {
    #[serde(rename = "Enact")]
    Commit(RaftCommand),
    /// Writes nothing, and returns the index for a linearizable read.
    Read,
    Add(StoreId, MemberInfo),
    Remove(MemberId),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Committed {
    /// A state machine that has applied this index reflects everything up to the proposal.
    pub(super) index: u64,
    #[serde(rename = "decided")]
    pub(super) key_records: Vec<KeyRecord>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Rejected {
    /// Retry, possibly with another leader.
    #[serde(rename = "NotNow")]
    Retryable(String),
    #[serde(rename = "Never")]
    Permanent(String),
}

type RaftMembership = Membership<NodeId, Node>;
type MembershipChange = ChangeMembers<NodeId, Node>;

pub(super) async fn handle_proposal(
    raft_node: &RaftNode,
    proposal: Proposal,
) -> Result<Committed, Rejected> {
    let raft = &raft_node.raft;
    // Confirm leadership first. An isolated leader must append nothing, or a rejected proposal
    // could be committed later.
    let read = raft.ensure_linearizable(ReadPolicy::ReadIndex).await;
    let read = read.map_err(|_| Rejected::Retryable("the leader has no quorum".into()))?;
    let written = match proposal {
        Proposal::Read => return Ok(Committed { index: read.index(), key_records: Vec::new() }),
        Proposal::Commit(command) => raft.client_write(command).await,
        Proposal::Add(store, member_info) => {
            raft.change_membership(add(store, &member_info), false).await
        }
        Proposal::Remove(member) => {
            let change = removal(raft_node, &member).await?;
            raft.change_membership(change, false).await
        }
    };
    let written = written.map_err(retryable)?;
    Ok(Committed { index: written.log_id.index, key_records: written.data })
}

/// Makes one membership change towards the goal of exactly one node per member, each a voter.
pub(super) async fn reconcile_members(raft_node: &RaftNode) {
    let members = raft_node.members();
    let Some(change) = raft_node.network.cluster.with_view(|view| next_change(&members, view))
    else {
        return;
    };
    if let Err(error) = raft_node.raft.change_membership(change, false).await {
        tracing::debug!("the members cannot be changed now: {error}");
    }
}

fn next_change(members: &RaftMembership, view: &View) -> Option<MembershipChange> {
    let voters: BTreeSet<_> = members.voter_ids().collect();
    if let [_, goal] = &members.get_joint_config()[..] {
        // The previous leader stopped halfway through a joint-consensus change. Finish it.
        return Some(ChangeMembers::ReplaceAllVoters(goal.clone()));
    }
    for (_, peer) in view.linked() {
        let (id, same_member) = (NodeId(peer.store), nodes_of(members, &peer.member));
        let others = || same_member.iter().copied().filter(|other| *other != id);
        if others().any(|NodeId(other)| view.is_reachable(other)) {
            continue;
        }
        if let Some(stale) = others().find(|other| !voters.contains(other)) {
            return Some(ChangeMembers::RemoveNodes([stale].into()));
        }
        if !same_member.contains(&id)
            && view.member_list().is_some_and(|member_list| peer.can_join(member_list))
            && let Some(lost) = same_member.first()
        {
            let node = members.get_node(lost)?.clone();
            return Some(ChangeMembers::AddNodes([(id, node)].into()));
        }
        if same_member.contains(&id) && !voters.contains(&id) && peer.state.caught_up {
            let goal = voters.difference(&same_member).copied().chain([id]);
            return Some(ChangeMembers::ReplaceAllVoters(goal.collect()));
        }
    }
    None
}

fn add(store: StoreId, member_info: &MemberInfo) -> MembershipChange {
    let node =
        Node { member: member_info.member.to_string(), address: member_info.address.clone() };
    ChangeMembers::AddNodes([(NodeId(store), node)].into())
}

async fn removal(raft_node: &RaftNode, member: &MemberId) -> Result<MembershipChange, Rejected> {
    let (members, cluster) = (raft_node.members(), &raft_node.network.cluster);
    let leaving = nodes_of(&members, member);
    let staying: BTreeSet<_> = members.voter_ids().filter(|id| !leaving.contains(id)).collect();
    let is_reachable =
        |NodeId(store): &&NodeId| cluster.with_view(|view| view.is_reachable(*store));
    let reachable: Vec<_> = staying.iter().filter(is_reachable).collect();
    if reachable.len() * 2 <= staying.len() {
        return Err(Rejected::Permanent(format!(
            "without {member} there would be no quorum: {} of {} voters are reachable",
            reachable.len(),
            staying.len()
        )));
    }
    if leaving.contains(raft_node.raft.node_id()) {
        let _ = raft_node.raft.trigger().transfer_leader(*reachable[0]).await;
        return Err(Rejected::Retryable(format!("{member} is transferring leadership")));
    }
    let learners = members.non_write_voter_ids().filter(|id| leaving.contains(id)).collect();
    Ok(ChangeMembers::Batch(vec![
        ChangeMembers::RemoveNodes(learners),
        ChangeMembers::ReplaceAllVoters(staying),
    ]))
}

fn nodes_of(members: &RaftMembership, member: &MemberId) -> BTreeSet<NodeId> {
    let nodes = members.nodes().filter(|(_, node)| node.member == member.as_str());
    nodes.map(|(id, _)| *id).collect()
}

fn retryable(error: RaftError<Types, ClientWriteError<Types>>) -> Rejected {
    Rejected::Retryable(match error.api_error() {
        Some(ClientWriteError::ChangeMembershipError(_)) => "the members are being changed".into(),
        Some(_) => "the cluster lost its leader meanwhile".into(),
        None => format!("Raft has stopped on the leader: {error}"),
    })
}
