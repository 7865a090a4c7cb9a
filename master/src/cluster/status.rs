//! The answer of `cluster.status`: each bank's digest, and how far each peer lags.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use brine_common::service::blocking;
use brine_wire::banks::{BankName, Sum, SumUp, Sums};
use brine_wire::shards::{AskHeld, Held};
use brine_wire::{MemberId, StoreId};
use futures_util::future::{join_all, try_join};
use serde::Serialize;

use super::{Route, View};
use crate::service::Master;

/// How long a peer has to answer.
const PATIENCE: Duration = Duration::from_secs(3);

/// What one master holds, by the name of the bank.
type Holdings = BTreeMap<String, Sums>;

#[derive(Debug, Serialize)]
pub(crate) struct Status {
    id: MemberId,
    banks: BTreeMap<String, BankStatus>,
    pub(crate) peers: BTreeMap<MemberId, PeerStatus>,
}

#[derive(Debug, Serialize)]
struct BankStatus {
    /// Absent for what consensus keeps.
    #[serde(skip_serializing_if = "Option::is_none")]
    route: Option<Route>,
    /// None where a part of the bank has no owner within reach, or a chunk is not yet in its place.
    digest: Option<String>,
    /// How many this master holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    rows: Option<u64>,
    /// For a bank of inventories.
    #[serde(flatten)]
    held: Option<Held>,
}

#[derive(Debug, Serialize)]
pub(crate) struct PeerStatus {
    pub(crate) connected: bool,
    pub(crate) problem: Option<String>,
    /// How many events of this master's log it is not known to have.
    pub(crate) event_lag: Option<u64>,
    /// For each bank, in how many of its 256 slots the peer is not known to have what this master
    /// has, and how many chunks of its share it lacks.
    pub(crate) lag: BTreeMap<String, usize>,
}

pub(crate) async fn status(master: &Master) -> Result<Status> {
    let view = master.cluster.look(View::clone);
    let others = view.others();
    let answers = join_all(others.iter().map(|(_, store)| ask(master, *store))).await;
    let mut status = Status { id: view.member.clone(), banks: [].into(), peers: [].into() };
    let mut holdings = BTreeMap::new();
    let mut shares = BTreeMap::from([(view.store, master.registry.held(&master.cluster).await)]);
    for ((member, store), answer) in others.iter().zip(answers) {
        let problem = match &answer {
            Ok(_) => {
                view.link_to(*store).and_then(|(_, it)| view.routing.differences(&it.greeting))
            }
            Err(error) => Some(format!("{error:#}")),
        };
        let event_lag = master.events.lag_of(*store);
        let peer = PeerStatus { connected: answer.is_ok(), problem, event_lag, lag: [].into() };
        status.peers.insert(member.clone(), peer);
        if let Ok((sums, held)) = answer {
            holdings.insert(*store, sums);
            shares.insert(*store, held);
        }
    }
    let of_bank = |name: &str| -> BTreeMap<StoreId, &Sums> {
        holdings.iter().filter_map(|(store, all)| Some((*store, all.get(name)?))).collect()
    };

    for (name, own) in catalog_sums(master).await {
        let bank = BankName::ALL.into_iter().find(|bank| bank.as_str() == name);
        let (peers, mut digest) = (of_bank(&name), Sum::ZERO);
        own.values().for_each(|sum| digest ^= *sum);
        let held = |store| shares.get(&store)?.get(&bank?).copied();
        let lag = |store| {
            let theirs = |slot| peers.get(&store)?.get(slot);
            own.iter().filter(|(slot, sum)| theirs(*slot) != Some(*sum)).count()
                + held(store).map_or(0, |held| held.lacking as usize)
        };
        let route = bank.map(|bank| view.routing.route(bank));
        let mut all = shares.keys().filter_map(|store| held(*store));
        let digest = all.all(|held| held.lacking + held.surplus == 0).then(|| digest.to_string());
        let held = held(view.store);
        status.add(&name, BankStatus { route, digest, rows: None, held }, &others, lag);
    }
    for bank in master.banks.all() {
        let (name, tally) = (bank.name.as_str(), bank.tally().await?);
        let (peers, route) = (of_bank(name), Some(view.routing.route(bank.name)));
        let digest = tally.digest(&peers).map(|digest| digest.to_string());
        let lag = |store| tally.lag(store, peers.get(&store).copied());
        status.add(
            name,
            BankStatus { route, digest, rows: Some(tally.rows), held: None },
            &others,
            lag,
        );
    }
    Ok(status)
}

/// What this master tells a peer that asks.
pub(super) async fn sum_up(master: &Master) -> Result<Holdings> {
    let mut holdings = catalog_sums(master).await;
    for bank in master.banks.all() {
        holdings.insert(bank.name.to_string(), bank.tally().await?.sums);
    }
    Ok(holdings)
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

async fn ask(master: &Master, store: StoreId) -> Result<(Holdings, BTreeMap<BankName, Held>)> {
    let peer = master.cluster.peer(store).context("it is not linked; see cluster.members")?;
    let both = try_join(peer.sender.call(SumUp {}), peer.sender.call(AskHeld {}));
    let answer = tokio::time::timeout(PATIENCE, both).await;
    Ok(answer.ok().context("it did not answer in time")??)
}

async fn catalog_sums(master: &Master) -> Holdings {
    let catalog = master.catalog.clone();
    let mut sums = blocking(move || catalog.sums()).await;
    sums.insert("plans".into(), [(0, Sum::of(&[&master.council.bequest()]))].into());
    sums
}
