//! Rotates the master key that minions trust, on request and after each member removal.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brine_runtime::daemon::WarnOnce;
use brine_runtime::ipc::ReplySink;
use brine_wire::types::rotation::{AnnounceKey, KeyChange, KeyVersion};
use brine_wire::{KeyPair, MinionId};
use serde::Serialize;
use tokio::time::{sleep, timeout};

use super::{Cluster, Peer, View};
use crate::cluster::raft::{Proposal, RaftHandle};
use crate::minions::sessions::KeyListeners;
use crate::server::Master;

/// How long a new key may take to replicate to a majority, or to a reachable member.
const REPLICATION_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) const BACKUP_ADVICE: &str = "the master key has been replaced, and earlier backups do not have the new one; make a new backup";

const RETRY_DELAY: Duration = Duration::from_secs(1);

/// The result of `cluster.rotate_key`.
#[derive(Serialize)]
pub(crate) struct RotationReport {
    fingerprint: String,
    /// How many accepted minions have stored the new key.
    minions_told: usize,
    /// The other accepted minions. They are disconnected, or their release does not support
    /// rotation.
    minions_not_told: Vec<MinionId>,
}

/// Runs forever. Announces each new key to the connected minions. On the leader, also rotates the
/// key after a removal, whichever master made it and however long ago.
pub(super) async fn run(master: Master) -> Infallible {
    let cluster = &master.cluster;
    let announce = async {
        loop {
            let announced = cluster.with_view(View::key_version);
            announce_locally(announced, cluster, master.connections.key_listeners()).await;
            let now =
                cluster.wait_for(|view| Some(view.key_version()).filter(|it| *it != announced));
            let now = now.await;
            if now.generation > 0 {
                tracing::info!("the master key is now {}", now.current.fingerprint());
            }
        }
    };
    let follow_removals = async {
        let mut warning = WarnOnce::default();
        loop {
            let needs_rotation = |view: &View| {
                view.is_key_exposed()
                    && view.leader() == Ok(view.store)
                    && check_can_rotate(view).is_ok()
            };
            cluster.wait_for(|view| needs_rotation(view).then_some(())).await;
            if let Err(error) = rotate(cluster, &master.raft).await {
                warning.warn(format!("a removed member has the master key: {error:#}"));
                sleep(RETRY_DELAY).await;
            }
        }
    };
    tokio::select! {
        never = announce => never,
        never = follow_removals => never,
    }
}

/// Creates a new key. Returns once a majority of voters has it and this master presents it.
pub(crate) async fn rotate(cluster: &Cluster, raft: &RaftHandle) -> Result<()> {
    // Confirm membership first: a master that was removed without knowing it must not move minions
    // to a key of its own.
    raft.propose(Proposal::Read).await.context("the key cannot be replaced now")?;
    let mut created = None;
    let add = |view: &View| {
        check_can_rotate(view)?;
        let mut state = view.state.clone();
        state.keyring.push(&KeyPair::generate(), state.removals.stores.clone());
        created = Some(state.keyring.latest());
        Ok(state)
    };
    cluster.update_state(add).await.context("the key cannot be replaced")?;
    let is_active = |view: &View| (Some(view.key_version()) >= created).then_some(());
    let activated = timeout(REPLICATION_TIMEOUT, cluster.wait_for(is_active)).await;
    activated.ok().context("a majority has not stored the new key; it takes effect when one has")
}

/// Waits for the rotation that follows a removal, then notifies the minions and the operator.
pub(crate) async fn finish_removal(
    master: &Master,
    before: KeyVersion,
    sink: &ReplySink,
) -> Result<()> {
    let cluster = &master.cluster;
    let outcome = |view: &View| match view.member_list() {
        Some(_) if view.is_key_exposed() => check_can_rotate(view).err().map(Err),
        Some(_) => Some(view.key_version()).filter(|it| *it == view.state.keyring.latest()).map(Ok),
        // This master has removed itself, and can only see which key the others present.
        None => {
            let mut keys = view.linked().filter_map(|(_, peer)| peer.state.master_key);
            keys.find(|key| key.first == before.first && *key > before).map(Ok)
        }
    };
    let outcome = timeout(REPLICATION_TIMEOUT, cluster.wait_for(outcome)).await;
    match outcome.ok().context("see brine-run status on a member").flatten() {
        Ok(now) if now == before => Ok(()),
        Ok(_) => {
            announce(master).await;
            sink.warn(BACKUP_ADVICE.into()).await
        }
        Err(why) => sink.warn(format!("the master key is not replaced yet: {why:#}")).await,
    }
}

/// Makes every reachable member announce the current key to its minions.
pub(crate) async fn announce(master: &Master) -> RotationReport {
    let (cluster, listeners) = (&master.cluster, master.connections.key_listeners());
    let version = cluster.with_view(View::key_version);
    let ask = async |peer: Peer| Ok(peer.sender.call(AnnounceKey(version)).await?);
    let (local, (remote, _)) =
        tokio::join!(announce_locally(version, cluster, listeners), cluster.broadcast(ask));
    let announced = BTreeSet::from_iter(remote.into_iter().flatten().chain(local));
    let accepted = master.keys.accepted();
    RotationReport {
        fingerprint: version.current.fingerprint(),
        minions_told: accepted.intersection(&announced).count(),
        minions_not_told: accepted.difference(&announced).cloned().collect(),
    }
}

/// Announces the key to local minions. Returns those that now have this key or a newer one.
pub(super) async fn announce_locally(
    version: KeyVersion,
    cluster: &Cluster,
    listeners: &KeyListeners,
) -> Vec<MinionId> {
    let change = |view: &View| {
        let members = view
            .member_list()
            .into_iter()
            .flat_map(|member_list| member_list.seats.keys().copied());
        let change = KeyChange { version: view.key_version(), members: members.collect() };
        (change.version >= version).then_some(change)
    };
    match timeout(REPLICATION_TIMEOUT, cluster.wait_for(change)).await {
        Ok(change) => listeners.announce(change).await,
        Err(_) => Vec::new(),
    }
}

pub(super) fn problems(master: &Master) -> Vec<String> {
    let mut problems = Vec::new();
    let is_rotated = master.cluster.with_view(|view| {
        let (own, old) = (view.key_version(), old_members(view));
        if view.is_key_exposed() {
            let why =
                check_can_rotate(view).err().map(|why| format!(": {why}")).unwrap_or_default();
            problems
                .push(format!("a removed member has the master key, which is not replaced{why}"));
        }
        if own.generation > 0 && !old.is_empty() {
            let old = old.join(", ");
            problems.push(format!(
                "minions refuse {old} because it does not have the new master key; upgrade it"
            ));
        }
        own.generation > 0
    });
    let (accepted, mut old) =
        (master.keys.accepted(), master.connections.key_listeners().without_rotation_support());
    old.retain(|id| accepted.contains(id));
    if let Some(first) = old.first().filter(|_| is_rotated) {
        problems.push(format!(
            "minions of release 0.1.0 still trust a master key that has been replaced; upgrade them: \
             {} here, such as {first}",
            old.len()
        ));
    }
    problems
}

fn check_can_rotate(view: &View) -> Result<()> {
    ensure!(view.is_serving(), "this master is not admitting minions; see cluster.members");
    let old = old_members(view);
    ensure!(
        old.is_empty(),
        "minions would then refuse the members that run release 0.1.0; upgrade {}",
        old.join(", ")
    );
    Ok(())
}

fn old_members(view: &View) -> Vec<String> {
    let old = view.others().into_iter().filter(|(_, store)| view.runs_v0_1(*store));
    old.map(|(member, _)| member.to_string()).collect()
}

impl View {
    pub(crate) fn key_version(&self) -> KeyVersion {
        self.state.keyring.current()
    }

    /// Whether a member has been removed since the latest key was created.
    fn is_key_exposed(&self) -> bool {
        let (keyring, removed) = (&self.state.keyring, &self.state.removals.stores);
        let latest = keyring.keys.get(&keyring.latest().current);
        self.member_list().is_some()
            && !latest.map_or(removed.is_empty(), |key| removed.is_subset(&key.excluded))
    }
}
