//! Brings what this master holds into line with what it owns.
//!
//! One mechanism serves a registration, a change of members, a damaged disk and a change of route:
//! fetch what is lacking from whoever has it, and drop a chunk once all of its owners keep it.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::time::Duration;

use brine_common::service::{Complaint, blocking};
use brine_wire::peer_link::Arrival;
use brine_wire::shards::{ChunksLost, Custody};
use brine_wire::{ChunkHash, StoreId};
use futures_util::future::join_all;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::{Audit, Census, Placement, Shard};
use crate::cluster::{self, Peer, View};
use crate::service::Master;

/// The pause between rounds. It doubles, up to the longest, while nothing comes of them.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// The most lost chunks that one round reports.
const REPORTED: usize = 10_000;

/// Audits that run at once. The others wait, each with its minion's call.
const AUDITS: usize = 4;

/// Where a master's disk differs from its share.
pub(crate) struct Chores {
    pub(crate) placement: Placement,
    pub(crate) lacking: Vec<Arrival>,
    /// What it holds and does not own.
    pub(crate) surplus: Vec<Arrival>,
}

/// Runs for ever.
pub(crate) async fn keep(master: Master, audits: mpsc::UnboundedReceiver<Audit>) {
    tokio::select! {
        _ = follow_members(&master) => {}
        _ = do_chores(&master) => {}
        () = run_audits(&master, audits) => {}
    }
}

async fn follow_members(master: &Master) -> Infallible {
    loop {
        let placed = master.registry.place(&master.cluster).await;
        master.cluster.wait_for(|view| (Placement::of(view) != placed).then_some(())).await;
    }
}

async fn run_audits(master: &Master, mut audits: mpsc::UnboundedReceiver<Audit>) {
    let mut running = JoinSet::new();
    while let Some(audit) = audits.recv().await {
        if running.len() == AUDITS {
            running.join_next().await;
        }
        let master = master.clone();
        running.spawn(blocking(move || audit.carry_out(&master)));
    }
}

async fn do_chores(master: &Master) -> Infallible {
    let mut keeper = Keeper { master, unfound: HashSet::new(), complaint: Complaint::default() };
    let (mut pause, mut last_left) = (SHORTEST_PAUSE, 0);
    loop {
        let chores = master.registry.chores().await;
        let left = chores.lacking.len() + chores.surplus.len();
        pause = if left == last_left { (pause * 2).min(LONGEST_PAUSE) } else { SHORTEST_PAUSE };
        last_left = left;
        if left == 0 {
            keeper.unfound.clear();
            master.registry.new_chores().await;
        } else {
            keeper.round(chores).await;
            tokio::time::sleep(pause).await;
        }
    }
}

struct Keeper<'a> {
    master: &'a Master,
    /// What nobody had in the last round. A chunk that is on the move can escape one census.
    unfound: HashSet<ChunkHash>,
    complaint: Complaint,
}

impl Keeper<'_> {
    async fn round(&mut self, Chores { placement, lacking, mut surplus }: Chores) {
        let master = self.master;
        let hashes = lacking.iter().chain(&surplus).map(|arrival| arrival.chunk.hash);
        let census = Census::take(hashes.collect(), master).await;
        let all_owners = |Arrival { scope, chunk, .. }: &Arrival, least| {
            let owners = placement.owning_stores(Shard { scope, chunk: *chunk });
            owners.iter().all(|&owner| census.custody(owner, chunk.hash) >= Some(least))
        };
        surplus.retain(|arrival| all_owners(arrival, Custody::Kept));
        if !surplus.is_empty() {
            master.registry.release(placement.clone(), surplus).await;
        }

        let (mut sources, mut unfound) = (HashMap::<_, Vec<_>>::new(), Vec::new());
        for arrival in lacking {
            let holders = Vec::from_iter(census.holders(arrival.chunk.hash));
            let own = Some(placement.own_store()).filter(|own| holders.contains(own));
            match own.or_else(|| fastrand::choice(holders)) {
                Some(source) => sources.entry(source).or_default().push(arrival),
                None if all_owners(&arrival, Custody::Absent) => unfound.push(arrival),
                None => {}
            }
        }
        self.fetch(sources).await;
        self.report(unfound).await;
    }

    /// One peer at a time, which bounds the memory that it takes.
    async fn fetch(&mut self, sources: HashMap<StoreId, Vec<Arrival>>) {
        for (source, chunks) in sources {
            let scopes = chunks.iter().map(|arrival| arrival.scope.clone()).collect();
            let fetched = cluster::fetch(self.master, source, chunks).await;
            match self.master.registry.refill(scopes).await.and(fetched) {
                Ok(()) => self.complaint.clear(),
                Err(error) => self
                    .complaint
                    .warn(format!("cannot fetch a chunk that this master owns: {error:#}")),
            }
        }
    }

    async fn report(&mut self, unfound: Vec<Arrival>) {
        let now = unfound.iter().map(|arrival| arrival.chunk.hash).collect();
        let before = std::mem::replace(&mut self.unfound, now);
        let lost = unfound.into_iter().filter(|arrival| before.contains(&arrival.chunk.hash));
        let lost = Vec::from_iter(lost.take(REPORTED).map(|it| (it.scope, it.chunk.hash)));
        let cluster = &self.master.cluster;
        if lost.is_empty() || !cluster.look(View::is_serving) {
            return;
        }
        let peers =
            cluster.look(View::others).into_iter().filter_map(|(_, store)| cluster.peer(store));
        let tell = async |peer: Peer| peer.sender.call(ChunksLost(lost.clone())).await;
        join_all(peers.map(tell)).await;
        self.master.registry.lose(lost);
    }
}
