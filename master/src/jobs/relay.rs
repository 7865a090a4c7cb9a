//! Routes a minion's claims and returns to the job's origin master, which is this one or a peer.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use brine_runtime::daemon::blocking;
use brine_transport::{CallError, Responder};
use brine_wire::minion::jobs::{
    Claim, JobDispatch, PartId, ReturnAck, ReturnBatch, ReturnContent, Returns,
};
use brine_wire::peer::relay::{RelayClaim, RelayReturns};
use brine_wire::{Epoch, InstanceId, MinionId, ResourceType, Scope, StoreId};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::budget::SMALL_RETURN_BYTES;
use super::dispatcher::{Claimant, Command, MinionIdentity, REPLICATION_TIMEOUT};
use super::report::{PartStatus, Report, is_within_limit};
use super::store::{Store, Write, group};
use super::{Jobs, job_events};
use crate::cluster::banks::Copies;
use crate::cluster::membership::Cluster;
use crate::events::EventLog;

/// Limits on concurrent relayed claims, so that the replies fit the peer link's queue: many claims
/// with small replies, and a few with replies of any size.
const SMALL_CLAIMS: usize = 512;
const SMALL_BYTES: u32 = 8 << 10;
const LARGE_CLAIMS: usize = 3;

/// How long a relayed return waits for the grains that its job changed to be replicated here.
const GRAINS_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct ClaimPermits {
    small: Semaphore,
    large: Semaphore,
}

impl Default for ClaimPermits {
    fn default() -> Self {
        Self { small: Semaphore::new(SMALL_CLAIMS), large: Semaphore::new(LARGE_CLAIMS) }
    }
}

impl Jobs {
    /// Handles a minion's claim. `daemon` is `None` for a one-shot call.
    pub(crate) fn claim(
        &self,
        (minion, epoch, daemon): (&MinionId, Epoch, Option<InstanceId>),
        claim: Claim,

        responder: Responder,
    ) {
        let Some(instance) = daemon else {
            return responder.fail("only a minion's daemon runs jobs");
        };
        let claim = RelayClaim { minion: minion.clone(), epoch, instance, claim, max_bytes: None };
        if claim.claim.origin == self.store_id {
            return self.worker.send(Command::Claim(claim, Claimant::Minion(responder)));
        }
        let jobs = self.clone();
        tokio::spawn(async move { responder.finish::<Claim>(forward_claim(claim, &jobs).await) });
    }

    /// Handles returns from a minion.
    pub(crate) fn handle_returns(
        &self,
        (minion, epoch): (&MinionId, Epoch),
        Returns { origin, batches, only_copy }: Returns,

        responder: Responder,
    ) {
        let minion = minion.clone();
        if origin == self.store_id {
            return store_returns((minion, epoch), batches, self, responder);
        }
        let jobs = self.clone();
        let returns = RelayReturns {
            grains: self.sync_digest.version(&grains_of(&minion)),
            minion,
            epoch,
            batches,
        };
        tokio::spawn(async move {
            responder.finish::<Returns>(forward_returns(origin, returns, only_copy, &jobs).await)
        });
    }

    /// Handles a claim relayed by a peer.
    pub(crate) fn handle_relayed_claim(&self, claim: RelayClaim, responder: Responder) {
        self.worker.send(Command::Claim(claim, Claimant::Peer(responder)));
    }

    /// Handles returns relayed by a peer.
    pub(crate) async fn handle_relayed_returns(&self, returns: RelayReturns, responder: Responder) {
        let RelayReturns { minion, epoch, batches, grains } = returns;
        let _ =
            timeout(GRAINS_TIMEOUT, self.sync_digest.wait_for_version(&grains_of(&minion), grains))
                .await;
        store_returns((minion, epoch), batches, self, responder);
    }
}

/// Passes returns to the dispatcher. Large ones wait while the job cache is over its limit, or they
/// could outpace eviction. A minion sends no more until it gets a reply, so its returns stay in
/// order.
fn store_returns(
    sender: MinionIdentity,
    batches: Vec<ReturnBatch>,
    jobs: &Jobs,
    responder: Responder,
) {
    let is_large = |batch: &ReturnBatch| match &batch.content {
        ReturnContent::Returns(returns) => {
            returns.iter().any(|it| it.json.len() > SMALL_RETURN_BYTES)
        }
        ReturnContent::Piece { .. } | ReturnContent::LocalRun(_) => true,
        ReturnContent::Unsupported | ReturnContent::Lost(_) => false,
    };
    if !jobs.eviction.is_over_limit() || !batches.iter().any(is_large) {
        return jobs.worker.send(Command::Returns(sender, batches, responder));
    }
    let jobs = jobs.clone();
    tokio::spawn(async move {
        jobs.eviction.wait_for_space().await;
        jobs.worker.send(Command::Returns(sender, batches, responder));
    });
}

async fn forward_claim(claim: RelayClaim, jobs: &Jobs) -> Result<Vec<JobDispatch>> {
    let (origin, ClaimPermits { small, large }) = (claim.claim.origin, &*jobs.permits);
    if has_left_cluster(origin, &jobs.cluster) {
        return Ok(Vec::new());
    }
    for (permits, max_bytes) in [(small, Some(SMALL_BYTES)), (large, None)] {
        let _permit = permits.acquire().await?;
        let peer =
            jobs.cluster.peer(origin).context("the master that started the job is unreachable")?;
        if let Some(dispatches) =
            peer.sender.call(RelayClaim { max_bytes, ..claim.clone() }).await?
        {
            return Ok(dispatches);
        }
    }
    bail!("the master that started the job sent no work")
}

async fn forward_returns(
    origin: StoreId,
    returns: RelayReturns,
    only_copy: bool,
    jobs: &Jobs,
) -> Result<ReturnAck> {
    if let Some(peer) = jobs.cluster.peer(origin).filter(|_| !only_copy) {
        match peer.sender.call(returns.clone()).await {
            Err(CallError::Link(_)) => {}
            reply => return Ok(reply?),
        }
    }
    let is_final = !only_copy && has_left_cluster(origin, &jobs.cluster);
    store_copy(returns, &jobs.store, is_final.then(|| jobs.events.clone())).await?;
    Ok(if is_final { ReturnAck::Stored } else { ReturnAck::Copied })
}

/// Writes returns to the job cache without going through their origin master, so that they can be
/// looked up. Pass `events` if the origin will never publish their events.
async fn store_copy(
    RelayReturns { minion, epoch, batches, .. }: RelayReturns,
    store: &Store,
    events: Option<EventLog>,
) -> Result<()> {
    let mut pins = Vec::new();
    for jid in BTreeSet::from_iter(batches.iter().map(|batch| batch.part.0)) {
        pins.push(store.0.fetch_group(&group(jid)).await?);
    }
    let writer = store.clone();
    let written = blocking(move || {
        let mut writes = Vec::new();
        for batch in batches {
            writes.extend(copy_writes(batch, (&minion, epoch), &writer)?);
        }
        let returns = writes.iter().filter(|_| events.is_some()).filter_map(|write| match write {
            Write::Copy(jid, Report::Returns(number, returns)) => {
                Some((PartId(*jid, *number), returns.clone()))
            }
            _ => None,
        });
        let returns = Vec::from_iter(returns);
        let receipt = (!writes.is_empty()).then(|| writer.write(writes)).transpose()?;
        if let Some(events) = &events {
            for (part, returns) in returns {
                job_events::publish_orphaned(part, returns, &writer, events)?;
            }
        }
        anyhow::Ok(receipt)
    });
    if let Some(receipt) = written.await? {
        store.0.wait_replicated(&receipt, Copies::One, REPLICATION_TIMEOUT).await;
    }
    Ok(())
}

/// The writes that store a copy of a batch of returns, if the part is its sender's.
pub(super) fn copy_writes(
    ReturnBatch { part, content }: ReturnBatch,
    (minion, epoch): (&MinionId, Epoch),
    store: &Store,
) -> Result<Vec<Write>> {
    let planned = store.read(|view| view.find_part(part))?;
    let planned = planned.filter(|planned| planned.minion == *minion && planned.epoch == epoch);
    let Some(size) = planned.map(|planned| planned.size) else { return Ok(Vec::new()) };
    let PartId(jid, number) = part;
    Ok(match content {
        ReturnContent::Returns(mut returns) => {
            returns.retain(|it| it.index < size && is_within_limit(it.pieces, &it.json));
            Report::of_returns(number, returns).map(|report| Write::Copy(jid, report)).collect()
        }
        ReturnContent::Piece { index, number, json }
            if index < size && is_within_limit(number, &json) =>
        {
            vec![Write::Piece(part, index, number, json)]
        }
        ReturnContent::Unsupported => {
            vec![Write::Copy(jid, Report::Status(number, PartStatus::Unsupported))]
        }
        ReturnContent::Piece { .. } | ReturnContent::Lost(_) | ReturnContent::LocalRun(_) => {
            Vec::new()
        }
    })
}

/// Whether the master was removed from the cluster, or rejoined with a different disk.
pub(super) fn has_left_cluster(origin: StoreId, cluster: &Cluster) -> bool {
    cluster.with_view(|view| {
        view.member_list().is_some_and(|member_list| !member_list.contains(origin))
    })
}

fn grains_of(minion: &MinionId) -> Scope {
    Scope { minion: minion.clone(), rtype: ResourceType::minion() }
}
