//! The log in a cluster: copying from the peers, being read by them, and telling a minion when
//! they all have its events.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use brine_common::service::blocking;
use brine_common::transport::Responder;
use brine_wire::events::{ConfirmCopies, Excerpt, ReadLog};
use brine_wire::{MemberId, StoreId};
use tokio::time::timeout;

use super::EventLog;
use super::store::Input;
use crate::cluster::{CatchingUp, Cluster, Peer, Trouble, View};

/// How long a minion's question waits for a member that is linked and behind.
const CONFIRMATION: Duration = Duration::from_secs(30);

/// The `seq` up to which each peer has this log's events on its disk.
pub(super) type Readers = BTreeMap<StoreId, u64>;

impl EventLog {
    /// Copies a peer's log for as long as the link lasts.
    pub(crate) async fn follow(
        &self,
        cluster: &Cluster,
        peer: &Peer,
        mut catching_up: CatchingUp,
    ) -> Infallible {
        let mut trouble = Trouble::default();
        loop {
            let Err(error) = self.copy(cluster, peer, &mut catching_up, &mut trouble).await;
            trouble.bear("events", peer, &error).await;
        }
    }

    /// Answers the peer that has this store.
    pub(crate) async fn excerpt(&self, reader: StoreId, read: ReadLog) -> Result<Excerpt> {
        let (mut ends, store) = (self.0.end.clone(), self.0.store.clone());
        let place = blocking(move || store.place(read.after)).await?;
        self.0.readers.send_modify(|readers| readers.extend([(reader, place)]));
        let end = *ends.wait_for(|end| *end > place || !read.follow).await?;
        let store = self.0.store.clone();
        blocking(move || store.excerpt(place, end)).await
    }

    /// How many of this log's events a peer is not known to have, if it has asked since the start.
    pub(crate) fn lag_of(&self, reader: StoreId) -> Option<u64> {
        let place = *self.0.readers.borrow().get(&reader)?;
        Some(self.end().saturating_sub(place))
    }

    /// Answers a minion's [`ConfirmCopies`].
    pub(crate) fn confirm(&self, cluster: &Cluster, responder: Responder) {
        // The peers that were never read may have been removed since.
        self.review(cluster);
        let (last, mut readers) = (*self.0.end.borrow(), self.0.readers.subscribe());
        let cluster = cluster.clone();
        tokio::spawn(async move {
            let have_it = |readers: &Readers| {
                let has_it = |(_, store): &(MemberId, _)| readers.get(store) >= Some(&last);
                cluster.look(View::others).iter().all(has_it)
            };
            let one_is_away = |view: &View| {
                view.others().iter().any(|(_, store)| !view.reaches(*store)).then_some(())
            };
            let outcome = async {
                tokio::select! {
                    biased;
                    confirmed = readers.wait_for(have_it) => confirmed.is_ok(),
                    () = cluster.wait_for(one_is_away) => false,
                }
            };
            responder.reply::<ConfirmCopies>(&(timeout(CONFIRMATION, outcome).await == Ok(true)));
        });
    }

    fn review(&self, cluster: &Cluster) {
        self.0.catch_up.review(cluster.look(View::others).iter().map(|(member, _)| member));
    }

    async fn copy(
        &self,
        cluster: &Cluster,
        peer: &Peer,
        catching_up: &mut CatchingUp,
        trouble: &mut Trouble,
    ) -> Result<Infallible> {
        let mut pass = Some(self.0.catch_up.begin());
        let (store, member) = (self.0.store.clone(), peer.member.clone());
        let (mut after, mut goal) = (blocking(move || store.bookmark(&member)).await?, None);
        loop {
            let excerpt = peer.sender.call(ReadLog { after, follow: goal.is_some() }).await?;
            let is_all = excerpt.until.seq >= *goal.get_or_insert(excerpt.last);
            after = Some(excerpt.until);
            // Passing the peer's own events once more after a restart costs less than a sync now.
            if !excerpt.entries.is_empty() {
                let is_history = cluster.look(|view| !view.papers.caught_up);
                let input = Input::Copy { peer: peer.member.clone(), excerpt, is_history };
                self.0.inbox.flush(Some(input)).await.context("the event log has stopped")??;
                trouble.end();
            }
            if let Some(pass) = pass.take_if(|_| is_all) {
                trouble.end();
                pass.finish(&peer.member);
                self.review(cluster);
                catching_up.done();
            }
        }
    }
}
