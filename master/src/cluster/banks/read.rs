//! Cluster-wide reads of a bank, which return either a complete result or an error.
//!
//! Every reachable member is asked, because any of them may hold a write that the owners do not
//! have yet. Owners are asked last, so a group that is handed off during the read is seen on one
//! side or the other.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use brine_runtime::clock::Timestamp;
use brine_transport::CallError;
use brine_wire::StoreId;
use brine_wire::peer::banks::{
    BankPage, BankQuery, Name, Pick, ReadBank, Row, RowBatch, Slot, Version, slot_of,
};
use futures_util::future::join_all;

use super::Bank;
use super::pages::name;
use super::pins::{Pin, PinPurpose};
use super::placement::{Placement, SLOTS};
use super::repair::Walk;
use super::sync::ReadError;
use crate::cluster::membership::{Peer, View};

/// How many times a read that a peer refuses is attempted, `RETRY_DELAY` apart. Members learn of a
/// new member list at slightly different times.
const MAX_ATTEMPTS: usize = 20;
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// How long a read waits for the first connection attempts after startup. Without its peers, a
/// master would return rows that were deleted while it was down.
const DIAL_TIMEOUT: Duration = Duration::from_secs(1);

/// One page of the result of a [`Pick`].
#[derive(Debug, Default)]
pub(crate) struct PickPage {
    /// The requested row, by group. Groups without it are omitted.
    pub(crate) rows: BTreeMap<Name, Row>,
    /// The `from` of the next page, if any. It may be set even when `rows` is empty.
    pub(crate) next: Option<Name>,
}

/// Which members did not answer a read, and which slots those that did answer cover.
#[derive(Default)]
struct Responders {
    absent: BTreeSet<StoreId>,
    covered: BTreeSet<Slot>,
}

impl Bank {
    /// Copies a group to this master from every member that has part of it, and pins it. If the
    /// group is still missing afterwards, it does not exist in the cluster.
    pub(crate) async fn fetch_group(&self, group: &[u8]) -> Result<Pin> {
        let (slot, pinned) = (slot_of(group), group.to_vec());
        let pin = self.with_replica(move |replica| replica.pin(&pinned, PinPurpose::Reading)).await;
        let attempt = || async {
            let placement = self.replica.placement();
            let covered =
                self.with_replica(|replica| replica.store.read(|it| it.covered())).await?;
            let mut responders = Responders { covered, ..Responders::default() };
            for store in placement.others_owners_last(slot) {
                let walk = |peer: Peer| {
                    let id = placement.id;
                    async move { self.walk(&peer, id, Walk::of_group(name(group))).await }
                };
                match self.call_member(store, walk).await? {
                    Some(covered) => responders.covered.extend(covered),
                    None => drop(responders.absent.insert(store)),
                }
            }
            Ok((
                (),
                placement.check_complete(&[slot].into(), &responders.absent, &responders.covered),
            ))
        };
        self.read_with_retries(attempt).await.map(|()| pin)
    }

    /// Reads one page of a [`Pick`] across the cluster, without storing anything locally.
    pub(crate) async fn pick(&self, pick: &Pick) -> Result<PickPage> {
        self.read_with_retries(|| self.pick_once(pick, Err)).await
    }

    /// Like [`pick`](Self::pick), but returns what the responding members have, even if incomplete.
    pub(crate) async fn pick_best_effort(&self, pick: &Pick) -> Result<PickPage> {
        Ok(self.pick_once(pick, |_| Ok(None)).await?.0)
    }

    /// Retries `attempt` while it fails. It returns a result and, if that is incomplete, the
    /// reason, which is not retried.
    async fn read_with_retries<T, Attempt>(&self, attempt: impl Fn() -> Attempt) -> Result<T>
    where
        Attempt: Future<Output = Result<(T, Result<(), String>)>>,
    {
        let read = async {
            let has_dialled = |view: &View| view.has_dialled_all().then_some(());
            let _ = tokio::time::timeout(DIAL_TIMEOUT, self.cluster.wait_for(has_dialled)).await;
            let _permit = self.read_permits.acquire().await?;
            let mut attempts = 1;
            loop {
                self.check_readable().map_err(|why| anyhow!(why))?;
                match attempt().await {
                    Ok((answer, completeness)) => {
                        return completeness.map(|()| answer).map_err(|why| anyhow!(why));
                    }
                    Err(error) if attempts == MAX_ATTEMPTS => return Err(error),
                    Err(_) => attempts += 1,
                }
                tokio::time::sleep(RETRY_DELAY).await;
            }
        };
        read.await.with_context(|| format!("cannot read the bank {}", self.name))
    }

    /// Fails on a non-member unless it is standalone, and when a reachable member routes this bank
    /// differently.
    fn check_readable(&self) -> Result<(), String> {
        self.cluster.with_view(|view| match view.member_list() {
            None if !view.is_serving() => view.check_quorum(),
            _ => view.check_routing(self.name),
        })
    }

    /// `on_refusal` decides whether a member's error fails the read or counts as no answer.
    async fn pick_once(
        &self,
        pick: &Pick,
        on_refusal: fn(anyhow::Error) -> Result<Option<BankPage>>,
    ) -> Result<(PickPage, Result<(), String>)> {
        let placement = self.replica.placement();
        let (_, reachable) = self.cluster.with_view(|view| self.topology(view));
        let others =
            match self.with_replica(move |replica| replica.has_everything(&reachable)).await? {
                true => Vec::new(),
                false => placement.others().collect(),
            };
        let (mut pages, mut responders) = (Vec::new(), Responders::default());
        let phases = [(!placement.is_fully_replicated(), false), (placement.has_owners(), true)];
        for (_, owned) in phases.into_iter().filter(|(is_needed, _)| *is_needed) {
            let query = BankQuery::Pick { pick: pick.clone(), owned };
            for (store, page) in self.query_members(&placement, &others, query).await {
                let Some(mut page) = page.or_else(on_refusal)? else {
                    responders.absent.insert(store);
                    continue;
                };
                responders.covered.extend(page.covered.extract_if(.., |_| owned));
                pages.push(page);
            }
        }
        let slots = match &pick.among {
            Some(groups) => groups.iter().map(|group| slot_of(group)).collect(),
            None => SLOTS.collect(),
        };
        let picked = merge_pages(pages, self.replica.expiry_cutoff(Timestamp::now()).touched);
        Ok((picked, placement.check_complete(&slots, &responders.absent, &responders.covered)))
    }

    /// Runs the query locally and on each of `others`.
    async fn query_members(
        &self,
        placement: &Placement,
        others: &[StoreId],
        query: BankQuery,
    ) -> Vec<(StoreId, Result<Option<BankPage>>)> {
        let request = &ReadBank { bank: self.name, placement: placement.id, query };
        let remote = join_all(others.iter().map(|&store| async move {
            let call = |peer: Peer| async move { Ok(peer.sender.call(request.clone()).await?) };
            (store, self.call_member(store, call).await)
        }));
        let ReadBank { placement: id, query, .. } = request.clone();
        let (local, remote) =
            tokio::join!(self.with_replica(move |it| it.page(id, &query)), remote);
        remote.into_iter().chain([(placement.local, local.map(Some))]).collect()
    }

    /// Returns `None` if the member is unreachable.
    async fn call_member<T, Answer>(
        &self,
        store: StoreId,
        ask: impl Fn(Peer) -> Answer,
    ) -> Result<Option<T>>
    where
        Answer: Future<Output = Result<T, ReadError>>,
    {
        let Some(peer) = self.cluster.peer(store) else { return Ok(None) };
        let member = peer.member.clone();
        match ask(peer).await {
            Err(ReadError::Peer(CallError::Link(_))) => Ok(None),
            answer => answer.map(Some).with_context(|| format!("asking {member}")),
        }
    }
}

/// Merges pages by the store's rules. The result ends where the shortest page ends.
pub(super) fn merge_pages(pages: Vec<BankPage>, expiry_cutoff: Timestamp) -> PickPage {
    let next = pages.iter().filter_map(|page| Some(page.next.as_ref()?.group.clone())).min();
    let mut groups = BTreeMap::<Name, (u64, Option<Version>, Option<Row>)>::new();
    for RowBatch { group, head, rows } in pages.into_iter().flat_map(|page| page.batches) {
        if next.as_ref().is_none_or(|next| group < *next) {
            let (touched, floor, best) = groups.entry(group).or_default();
            (*touched, *floor) = (head.touched.max(*touched), head.floor.max(*floor));
            *best = best.take().into_iter().chain(rows).max_by_key(|row| row.stamp);
        }
    }
    let rows = groups.into_iter().filter_map(|(group, (touched, floor, row))| {
        Some((group, row.filter(|row| touched >= expiry_cutoff.0 && Some(row.stamp.0) > floor)?))
    });
    PickPage { rows: rows.collect(), next }
}
