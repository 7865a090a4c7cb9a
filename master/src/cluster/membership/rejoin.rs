//! Turns a master into a new node of a cluster, with a new store id and no Raft vote or log.
//!
//! A member does this when its data was restored or rolled back, and keeps that data. A master that
//! finds an older cluster with its `cluster_id` does it too, and keeps only its events and jobs.
//! Every component gets the store id at startup, so a running master records the decision and
//! restarts.

use std::path::Path;

use anyhow::{Context, Result};
use brine_runtime::storage::remove;
use brine_wire::peer::cluster::{ClusterInfo, Rejoining};
use brine_wire::types::rotation::Keyring;
use brine_wire::{MemberId, StoreId};

use super::view::{ClusterState, View};
use super::{Cluster, PEER_KEY_FILE, STATE, STATE_FILE};
use crate::data_dir::{KEYS, MINE, STORE_ID, TOKENS, stamp, store_id};

/// The files deleted before joining an older cluster. Without the first two, the directory counts
/// as new. The others hold the younger cluster's decisions and data that depends on the keys it
/// accepted. The registry drops its inventories by itself.
const DISCARDED_FILES: [&str; 7] =
    [stamp::FILE, STORE_ID, KEYS, "consensus.redb", MINE, "banks/pillar.redb", TOKENS];

/// Deletes the younger cluster's data if this master is about to join an older one. Runs before any
/// database is opened, and is repeated after a crash until [`prepare_start`] has completed.
pub(crate) fn delete_discarded_data(data: &Path) -> Result<()> {
    let state: ClusterState = STATE.load(&data.join(STATE_FILE))?.unwrap_or_default();
    if state.restart_as.is_some_and(|it| !it.has_data) {
        DISCARDED_FILES.iter().try_for_each(|name| remove(&data.join(name)))?;
    }
    Ok(())
}

/// Carries out a pending rejoin. Runs before the store id is read, and is safe to repeat after a
/// crash at any point.
pub(crate) fn prepare_start(data: &Path, member: &MemberId, is_restored: bool) -> Result<()> {
    let file = data.join(STATE_FILE);
    let mut state: ClusterState = STATE.load(&file)?.unwrap_or_default();
    if is_restored {
        // If the backup predates this master's peers, the new peer key is how they detect the
        // restore.
        remove(&data.join(PEER_KEY_FILE))?;
        if state.restart_as.is_none()
            && let Some(store) = store_id::read(data)?
            && let Some(rejoining) = after_restore(&state, store, member)
        {
            state.restart_as = Some(rejoining);
            STATE.save(&file, &state)?;
        }
    }
    let Some(rejoining) = state.restart_as.take() else { return Ok(()) };
    store_id::renew(data)?;
    remove(&data.join(PEER_KEY_FILE))?;
    if rejoining.has_data {
        state.bootstrap.take_if(|_| !state.caught_up && state.rejoining.is_none());
    } else {
        let ClusterState { earlier_keys, has_served_alone, .. } = state;
        state = ClusterState { earlier_keys, has_served_alone, ..ClusterState::default() };
    }
    tracing::warn!("this master joins its cluster as a new node");
    let state =
        ClusterState { member_list: None, caught_up: false, rejoining: Some(rejoining), ..state };
    STATE.save(&file, &state)
}

/// Returns `None` if no other master depends on this one. Data under the wrong `id` is refused
/// later.
fn after_restore(state: &ClusterState, store: StoreId, member: &MemberId) -> Option<Rejoining> {
    state.rejoining.clone().or_else(|| {
        let cluster = state.cluster()?;
        let is_own = cluster.member_list.members.get(&store)?.member == *member;
        (is_own && cluster.member_list.members.len() > 1).then(|| with_data(cluster))
    })
}

/// Decides from the peers' state whether this master must become a new node, and why.
pub(super) fn rejoin_needed(view: &View) -> Option<(Rejoining, String)> {
    if view.state.restart_as.is_some() || view.state.rejoining.is_some() {
        return None;
    }
    let own =
        view.state.member_list.as_ref().map(|member_list| member_list.incarnation.bootstrap_id);
    let is_rolled_back = view.linked().find_map(|(_, peer)| {
        let cluster = peer.cluster()?;
        let bootstrap_id = cluster.member_list.incarnation.bootstrap_id;
        let is_unknown = peer.state.is_caller_unknown && own.is_none_or(|own| own == bootstrap_id);
        is_unknown.then_some(cluster)
    });
    let has_forgotten = || {
        let is_own =
            |it: &ClusterInfo| it.member_list.incarnation.bootstrap_id.was_generated_by(view.store);
        other_clusters(view).find(is_own).filter(|_| own.is_none() && view.has_fleet)
    };
    if let Some(cluster) = is_rolled_back.or_else(has_forgotten) {
        return Some((with_data(cluster), "its data is older than what its peers last saw".into()));
    }
    let cluster = older_cluster(view).filter(|_| !view.is_secret_exposed())?;
    let why = format!("{} are an older cluster of the same cluster_id", names(&cluster));
    Some((Rejoining { cluster, has_data: false, left: own }, why))
}

/// Stops serving and requests a daemon restart. The caller must first back up any data that will be
/// discarded.
pub(super) async fn begin(rejoining: Rejoining, why: &str, cluster: &Cluster) -> Result<()> {
    let earlier_keys = (!rejoining.has_data).then(|| all_keys(cluster));
    tracing::warn!("this master will restart as a new node: {why}");
    let update = |view: &View| {
        let earlier_keys = earlier_keys.or_else(|| view.state.earlier_keys.clone());
        Ok(ClusterState { restart_as: Some(rejoining), earlier_keys, ..view.state.clone() })
    };
    cluster.update_state(update).await
}

/// Discards this member's Raft state and rejoins as a new node, keeping its data.
pub(crate) async fn rejoin_as_new_node(why: &str, cluster: &Cluster) -> Result<()> {
    let info = cluster.with_view(|view| view.state.cluster());
    begin(with_data(info.context("this master has no cluster")?), why, cluster).await
}

/// Reports other clusters with this `cluster_id`, until one has joined the other.
pub(crate) fn other_cluster_problems(view: &View) -> Vec<String> {
    let Some(own) = view.member_list() else { return Vec::new() };
    let mut problems = Vec::from_iter(other_clusters(view).map(|other| {
        format!(
            "{} are another cluster with this cluster_id and secret; unless one joins the other, \
             empty the data directories of the wrong one",
            names(&other)
        )
    }));
    // Release 0.1.0 does not say which cluster it belongs to.
    let unknown = view
        .callers
        .iter()
        .filter(|(store, _)| !own.contains(**store) && !view.calling_clusters.contains_key(store));
    let unknown = unknown.filter(|(store, _)| view.link_to(**store).is_none());
    problems.extend(unknown.map(|(_, member_info)| {
        format!(
            "master {} at {} is not a member, but treats this master as its peer; upgrade or stop it",
            member_info.member, member_info.address
        )
    }));
    problems.sort();
    problems.dedup();
    problems
}

fn older_cluster(view: &View) -> Option<ClusterInfo> {
    match view.state.cluster() {
        Some(own) if view.member_list().is_some() => {
            let bootstrap_id = Some(own.member_list.incarnation.bootstrap_id);
            let left = view.linked().filter_map(|(_, peer)| peer.state.rejoining.as_ref());
            let joined = left.filter(|it| it.left == bootstrap_id).map(|it| it.cluster.clone());
            let older = other_clusters(view)
                .chain(joined)
                .filter(|it| it.bootstrapped_at < own.bootstrapped_at);
            older.min_by_key(|it| it.bootstrapped_at)
        }
        // This master started with an empty disk, was not contacted in time, and now has its own
        // keys or plans.
        None if view.has_fleet => {
            let calling = view.calling_clusters.values().filter(|it| {
                it.bootstrapped_at < view.state.created
                    && it.member_list.stores_by_member().contains_key(&view.member)
            });
            calling.min_by_key(|it| it.bootstrapped_at).cloned()
        }
        _ => None,
    }
}

fn other_clusters(view: &View) -> impl Iterator<Item = ClusterInfo> {
    let own =
        view.state.member_list.as_ref().map(|member_list| member_list.incarnation.bootstrap_id);
    let linked = view.linked().filter_map(|(_, peer)| peer.cluster());
    let all = linked.chain(view.calling_clusters.values().cloned());
    all.filter(move |other| Some(other.member_list.incarnation.bootstrap_id) != own)
}

/// All of this cluster's master keys. The older cluster needs them to move this one's minions to
/// its own key.
fn all_keys(cluster: &Cluster) -> Keyring {
    let own = cluster.with_view(|view| view.state.keyring.clone());
    let mut first = Keyring::default();
    first.adopt(&cluster.original_key());
    Keyring { first: own.first, keys: own.keys.into_iter().chain(first.keys).collect() }
}

fn with_data(cluster: ClusterInfo) -> Rejoining {
    Rejoining { cluster, has_data: true, left: None }
}

fn names(cluster: &ClusterInfo) -> String {
    Vec::from_iter(cluster.member_list.stores_by_member().into_keys().map(MemberId::as_str))
        .join(", ")
}
