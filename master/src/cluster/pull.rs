//! Fetches from one peer the manifests and chunks that this master lacks.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use brine_common::transport::Address;
use brine_wire::peer_link::{Arrival, FetchChunks, FetchManifests, ScopeHead};
use brine_wire::{Manifest, Scope, StoreId};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::{CatchingUp, Peer, Trouble};
use crate::service::Master;
use crate::shards::{Census, Handover, Placement, Shard};

/// Small inventories are pulled and committed this many at a time.
const HEADS_PER_ROUND: usize = 1024;

/// Chunks are claimed a few at a time, so that peers that have the same ones share the work.
const RECORDS_PER_CLAIM: u32 = 20_000;

/// Requests under way at once. Their replies must fit the link's queue, at up to 8 MiB each.
const FETCHES: usize = 3;

/// The oldest arrivals are forgotten beyond this. Their chunks come with the head.
const ARRIVALS: usize = 8192;

/// How soon, in milliseconds, to look again at an inventory whose last chunks another link is
/// fetching or the peer is mending. It varies, so that one link cannot always claim them first.
const RECHECK: Range<u64> = 100..400;

/// What a peer has said that it has, and this master has not yet looked at.
#[derive(Default)]
pub(super) struct Wants {
    heads: BTreeMap<Scope, ScopeHead>,
    arrivals: VecDeque<Arrival>,
    /// All that the peer had when the link was made has been added.
    pub(super) has_heard_all: bool,
}

impl Wants {
    pub(super) fn add(&mut self, heads: Vec<ScopeHead>, arrivals: Vec<Arrival>) {
        self.heads.extend(heads.into_iter().map(|head| (head.scope.clone(), head)));
        self.arrivals.extend(arrivals);
        self.arrivals.drain(..self.arrivals.len().saturating_sub(ARRIVALS));
    }

    /// Adds heads that give way to whatever the peer has said since.
    pub(super) fn add_again(&mut self, heads: Vec<ScopeHead>) {
        for head in heads {
            self.heads.entry(head.scope.clone()).or_insert(head);
        }
    }

    fn take(&mut self) -> (Vec<ScopeHead>, Vec<Arrival>) {
        let heads = std::iter::from_fn(|| self.heads.pop_first()).take(HEADS_PER_ROUND);
        (heads.map(|(_, head)| head).collect(), self.arrivals.drain(..).collect())
    }

    fn is_met(&self) -> bool {
        self.has_heard_all && self.heads.is_empty()
    }

    fn is_empty(&self) -> bool {
        self.heads.is_empty() && self.arrivals.is_empty()
    }
}

#[derive(Clone)]
pub(super) struct Puller {
    pub(super) master: Master,
    pub(super) peer: Peer,
    pub(super) address: Address,
}

impl Puller {
    /// Heads that could not be fetched or stored are wanted again.
    pub(super) async fn run(
        &self,
        wants: &watch::Sender<Wants>,
        mut catching_up: CatchingUp,
    ) -> Result<Infallible> {
        let (mut changes, mut is_caught_up) = (wants.subscribe(), false);
        let (mut handover, mut trouble) = (Handover::default(), Trouble::default());
        loop {
            changes
                .wait_for(|wants| !wants.is_empty() || (wants.has_heard_all && !is_caught_up))
                .await
                .map(drop)?;
            let mut taken = Default::default();
            wants.send_modify(|wants| taken = wants.take());
            let (heads, mut arrivals) = taken;
            // On a busy fleet there is always more, so this is judged before the work is done.
            let is_all = wants.borrow().is_met();
            let placement = self.master.registry.atlas().placement.clone();
            arrivals.retain(|Arrival { scope, chunk, .. }| {
                placement.owns(Shard { scope, chunk: *chunk })
            });
            let round = async {
                self.fetch(arrivals).await?;
                self.adopt(heads.clone(), &placement, &mut handover).await
            };
            let unfinished = match round.await {
                Ok(unfinished) => unfinished,
                Err(error) => {
                    trouble.bear("inventories", &self.peer, &error).await;
                    wants.send_modify(|wants| wants.add_again(heads));
                    continue;
                }
            };
            // A round of arrivals alone may have had nothing to write.
            if unfinished.is_empty() && !heads.is_empty() {
                trouble.end();
            }
            if is_all && unfinished.is_empty() {
                is_caught_up = true;
                catching_up.done();
            }
            if !unfinished.is_empty() {
                let wait = Duration::from_millis(fastrand::u64(RECHECK));
                let news = async { changes.wait_for(|wants| !wants.is_empty()).await.map(drop) };
                let _ = tokio::time::timeout(wait, news).await;
                wants.send_modify(|wants| wants.add_again(unfinished));
            }
            handover.retain(|scope| wants.borrow().heads.contains_key(scope));
        }
    }

    /// Returns the heads that the peer still has, and this master still lacks.
    async fn adopt(
        &self,
        heads: Vec<ScopeHead>,
        placement: &Placement,
        handover: &mut Handover,
    ) -> Result<Vec<ScopeHead>> {
        let registry = &self.master.registry;
        let inventories = self.manifests(registry.newer(heads).await).await?;
        if inventories.is_empty() {
            return Ok(Vec::new());
        }
        let heads = inventories.iter().map(|(head, _)| head.clone()).collect();
        let (mut spread, mut ready): (Vec<_>, Vec<_>) =
            inventories.into_iter().partition(|(head, _)| placement.spreads(&head.scope));
        self.fetch(chunks(&ready).collect()).await?;
        if !spread.is_empty() {
            let census = self.fetch_share(&spread, placement).await?;
            ready.extend(spread.extract_if(.., |(head, manifest)| {
                handover.is_ready((&head.scope, manifest), self.peer.store, placement, &census)
            }));
        }
        registry.adopt(ready).await.map_err(|why| anyhow!(why))?;
        Ok(registry.newer(heads).await.into_iter().map(|(head, _)| head).collect())
    }

    /// Fetches what the peer has of this master's share, and returns who has what afterwards.
    async fn fetch_share(
        &self,
        inventories: &[(ScopeHead, Manifest)],
        placement: &Placement,
    ) -> Result<Census> {
        let hashes = Vec::from_iter(chunks(inventories).map(|arrival| arrival.chunk.hash));
        let census = Census::take(hashes.clone(), &self.master).await;
        let wanted =
            Vec::from_iter(chunks(inventories).filter(|Arrival { scope, chunk, .. }| {
                census.has(self.peer.store, chunk.hash)
                    && !census.has(placement.own_store(), chunk.hash)
                    && placement.owns(Shard { scope, chunk: *chunk })
            }));
        if wanted.is_empty() {
            return Ok(census);
        }
        self.fetch(wanted).await?;
        Ok(Census::take(hashes, &self.master).await)
    }

    /// Fills in the manifests that are not known here. A head that the peer has since replaced is
    /// left out: the news of its successor is on the way.
    async fn manifests(
        &self,
        heads: Vec<(ScopeHead, Option<Manifest>)>,
    ) -> Result<Vec<(ScopeHead, Manifest)>> {
        let (mut known, mut unknown) = (Vec::new(), Vec::new());
        for (head, manifest) in heads {
            match manifest {
                Some(manifest) => known.push((head, manifest)),
                None => unknown.push(head),
            }
        }
        while !unknown.is_empty() {
            let manifests = self.peer.sender.call(FetchManifests(unknown.clone())).await?;
            for (head, manifest) in answered(&mut unknown, manifests)? {
                ensure!(
                    manifest.hash() == head.version.manifest,
                    "it sent a wrong manifest for {}",
                    head.scope
                );
                known.push((head, manifest));
            }
        }
        Ok(known)
    }

    async fn fetch(&self, chunks: Vec<Arrival>) -> Result<()> {
        let (mut chunks, mut fetches) = (chunks.into_iter().peekable(), JoinSet::new());
        while chunks.peek().is_some() || !fetches.is_empty() {
            if chunks.peek().is_none() || fetches.len() == FETCHES {
                fetches.join_next().await.transpose()?.transpose()?;
                continue;
            }
            let mut records = 0;
            let some = std::iter::from_fn(|| {
                let next = chunks.next_if(|_| records < RECORDS_PER_CLAIM)?;
                // A small chunk counts as fifty records, which bounds the size of a request.
                records = records.saturating_add(next.chunk.records.max(50));
                Some(next)
            });
            let claimed = self.master.registry.claim(some.collect()).await;
            fetches.spawn(self.clone().fetch_claimed(claimed));
        }
        Ok(())
    }

    async fn fetch_claimed(self, mut claimed: Vec<Arrival>) -> Result<()> {
        while !claimed.is_empty() {
            let names =
                claimed.iter().map(|arrival| (arrival.scope.clone(), arrival.chunk)).collect();
            let bodies = self.peer.sender.call(FetchChunks(names)).await?;
            let bodies: Vec<_> = answered(&mut claimed, bodies)?
                .map(|(arrival, body)| (arrival, body.into_vec()))
                .collect();
            if let Some(line) = self.master.cluster.lines().get_mut(&self.address) {
                line.chunks_received += bodies.len() as u64;
            }
            self.master.registry.store(bodies).await.map_err(|why| anyhow!(why))?;
        }
        Ok(())
    }
}

/// Fetches chunks from a member into their scopes' windows. Nothing comes from one that is away.
pub(crate) async fn fetch(master: &Master, from: StoreId, chunks: Vec<Arrival>) -> Result<()> {
    let address = master.cluster.look(|view| Some(view.fellow(from)?.0.clone()));
    let Some((peer, address)) = master.cluster.peer(from).zip(address) else { return Ok(()) };
    Puller { master: master.clone(), peer, address }.fetch(chunks).await
}

fn chunks(inventories: &[(ScopeHead, Manifest)]) -> impl Iterator<Item = Arrival> {
    inventories.iter().flat_map(|(ScopeHead { scope, version, .. }, manifest)| {
        let (epoch, generation) = (version.epoch, version.generation);
        manifest.0.iter().map(move |&chunk| Arrival {
            scope: scope.clone(),
            epoch,
            generation,
            chunk,
        })
    })
}

/// Takes the questions that a reply covers off the front, and pairs them with the answers there are.
fn answered<Q, A>(
    asked: &mut Vec<Q>,
    answers: Vec<Option<A>>,
) -> Result<impl Iterator<Item = (Q, A)>> {
    ensure!((1..=asked.len()).contains(&answers.len()), "its reply does not fit the request");
    Ok(asked
        .drain(..answers.len())
        .zip(answers)
        .filter_map(|(question, answer)| Some((question, answer?))))
}
