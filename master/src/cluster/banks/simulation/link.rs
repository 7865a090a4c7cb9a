//! A simulated replication link. It delivers one message per step, so that faults can happen in
//! between.

use anyhow::Result;
use brine_runtime::clock::Timestamp;
use brine_wire::StoreId;
use brine_wire::peer::banks::{BankDigest, BankPage, BankQuery, RowBatch, TailBatch};

use super::InjectedBug;
use super::node::BATCH_SIZE;
use crate::cluster::banks::repair::{Repair, Walk};
use crate::cluster::banks::replica::Replica;

#[derive(Default)]
pub(super) struct Link {
    stored: u64,
    batch: Option<TailBatch>,
    round: Option<(Repair, InFlight)>,
}

/// The repair message that is in flight.
enum InFlight {
    DigestRequest,
    DigestReply(BankDigest),
    PageRequest(Walk, BankQuery),
    PageReply(Walk, BankPage),
}

pub(super) struct Endpoints<'a> {
    pub(super) follower: &'a Replica,
    pub(super) source: &'a Replica,
    /// The time on the follower's clock.
    pub(super) now: Timestamp,
    pub(super) bug: Option<InjectedBug>,
}

impl Link {
    /// Drops the in-flight feed and repair messages. Both requests will be sent again.
    pub(super) fn lose_messages(&mut self) {
        (self.batch, self.round) = (None, None);
    }

    /// Whether the source has writes that the follower has not acknowledged.
    pub(super) fn has_unacked_writes(&self, source: &Replica, follower: StoreId) -> bool {
        self.batch.is_some() || source.feed.borrow().pending(follower).next().is_some()
    }

    pub(super) fn step_feed(&mut self, ends: &Endpoints<'_>) {
        let follower = ends.follower.placement().local;
        if let Some(TailBatch { batches: mut row_batches, through }) = self.batch.take() {
            ends.transmit(&mut row_batches);
            ends.follower.merge(&row_batches, ends.now()).unwrap();
            self.stored = through;
        } else {
            ends.source.feed.send_modify(|feed| feed.ack(follower, self.stored));
            self.batch = ends.source.batch(follower).unwrap();
        }
    }

    /// Returns whether a repair round is in progress.
    pub(super) fn step_repair(&mut self, ends: &Endpoints<'_>) -> bool {
        if ends.bug == Some(InjectedBug::NoRepair) {
            return false;
        }
        let placement = ends.follower.placement().id;
        self.round = match self.round.take() {
            // A refusal ends the round. It happens while the two have different member lists.
            Some((mut repair, message)) => {
                ends.deliver(&mut repair, message).ok().map(|it| (repair, it))
            }
            None => Some((
                Repair::new(ends.source.placement().local, placement),
                InFlight::DigestRequest,
            )),
        };
        !matches!(self.round, None | Some((_, InFlight::DigestRequest)))
    }
}

impl Endpoints<'_> {
    fn deliver(&self, repair: &mut Repair, message: InFlight) -> Result<InFlight> {
        let walk = match message {
            InFlight::DigestRequest => {
                let synced = match self.bug {
                    Some(InjectedBug::OwnersAckWithoutCopying) => {
                        self.source.store.read(|it| it.checksums())?
                    }
                    _ => repair.synced.clone(),
                };
                let follower = self.follower.placement().local;
                return self
                    .source
                    .digest(follower, repair.placement, synced)
                    .map(InFlight::DigestReply);
            }
            InFlight::PageRequest(walk, query) => {
                return Ok(InFlight::PageReply(walk, self.source.page(repair.placement, &query)?));
            }
            InFlight::DigestReply(digest) => repair.handle_digest(digest, self.follower).unwrap(),
            InFlight::PageReply(mut walk, mut page) => {
                self.transmit(&mut page.batches);
                walk.handle_page(page, self.follower, self.now()).unwrap();
                walk
            }
        };
        match walk.query() {
            Some(query) => Ok(InFlight::PageRequest(walk, query)),
            None => repair.finish(self.follower).map(|_| InFlight::DigestRequest),
        }
    }

    fn transmit(&self, row_batches: &mut [RowBatch]) {
        assert!(
            row_batches.iter().map(|row_batch| row_batch.rows.len().max(1)).sum::<usize>()
                <= BATCH_SIZE
        );
        if self.bug == Some(InjectedBug::DeletionsNotReplicated) {
            row_batches.iter_mut().for_each(|row_batch| row_batch.head.floor = None);
        }
    }

    fn now(&self) -> Timestamp {
        if self.bug == Some(InjectedBug::ExpiredGroupsAccepted) { Timestamp(0) } else { self.now }
    }
}
