//! Replicates the event log: pulls from peers, serves their reads, and confirms to a minion that
//! every member has its events.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use brine_eventlog::LogInput;
use brine_runtime::daemon::blocking;
use brine_transport::Responder;
use brine_wire::minion::events::ConfirmReplication;
use brine_wire::peer::log::{LogBatch, ReadLog};
use brine_wire::{MemberId, StoreId};
use tokio::time::timeout;

use super::EventLog;
use crate::cluster::membership::{CatchingUp, Cluster, Peer, Retry, View};

/// How long a minion's request for confirmation waits for a connected member that is lagging.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(30);

/// How long a hook or a client's stream waits for a connected member to copy its events.
pub(super) const PEER_TIMEOUT: Duration = Duration::from_secs(2);

/// For each peer, the `seq` of this log up to which it has stored the events durably.
pub(super) type PeerPositions = BTreeMap<StoreId, u64>;

impl EventLog {
    /// Replicates a peer's log until the link closes.
    pub(crate) async fn replicate_from(
        &self,
        cluster: &Cluster,
        peer: &Peer,
        mut catching_up: CatchingUp,
    ) -> Infallible {
        let mut retry = Retry::default();
        loop {
            let Err(error) = self.pull(cluster, peer, &mut catching_up, &mut retry).await;
            retry.back_off("events", peer, &error).await;
        }
    }

    /// Serves a read from the peer whose store id is `reader`.
    pub(crate) async fn read_for_peer(&self, reader: StoreId, read: ReadLog) -> Result<LogBatch> {
        let (mut ends, store) = (self.0.end.clone(), self.0.store.clone());
        let position = blocking(move || store.resolve_cursor(read.after)).await?;
        self.0.peer_positions.send_modify(|positions| positions.extend([(reader, position)]));
        let end = *ends.wait_for(|end| *end > position || !read.follow).await?;
        let store = self.0.store.clone();
        blocking(move || store.read_batch(position, end)).await
    }

    /// How many of this log's events the peer has not acknowledged. `None` if it has not read since
    /// startup.
    pub(crate) fn lag_of(&self, reader: StoreId) -> Option<u64> {
        let position = *self.0.peer_positions.borrow().get(&reader)?;
        Some(self.end().saturating_sub(position))
    }

    /// Waits briefly for the connected peers whose copy of this log ends within `seqs`. One that is
    /// further behind is passed over, so a peer that hangs is waited for only once.
    pub(crate) async fn wait_for_peers(&self, cluster: &Cluster, seqs: Range<u64>) {
        let mut peers = cluster.with_view(View::others);
        peers.retain(|(_, store)| cluster.peer(*store).is_some());
        let is_copied = |positions: &PeerPositions| {
            peers.iter().all(|(_, store)| !seqs.contains(positions.get(store).unwrap_or(&0)))
        };
        let mut positions = self.0.peer_positions.subscribe();
        drop(timeout(PEER_TIMEOUT, positions.wait_for(is_copied)).await);
    }

    /// Answers a minion that asks whether every member has its events.
    pub(crate) fn confirm(&self, cluster: &Cluster, responder: Responder) {
        // Peers that were never read may have been removed from the cluster since.
        self.update_catch_up(cluster);
        let (last, mut positions) = (*self.0.end.borrow(), self.0.peer_positions.subscribe());
        let cluster = cluster.clone();
        tokio::spawn(async move {
            let all_replicated = |positions: &PeerPositions| {
                let is_replicated =
                    |(_, store): &(MemberId, _)| positions.get(store) >= Some(&last);
                cluster.with_view(View::others).iter().all(is_replicated)
            };
            let any_unreachable = |view: &View| {
                view.others().iter().any(|(_, store)| !view.is_reachable(*store)).then_some(())
            };
            let outcome = async {
                tokio::select! {
                    biased;
                    confirmed = positions.wait_for(all_replicated) => confirmed.is_ok(),
                    () = cluster.wait_for(any_unreachable) => false,
                }
            };
            responder.reply::<ConfirmReplication>(
                &(timeout(CONFIRM_TIMEOUT, outcome).await == Ok(true)),
            );
        });
    }

    fn update_catch_up(&self, cluster: &Cluster) {
        self.0.catch_up.update(cluster.with_view(View::others).iter().map(|(member, _)| member));
    }

    async fn pull(
        &self,
        cluster: &Cluster,
        peer: &Peer,
        catching_up: &mut CatchingUp,
        retry: &mut Retry,
    ) -> Result<Infallible> {
        let mut initial_sync = Some(self.0.catch_up.begin());
        let (store, member) = (self.0.store.clone(), peer.member.clone());
        let (mut after, mut initial_end) =
            (blocking(move || store.peer_cursor(&member)).await?, None);
        loop {
            let mut batch =
                peer.sender.call(ReadLog { after, follow: initial_end.is_some() }).await?;
            batch.order.take_if(|_| !self.0.maps_peers.load(Ordering::Relaxed));
            let is_caught_up = batch.until.seq >= *initial_end.get_or_insert(batch.last);
            after = Some(batch.until);
            // An empty batch only moves the cursor. Skipping the same events again after a restart
            // is cheaper than an fsync now, unless the order of the peer's log is recorded.
            if !batch.entries.is_empty() || batch.order.is_some() {
                let is_history = cluster.with_view(|view| !view.state.caught_up);
                let input = LogInput::Replicate { peer: peer.member.clone(), batch, is_history };
                self.0.queue.flush(Some(input)).await.context("the event log has stopped")??;
                retry.reset();
            }
            if let Some(initial_sync) = initial_sync.take_if(|_| is_caught_up) {
                retry.reset();
                initial_sync.finish(&peer.member);
                self.update_catch_up(cluster);
                catching_up.done();
            }
        }
    }
}
