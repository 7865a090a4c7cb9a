//! Implements `cluster.status`: each bank's digest, and how far each peer lags.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use brine_runtime::daemon::blocking;
use brine_wire::peer::banks::{BankName, Checksum, Checksums, GetChecksums};
use brine_wire::peer::shards::{GetShardStats, ShardStats};
use brine_wire::{MemberId, StoreId};
use futures_util::future::{join_all, try_join};
use serde::Serialize;

use crate::api::Master;
use crate::cluster::membership::{Route, View};

const REPLY_TIMEOUT: Duration = Duration::from_secs(3);

/// One master's slot checksums, by bank name.
type BankChecksums = BTreeMap<String, Checksums>;

#[derive(Debug, Serialize)]
pub(crate) struct Status {
    id: MemberId,
    banks: BTreeMap<String, BankStatus>,
    pub(crate) peers: BTreeMap<MemberId, PeerStatus>,
}

#[derive(Debug, Serialize)]
struct BankStatus {
    /// Absent for data that Raft replicates.
    #[serde(skip_serializing_if = "Option::is_none")]
    route: Option<Route>,
    /// `None` if part of the bank has no reachable owner, or a chunk has yet to be moved.
    digest: Option<String>,
    /// The number of rows on this master.
    #[serde(skip_serializing_if = "Option::is_none")]
    rows: Option<u64>,
    /// Only for inventory banks.
    #[serde(flatten)]
    shard_stats: Option<ShardStats>,
}

#[derive(Debug, Serialize)]
pub(crate) struct PeerStatus {
    pub(crate) connected: bool,
    pub(crate) problem: Option<String>,
    /// How many events in this master's log the peer is not known to have.
    pub(crate) event_lag: Option<u64>,
    /// For each bank, the number of slots (of 256) in which the peer is not known to have this
    /// master's data, plus the number of chunks that it owns and is missing.
    pub(crate) lag: BTreeMap<String, usize>,
}

pub(crate) async fn status(master: &Master) -> Result<Status> {
    let view = master.cluster.with_view(View::clone);
    let others = view.others();
    let answers = join_all(others.iter().map(|(_, store)| query_peer(master, *store))).await;
    let mut status = Status { id: view.member.clone(), banks: [].into(), peers: [].into() };
    let mut peer_checksums = BTreeMap::new();
    let mut stats_by_member =
        BTreeMap::from([(view.store, master.registry.shard_stats(&master.cluster).await)]);
    for ((member, store), answer) in others.iter().zip(answers) {
        let problem = match &answer {
            Ok(_) => view.link_to(*store).and_then(|(_, it)| view.routing.differences(&it.state)),
            Err(error) => Some(format!("{error:#}")),
        };
        let event_lag = master.events.lag_of(*store);
        let peer = PeerStatus { connected: answer.is_ok(), problem, event_lag, lag: [].into() };
        status.peers.insert(member.clone(), peer);
        if let Ok((checksums, shard_stats)) = answer {
            peer_checksums.insert(*store, checksums);
            stats_by_member.insert(*store, shard_stats);
        }
    }
    let of_bank = |name: &str| -> BTreeMap<StoreId, &Checksums> {
        peer_checksums.iter().filter_map(|(store, all)| Some((*store, all.get(name)?))).collect()
    };

    for (name, local) in sync_digest_checksums(master).await {
        let bank = BankName::ALL.into_iter().find(|bank| bank.as_str() == name);
        let (peers, mut digest) = (of_bank(&name), Checksum::ZERO);
        local.values().for_each(|sum| digest ^= *sum);
        let shard_stats = |store| stats_by_member.get(&store)?.get(&bank?).copied();
        let lag = |store| {
            let remote = |slot| peers.get(&store)?.get(slot);
            local.iter().filter(|(slot, sum)| remote(*slot) != Some(*sum)).count()
                + shard_stats(store).map_or(0, |shard_stats| shard_stats.missing as usize)
        };
        let route = bank.map(|bank| view.routing.route(bank));
        let mut all = stats_by_member.keys().filter_map(|store| shard_stats(*store));
        let digest = all
            .all(|shard_stats| shard_stats.missing + shard_stats.surplus == 0)
            .then(|| digest.to_string());
        let shard_stats = shard_stats(view.store);
        status.add(&name, BankStatus { route, digest, rows: None, shard_stats }, &others, lag);
    }
    for bank in master.banks.all() {
        let (name, stats) = (bank.name.as_str(), bank.stats().await?);
        let (peers, route) = (of_bank(name), Some(view.routing.route(bank.name)));
        let digest = stats.digest(&peers).map(|digest| digest.to_string());
        let lag = |store| stats.lag(store, peers.get(&store).copied());
        status.add(
            name,
            BankStatus { route, digest, rows: Some(stats.rows), shard_stats: None },
            &others,
            lag,
        );
    }
    Ok(status)
}

/// The checksums that this master reports to a peer.
pub(crate) async fn local_checksums(master: &Master) -> Result<BankChecksums> {
    let mut by_bank = sync_digest_checksums(master).await;
    for bank in master.banks.all() {
        by_bank.insert(bank.name.to_string(), bank.stats().await?.checksums);
    }
    Ok(by_bank)
}

impl Status {
    fn add(
        &mut self,
        name: &str,
        bank: BankStatus,
        others: &[(MemberId, StoreId)],
        lag: impl Fn(StoreId) -> usize,
    ) {
        self.banks.insert(name.into(), bank);
        for (member, store) in others {
            if let Some(peer) = self.peers.get_mut(member) {
                peer.lag.insert(name.into(), lag(*store));
            }
        }
    }
}

async fn query_peer(
    master: &Master,
    store: StoreId,
) -> Result<(BankChecksums, BTreeMap<BankName, ShardStats>)> {
    let peer = master.cluster.peer(store).context("it is not linked; see cluster.members")?;
    let both = try_join(peer.sender.call(GetChecksums {}), peer.sender.call(GetShardStats {}));
    let answer = tokio::time::timeout(REPLY_TIMEOUT, both).await;
    Ok(answer.ok().context("it did not answer in time")??)
}

async fn sync_digest_checksums(master: &Master) -> BankChecksums {
    let sync_digest = master.sync_digest.clone();
    let mut checksums = blocking(move || sync_digest.checksums()).await;
    checksums.insert("plans".into(), [(0, Checksum::of(&[&master.raft.encoded_plans()]))].into());
    checksums
}
