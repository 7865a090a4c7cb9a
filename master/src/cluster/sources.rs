//! A minion's sources, for the members that it is not connected to: having them read again, and
//! hearing why they failed.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_wire::register::Refresh;
use brine_wire::relay::{AwaitVersions, ListFailures, RelayRefresh, ScopeFailure, Versions};
use brine_wire::{MinionId, ResourceType, Scope};
use tokio::time::timeout;

use super::{Peer, View};
use crate::service::Master;

/// How long a minion's refresh waits for the members that it is not connected to.
const SPREADING: Duration = Duration::from_secs(60);

/// An error has 4 KiB at most, so these fit a message.
const FAILURES_PER_MESSAGE: usize = 500;

/// Has a minion read its sources again, wherever it is connected, and returns once this master
/// shows the result.
pub(crate) async fn refresh(
    minion: MinionId,
    rtype: Option<ResourceType>,
    master: &Master,
) -> Result<()> {
    let is_accepted = master.keys.accepted().contains(&minion);
    ensure!(is_accepted, "no minion {minion} is accepted; see brine-key -L");
    let failed = || format!("the refresh of minion {minion} failed");
    let request = RelayRefresh { minion: minion.clone(), rtype };
    if refresh_here(request.clone(), master).await.with_context(failed)?.is_some() {
        return Ok(());
    }
    let Some(peer) = master.roster.host(&minion) else {
        let is_alone = master.cluster.look(View::others).is_empty();
        let others = if is_alone { "" } else { ", nor to a member within its reach" };
        bail!("minion {minion} is not connected to this master{others}")
    };
    let versions = peer.sender.call(request).await.with_context(failed)?;
    let versions = versions
        .with_context(|| format!("minion {minion} has just left master {}", peer.member))?;
    tokio::select! {
        biased;
        () = await_versions(&versions, master) => Ok(()),
        () = master.cluster.wait_for(|view| (!view.is_fellow(peer.store)).then_some(())) => {
            bail!("master {} has the result, and was lost before it passed it on", peer.member)
        }
    }
}

/// Returns what this master has afterwards, or `None` if the minion is not connected to it.
pub(super) async fn refresh_here(
    RelayRefresh { minion, rtype }: RelayRefresh,
    master: &Master,
) -> Result<Option<Versions>> {
    let Some(sender) = master.roster.sender(&minion) else { return Ok(None) };
    sender.call(Refresh { rtype: rtype.clone() }).await?;
    let mut versions = master.catalog.versions(&minion);
    versions.retain(|(scope, _)| rtype.as_ref().is_none_or(|rtype| *rtype == scope.rtype));
    Ok(Some(versions))
}

/// Waits until the members within reach show a minion's inventories as this one does.
pub(crate) async fn spread(minion: &MinionId, master: &Master) {
    let versions = AwaitVersions(master.catalog.versions(minion));
    let ask = async |peer: Peer| Ok(peer.sender.call(versions.clone()).await?);
    let _ = timeout(SPREADING, master.cluster.canvass(ask)).await;
}

pub(super) async fn await_versions(versions: &Versions, master: &Master) {
    for (scope, version) in versions {
        master.catalog.reaches(scope, Some(*version)).await;
    }
}

/// Why the last registrations failed at the other members, and the names of those that did not say.
pub(crate) async fn failures_elsewhere(
    minion: Option<&MinionId>,
    master: &Master,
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
    let (answers, absent) = master.cluster.canvass(ask).await;
    let mut failures = Vec::from_iter(answers.into_iter().flatten());
    // Of those for one scope the last is kept, and a member that the minion has left may be stale.
    failures.sort_by_key(|failure| failure.is_connected);
    (failures.into_iter().map(|failure| (failure.scope.clone(), failure)).collect(), absent)
}

pub(super) async fn failures_here(
    ListFailures { minion, after }: ListFailures,
    master: &Master,
) -> Vec<ScopeFailure> {
    let mut scopes = master.registry.status().await;
    scopes.retain(|(scope, status)| {
        status.has_failed
            && Some(scope) > after.as_ref()
            && minion.as_ref().is_none_or(|minion| *minion == scope.minion)
    });
    let failures = scopes.into_iter().filter_map(|(scope, status)| {
        let is_connected = master.roster.sender(&scope.minion).is_some();
        Some(ScopeFailure { scope, error: status.last_error?, is_connected })
    });
    failures.take(FAILURES_PER_MESSAGE).collect()
}
