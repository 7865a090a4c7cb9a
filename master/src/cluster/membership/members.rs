//! The report of `cluster.members`, and the preparations for adding or removing a member.

use anyhow::{Context, Result, bail, ensure};
use brine_transport::Address;
use brine_wire::peer::cluster::{GetPeerState, MemberInfo, PeerState};
use brine_wire::{MemberId, StoreId};
use serde::Serialize;

use super::view::{DialState, View};
use super::{Cluster, bootstrap, reconciler};

/// The result of `cluster.members`.
#[derive(Debug, Serialize)]
pub(crate) struct MembersReport {
    pub(crate) planned: usize,
    pub(crate) ready: bool,
    pub(crate) leader: Option<MemberId>,
    members: Vec<MemberStatus>,
    /// Whether minions are admitted.
    pub(crate) serving: bool,
    /// Why it is not ready.
    pub(crate) problem: Option<String>,
}

#[derive(Debug, Default, Serialize)]
struct MemberStatus {
    /// Unknown until the peer has answered once.
    id: Option<MemberId>,
    address: Option<String>,
    /// `voter`, `learner` while it catches up, or `planned` before it is a member.
    role: &'static str,
    connected: bool,
    /// Why it is not connected, or how its settings differ.
    problem: Option<String>,
    /// The number of chunks pulled from it since this master started.
    chunks_received: u64,
}

pub(crate) fn report(cluster: &Cluster) -> MembersReport {
    let view = cluster.with_view(View::clone);
    let mut members = match &view.state.member_list {
        Some(member_list) => {
            let nodes = member_list
                .stores_by_member()
                .into_values()
                .map(|store| (store, &member_list.members[&store]));
            nodes.map(|(store, member_info)| member_status(&view, store, member_info)).collect()
        }
        None => planned(&view),
    };
    for member in &mut members {
        let address = member.address.as_ref().and_then(|address| address.parse().ok());
        let count = |address: Address| Some(cluster.links().get(&address)?.chunks_received);
        member.chunks_received = address.and_then(count).unwrap_or(0);
    }
    members.sort_by_key(|member| member.id.as_ref() != Some(&view.member));
    let readiness = readiness(&view);
    MembersReport {
        planned: view.planned(),
        ready: readiness.is_ok(),
        leader: readiness.clone().ok().or_else(|| leader(&view).ok()),
        members,
        serving: view.is_serving(),
        problem: readiness.err(),
    }
}

/// Returns the leader if this master is a caught-up voter in a cluster with a quorum, or else the
/// reason it is not ready.
pub(super) fn readiness(view: &View) -> Result<MemberId, String> {
    if view.state.restart_as.is_some() {
        return Err("this master is about to restart as a new node".into());
    }
    if view.has_replaced_key() && view.member_list().is_some() {
        return Err(
            "the cluster has replaced its master key and refuses a link, so this master was \
                    removed, or its cluster_secret or cluster_id is out of date"
                .into(),
        );
    }
    if view.is_standalone() {
        return Ok(view.member.clone());
    }
    let leader = leader(view)?;
    let is_voter =
        view.member_list().is_some_and(|member_list| member_list.members[&view.store].voter);
    match is_voter && view.state.caught_up {
        true => Ok(leader),
        false => Err("this master is catching up with the others".into()),
    }
}

fn leader(view: &View) -> Result<MemberId, String> {
    let leader = view.leader()?;
    let member_info = view.member_list().and_then(|member_list| member_list.members.get(&leader));
    Ok(member_info.ok_or("the cluster is changing its leader")?.member.clone())
}

fn member_status(view: &View, store: StoreId, member_info: &MemberInfo) -> MemberStatus {
    let last_seen = view.state.masters_by_address.iter().find(|(_, (_, found))| *found == store);
    let linked = view.link_to(store).map(|(address, _)| address.to_string());
    let address =
        linked.unwrap_or_else(|| last_seen.map_or(&member_info.address, |(at, _)| at).clone());
    let problem = match address.parse().ok().and_then(|address| view.links.get(&address)) {
        _ if view.is_reachable(store) => {
            view.link_to(store).and_then(|(_, peer)| view.routing.differences(&peer.state))
        }
        Some(DialState::Linked(other)) if other.member != member_info.member => {
            Some(format!("the master at its address is {}", other.member))
        }
        Some(DialState::Linked(other))
            if other.state.rejoining.as_ref().is_some_and(|it| it.has_data) =>
        {
            Some("it is back with restored data, and rejoins once there is a leader".into())
        }
        Some(DialState::Linked(other)) if other.has_no_data() => {
            Some("it is back with an empty disk, and rejoins once there is a leader".into())
        }
        Some(DialState::Linked(_)) => {
            Some("it answers with another cluster's or fleet's disk".into())
        }
        dial_state => problem(dial_state),
    };
    MemberStatus {
        id: Some(member_info.member.clone()),
        address: Some(address),
        role: if member_info.voter { "voter" } else { "learner" },
        connected: view.is_reachable(store),
        problem,
        ..MemberStatus::default()
    }
}

fn planned(view: &View) -> Vec<MemberStatus> {
    let role = if view.is_standalone() { "voter" } else { "planned" };
    let own = MemberStatus {
        id: Some(view.member.clone()),
        role,
        connected: true,
        ..MemberStatus::default()
    };
    let peers = view.configured_peers.iter().map(|address| {
        let (dial_state, address) = (view.links.get(address), address.to_string());
        MemberStatus {
            id: view.state.masters_by_address.get(&address).map(|(member, _)| member.clone()),
            address: Some(address),
            role,
            connected: matches!(dial_state, Some(DialState::Linked(_))),
            problem: problem(dial_state),
            ..MemberStatus::default()
        }
    });
    let others = peers.filter(|peer| peer.id.as_ref() != Some(&view.member));
    [own].into_iter().chain(others).collect()
}

fn problem(dial_state: Option<&DialState>) -> Option<String> {
    if let Some(DialState::Failed(why)) = dial_state { Some(why.clone()) } else { None }
}

/// Checks that the master at `address` can be added, and bootstraps a cluster if this master is
/// standalone. Returns the learner to propose to Raft.
pub(crate) async fn prepare_add(
    address: &Address,
    cluster: &Cluster,
    encoded_plans: impl Fn() -> Vec<u8>,
) -> Result<(StoreId, MemberInfo)> {
    let auth = cluster.peer_auth()?;
    cluster.wait_for(|view| (!view.is_discovering).then_some(())).await;
    if !cluster.with_view(View::is_standalone) {
        cluster.with_view(View::check_quorum).map_err(anyhow::Error::msg)?;
    }
    let handshake = async {
        let (remote, session) = auth.dial(address).await?.context("it is this master itself")?;
        let who = remote.who;
        let mut peer_state = session.sender.call(GetPeerState::default()).await?;
        if cluster.with_view(View::is_standalone) && !peer_state.unreached.is_empty() {
            // It may have only just started, so give it time to connect to this master.
            let own = &cluster.0.identity.member;
            let _ = tokio::time::timeout(super::link::HEARTBEAT, async {
                while !peer_state.reached.contains_key(own) {
                    peer_state = session.sender.call(GetPeerState::default()).await?;
                }
                anyhow::Ok(())
            })
            .await;
        }
        cluster.with_view(|view| check_new_member(view, &who.member, who.store, &peer_state))?;
        anyhow::Ok((who, peer_state))
    };
    let (who, peer_state) =
        handshake.await.with_context(|| format!("cannot add the master at {address}"))?;
    let bootstrap_if_alone = |view: &View| match peer_state.reached.get(&view.member) {
        _ if !view.is_standalone() => Ok(view.state.clone()),
        Some(at) => Ok(bootstrap::bootstrap_alone(view, at.clone(), |it| {
            reconciler::new_bootstrap(it, cluster, encoded_plans())
        })),
        None => bail!("the cluster_peers of {} must lead to this master", who.member),
    };
    cluster.update_state(bootstrap_if_alone).await?;
    let member_info = MemberInfo { member: who.member, address: address.to_string(), voter: false };
    Ok((who.store, member_info))
}

fn check_new_member(
    view: &View,
    id: &MemberId,
    store: StoreId,
    peer_state: &PeerState,
) -> Result<()> {
    let same_id =
        view.member_list().and_then(|member_list| member_list.stores_by_member().get(id).copied());
    if same_id == Some(store) && (peer_state.member_list.is_some() || !peer_state.has_fleet) {
        return Ok(());
    }
    ensure!(
        peer_state.member_list.is_none() && !peer_state.has_fleet,
        "it has a fleet of its own, or has been in a cluster; empty its data directory first"
    );
    ensure!(
        !view.state.removals.stores.contains(&store),
        "it was removed from this cluster; empty its data directory first"
    );
    let restored = peer_state.rejoining.as_ref().filter(|it| it.has_data);
    let bootstrap_id = view.member_list().map(|member_list| member_list.incarnation.bootstrap_id);
    ensure!(
        restored
            .is_none_or(|it| Some(it.cluster.member_list.incarnation.bootstrap_id) == bootstrap_id),
        "its data was restored from another cluster; empty its data directory first"
    );
    ensure!(
        peer_state.master_key.is_some() || view.key_version().generation == 0,
        "it runs release 0.1.0, which cannot take the master key after a rotation; upgrade it"
    );
    ensure!(
        peer_state.expected_size() > 1 || same_id.is_some(),
        "it is running alone; list the members in its cluster_peers"
    );
    ensure!(
        !same_id.is_some_and(|other| view.is_reachable(other)),
        "a member that is running has its id, {id}; give each its own"
    );
    Ok(())
}

/// Marks a member as leaving until dropped. All members then place chunks as if it were gone, but
/// can still fetch from it.
pub(crate) struct LeavingGuard<'a>(&'a Cluster, StoreId);

impl<'a> LeavingGuard<'a> {
    pub(crate) fn announce(cluster: &'a Cluster, store: StoreId) -> Self {
        cluster.0.view.send_modify(|view| view.removing.push(store));
        Self(cluster, store)
    }
}

impl Drop for LeavingGuard<'_> {
    fn drop(&mut self) {
        self.0.0.view.send_modify(|view| {
            let index = view.removing.iter().position(|store| *store == self.1);
            index.map(|index| view.removing.swap_remove(index));
        });
    }
}
