//! Rotates the master key, on request and after each member removal, and announces it to minions.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use brine_runtime::daemon::WarnOnce;
use brine_runtime::ipc::ReplySink;
use brine_wire::MinionId;
use brine_wire::types::rotation::{AnnounceKey, KeyVersion};
use serde::Serialize;
use tokio::time::sleep;

use super::keys::Keys;
use super::sessions::{Connections, KeyListeners};
use crate::cluster::membership::{Cluster, Peer, View, rotation};
use crate::cluster::raft::{Proposal, RaftHandle};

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
pub(crate) async fn run(
    cluster: Cluster,
    raft: RaftHandle,
    connections: Connections,
) -> Infallible {
    let cluster = &cluster;
    let announce = async {
        loop {
            let announced = cluster.with_view(View::key_version);
            announce_locally(announced, cluster, connections.key_listeners()).await;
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
            rotation::wait_until_needed(cluster).await;
            if let Err(error) = rotate(cluster, &raft).await {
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
    rotation::create_key(cluster).await
}

/// Waits for the rotation that follows a removal, then notifies the minions and the operator.
pub(crate) async fn finish_removal(
    before: KeyVersion,
    cluster: &Cluster,
    connections: &Connections,
    sink: &ReplySink,
) -> Result<()> {
    match rotation::wait_after_removal(cluster, before).await {
        Ok(now) if now == before => Ok(()),
        Ok(_) => {
            announce_everywhere(cluster.with_view(View::key_version), cluster, connections).await;
            sink.warn(BACKUP_ADVICE.into()).await
        }
        Err(why) => sink.warn(format!("the master key is not replaced yet: {why:#}")).await,
    }
}

/// Makes every reachable member announce the current key to its minions, and reports which have it.
pub(crate) async fn announce(
    cluster: &Cluster,
    connections: &Connections,
    keys: &Keys,
) -> RotationReport {
    let version = cluster.with_view(View::key_version);
    let announced = announce_everywhere(version, cluster, connections).await;
    let accepted = keys.accepted();
    RotationReport {
        fingerprint: version.current.fingerprint(),
        minions_told: accepted.intersection(&announced).count(),
        minions_not_told: accepted.difference(&announced).cloned().collect(),
    }
}

async fn announce_everywhere(
    version: KeyVersion,
    cluster: &Cluster,
    connections: &Connections,
) -> BTreeSet<MinionId> {
    let ask = async |peer: Peer| Ok(peer.sender.call(AnnounceKey(version)).await?);
    let local = announce_locally(version, cluster, connections.key_listeners());
    let (local, (remote, _)) = tokio::join!(local, cluster.broadcast(ask));
    remote.into_iter().flatten().chain(local).collect()
}

/// Announces the key to local minions. Returns those that now have this key or a newer one.
pub(crate) async fn announce_locally(
    version: KeyVersion,
    cluster: &Cluster,
    listeners: &KeyListeners,
) -> Vec<MinionId> {
    match rotation::wait_for_key(cluster, version).await {
        Some(change) => listeners.announce(change).await,
        None => Vec::new(),
    }
}

pub(crate) fn problems(cluster: &Cluster, connections: &Connections, keys: &Keys) -> Vec<String> {
    let (mut problems, is_rotated) =
        cluster.with_view(|view| (rotation::problems(view), view.key_version().generation > 0));
    let (accepted, mut old) =
        (keys.accepted(), connections.key_listeners().without_rotation_support());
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
