//! Removes a member, after its share of the data has been copied to the others.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::ipc::ReplySink;
use brine_wire::peer::messages::{Digest, Follow};
use brine_wire::peer::relay::{AwaitVersions, Versions};
use brine_wire::{MemberId, StoreId};
use tokio::time::{Instant, sleep, timeout};

use crate::api::Master;
use crate::cluster::membership::{LeavingGuard, View};
use crate::cluster::raft::Proposal;
use crate::inventory::shards::ReplicationStatus;
use crate::minions::rotation;
use crate::query::fleet::abbreviated_list;

/// A transfer is abandoned after this long without progress.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);

/// How long apparent data loss is rechecked. Data that is being moved can look lost for a moment.
const LOSS_TIMEOUT: Duration = Duration::from_secs(3);

/// How long to wait for a committed removal to appear in the local view.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(10);

/// A request can fail shortly before the view shows that the link is down.
const LINK_TIMEOUT: Duration = Duration::from_secs(2);

const POLL_INTERVAL: Duration = Duration::from_millis(50);

const VERSIONS_PER_REQUEST: usize = 2000;

/// The most inventories listed in an error message.
const MAX_LISTED_SCOPES: usize = 10;

/// Removes a member. With `force`, safety checks warn instead of failing.
pub(crate) async fn remove(
    id: &MemberId,
    force: bool,
    master: &Master,
    sink: &ReplySink,
) -> Result<()> {
    let cluster = &master.cluster;
    ensure!(
        cluster.with_view(|view| view.planned() > 1 || view.member != *id),
        "{id} is the only master"
    );
    let store = cluster.with_view(|view| view.member_list()?.stores_by_member().get(id).copied());
    let store =
        store.with_context(|| format!("the cluster has no member {id}; see cluster.members"))?;
    cluster.with_view(View::check_quorum).map_err(anyhow::Error::msg)?;
    let fail_or_warn = async |why: String| match force {
        true => sink.warn(why).await,
        false => bail!("{why}; to remove it anyway, add force=True"),
    };

    // An unreadable job cache is reported with the losses below.
    let unstarted = master.jobs.unstarted_jobs_of(store).await.unwrap_or_default();
    if !unstarted.is_empty() {
        let jobs = abbreviated_list(unstarted.iter().map(ToString::to_string));
        let why = "would start on no further target; wait for them, or use jobs.cancel";
        fail_or_warn(format!("without {id}, its jobs {jobs} {why}")).await?;
    }

    let is_up = |view: &View| view.store == store || view.is_active_peer(store);
    let is_running = || cluster.with_view(is_up);
    let mut guard = is_running().then(|| LeavingGuard::announce(cluster, store));
    if guard.is_some()
        && let Err(error) = hand_off(store, master).await
        && timeout(LINK_TIMEOUT, cluster.wait_for(|it| (!is_up(it)).then_some(()))).await.is_err()
    {
        fail_or_warn(format!("{id} cannot hand off its data: {error:#}")).await?;
    }
    if !is_running() {
        let mut losses = find_losses(store, master).await?;
        if losses.is_empty() {
            // The last copy may be on a master that is about to drop it. If a new owner cannot take
            // its share, that is reported after the removal.
            guard.get_or_insert_with(|| LeavingGuard::announce(cluster, store));
            let _ = copy_chunks(master).await;
            losses = find_losses(store, master).await?;
        }
        if !losses.is_empty() {
            let losses = losses.join("; ");
            fail_or_warn(format!("{id} is unreachable, and without it this is lost: {losses}"))
                .await?;
        }
    }
    let key = cluster.with_view(View::key_version);
    commit(id, master).await?;
    drop(guard);

    rotation::finish_removal(key, cluster, &master.connections, sink).await?;
    if cluster.with_view(|view| view.member_list().is_some())
        && let Err(error) = restore_copies(master).await
    {
        sink.warn(format!("some data still has fewer copies than it should: {error:#}")).await?;
    }
    Ok(())
}

/// Copies the leaving member's data to the others. It rejects its minions only once it learns that
/// it is leaving, so a second pass copies what they sent until then.
async fn hand_off(leaving: StoreId, master: &Master) -> Result<()> {
    for _ in 0..2 {
        hand_off_inventories(leaving, master).await?;
        master.banks.evacuate(leaving).await?;
    }
    Ok(())
}

async fn hand_off_inventories(leaving: StoreId, master: &Master) -> Result<()> {
    let (cluster, versions) = (&master.cluster, versions_at(leaving, master).await?);
    for batch in versions.chunks(VERSIONS_PER_REQUEST).map(<[_]>::to_vec) {
        let copied = async {
            if cluster.with_view(|view| view.store != leaving) {
                master.sync_digest.wait_for_versions(&batch).await;
                return anyhow::Ok(());
            }
            let successor =
                cluster.with_view(View::others).into_iter().find_map(|it| cluster.peer(it.1));
            let successor = successor.context("no other member is reachable")?;
            Ok(successor.sender.call(AwaitVersions(batch)).await?)
        };
        timeout(STALL_TIMEOUT, copied)
            .await
            .ok()
            .context("its inventories are not yet copied")??;
    }
    let pending = async || {
        Ok(ReplicationStatus::measure(Some(leaving), &master.registry, &master.cluster)
            .await
            .pending)
    };
    wait_until_zero("chunks that their new owners do not have", pending).await.context(
        "every owner must be reachable, have room, and run this release; see cluster.status",
    )
}

async fn versions_at(store: StoreId, master: &Master) -> Result<Versions> {
    // No bucket has this digest, so the reply includes every bucket.
    let seen = vec![Digest([u8::MAX; 16]); master.sync_digest.digests().len()];
    let (mut follow, mut versions) = (Follow { seen, last_arrival: None }, Versions::new());
    loop {
        let delta = if master.cluster.with_view(|view| view.store == store) {
            master.sync_digest.delta(&follow).await
        } else {
            let peer = master.cluster.peer(store).context("the link to it is down")?;
            let delta = timeout(STALL_TIMEOUT, peer.sender.call(follow.clone())).await;
            delta.ok().context("it does not list its inventories")??
        };
        versions.extend(delta.heads.into_iter().map(|head| (head.scope, head.version)));
        for (bucket, digest) in delta.buckets {
            if let Some(seen) = follow.seen.get_mut(usize::from(bucket)) {
                *seen = digest;
            }
        }
        if !delta.more {
            return Ok(versions);
        }
    }
}

/// Describes the data that no reachable member has.
async fn find_losses(leaving: StoreId, master: &Master) -> Result<Vec<String>> {
    let began = Instant::now();
    loop {
        let lost = ReplicationStatus::measure(None, &master.registry, &master.cluster).await.lost;
        let listed = lost.iter().take(MAX_LISTED_SCOPES);
        let mut losses = Vec::from_iter(listed.map(|(scope, count)| {
            format!("{count} records of {scope}, until the minion sends them again")
        }));
        let more = lost.len().saturating_sub(MAX_LISTED_SCOPES);
        losses.extend((more > 0).then(|| format!("parts of {more} more inventories")));
        losses.extend(master.banks.possible_losses(leaving).await?);
        if losses.is_empty() || began.elapsed() > LOSS_TIMEOUT {
            return Ok(losses);
        }
        sleep(POLL_INTERVAL).await;
    }
}

async fn commit(id: &MemberId, master: &Master) -> Result<()> {
    let is_member = |view: &View| {
        view.member_list()
            .is_some_and(|member_list| member_list.stores_by_member().contains_key(id))
    };
    let removed = master.cluster.wait_for(|view| (!is_member(view)).then_some(()));
    let mut removed = std::pin::pin!(removed);
    tokio::select! {
        // A master that removes itself may see the removal before the leader's reply can arrive.
        biased;
        () = &mut removed => {}
        result = master.raft.propose(Proposal::Remove(id.clone())) => {
            result?;
            let _ = timeout(COMMIT_TIMEOUT, removed).await;
        }
    }
    Ok(())
}

/// Waits until the new owners have their copies, so that another member can safely fail or be
/// removed.
async fn restore_copies(master: &Master) -> Result<()> {
    copy_chunks(master).await?;
    let slots = async || master.banks.uncopied_slots().await;
    wait_until_zero("slots of banks that their owners have not copied", slots).await
}

async fn copy_chunks(master: &Master) -> Result<()> {
    let chunks = async || {
        Ok(ReplicationStatus::measure(None, &master.registry, &master.cluster).await.pending)
    };
    wait_until_zero("chunks that their owners do not have", chunks).await
}

/// Waits for the count to reach zero. Fails if it stops falling for `STALL_TIMEOUT`.
async fn wait_until_zero<Count: Future<Output = Result<usize>>>(
    what: &str,
    count: impl Fn() -> Count,
) -> Result<()> {
    let (began, mut fewest, mut since) = (Instant::now(), usize::MAX, Instant::now());
    loop {
        let left = count().await?;
        if left == 0 {
            return Ok(());
        }
        if left < fewest {
            (fewest, since) = (left, Instant::now());
        }
        ensure!(since.elapsed() < STALL_TIMEOUT, "there are {left} {what}");
        sleep((began.elapsed() / 10).clamp(POLL_INTERVAL, Duration::from_secs(2))).await;
    }
}
