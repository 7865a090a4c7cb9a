//! Refreshes a minion's inventory sources and lists their failures, whichever member the minion is
//! connected to.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_wire::minion::register::Refresh;
use brine_wire::peer::relay::{AwaitVersions, ListFailures, RelayRefresh, ScopeFailure, Versions};
use brine_wire::{MinionId, ResourceType, Scope};
use tokio::time::timeout;

use super::keys::Keys;
use super::sessions::Connections;
use crate::cluster::membership::{Cluster, Peer, SyncDigest, View};
use crate::inventory::registry::Registry;

/// How long a minion's refresh waits for its inventories to replicate to the other members.
const REPLICATION_TIMEOUT: Duration = Duration::from_secs(60);

/// An error is at most 4 KiB, so this many fit in a message.
const FAILURES_PER_MESSAGE: usize = 500;

/// Makes a minion reread its sources, wherever it is connected. Returns once this master has the
/// result.
pub(crate) async fn refresh(
    minion: MinionId,
    rtype: Option<ResourceType>,
    keys: &Keys,
    connections: &Connections,
    cluster: &Cluster,
    sync_digest: &SyncDigest,
) -> Result<()> {
    let is_accepted = keys.accepted().contains(&minion);
    ensure!(is_accepted, "no minion {minion} is accepted; see brine-key -L");
    let failed = || format!("the refresh of minion {minion} failed");
    let request = RelayRefresh { minion: minion.clone(), rtype };
    if refresh_locally(request.clone(), connections, sync_digest)
        .await
        .with_context(failed)?
        .is_some()
    {
        return Ok(());
    }
    let Some(peer) = connections.peer_of(&minion) else {
        let is_alone = cluster.with_view(View::others).is_empty();
        let others = if is_alone { "" } else { ", nor to a member that is reachable" };
        bail!("minion {minion} is not connected to this master{others}")
    };
    let versions = peer.sender.call(request).await.with_context(failed)?;
    let versions = versions
        .with_context(|| format!("minion {minion} has just left master {}", peer.member))?;
    tokio::select! {
        biased;
        () = sync_digest.wait_for_versions(&versions) => Ok(()),
        () = cluster.wait_for(|view| (!view.is_active_peer(peer.store)).then_some(())) => {
            bail!("master {} has the result, but became unreachable before replicating it", peer.member)
        }
    }
}

/// Returns the resulting inventory versions, or `None` if the minion is not connected to this
/// master.
pub(crate) async fn refresh_locally(
    RelayRefresh { minion, rtype }: RelayRefresh,
    connections: &Connections,
    sync_digest: &SyncDigest,
) -> Result<Option<Versions>> {
    let Some(sender) = connections.sender(&minion) else { return Ok(None) };
    sender.call(Refresh { rtype: rtype.clone() }).await?;
    let mut versions = sync_digest.versions(&minion);
    versions.retain(|(scope, _)| rtype.as_ref().is_none_or(|rtype| *rtype == scope.rtype));
    Ok(Some(versions))
}

/// Waits until the reachable members have this master's versions of a minion's inventories.
pub(crate) async fn await_replication(
    minion: &MinionId,
    cluster: &Cluster,
    sync_digest: &SyncDigest,
) {
    let versions = AwaitVersions(sync_digest.versions(minion));
    let ask = async |peer: Peer| Ok(peer.sender.call(versions.clone()).await?);
    let _ = timeout(REPLICATION_TIMEOUT, cluster.broadcast(ask)).await;
}

/// Returns the latest registration failures on the other members, and the ids of the members that
/// did not answer.
pub(crate) async fn remote_failures(
    minion: Option<&MinionId>,
    cluster: &Cluster,
) -> (BTreeMap<Scope, ScopeFailure>, String) {
    let ask = async |peer: Peer| {
        let mut all: Vec<ScopeFailure> = Vec::new();
        loop {
            let after = all.last().map(|failure| failure.scope.clone());
            let page = peer.sender.call(ListFailures { minion: minion.cloned(), after }).await?;
            let is_last = page.len() < FAILURES_PER_MESSAGE;
            all.extend(page);
            if is_last {
                return Ok(all);
            }
        }
    };
    let (answers, absent) = cluster.broadcast(ask).await;
    let mut failures = Vec::from_iter(answers.into_iter().flatten());
    // The last entry for a scope wins. Prefer a member that the minion is connected to, since
    // others may be stale.
    failures.sort_by_key(|failure| failure.is_connected);
    (failures.into_iter().map(|failure| (failure.scope.clone(), failure)).collect(), absent)
}

pub(crate) async fn local_failures(
    ListFailures { minion, after }: ListFailures,
    registry: &Registry,
    connections: &Connections,
) -> Vec<ScopeFailure> {
    let mut scopes = registry.status().await;
    scopes.retain(|(scope, status)| {
        status.has_failed
            && Some(scope) > after.as_ref()
            && minion.as_ref().is_none_or(|minion| *minion == scope.minion)
    });
    let failures = scopes.into_iter().filter_map(|(scope, status)| {
        let is_connected = connections.sender(&scope.minion).is_some();
        Some(ScopeFailure { scope, error: status.last_error?, is_connected })
    });
    failures.take(FAILURES_PER_MESSAGE).collect()
}
