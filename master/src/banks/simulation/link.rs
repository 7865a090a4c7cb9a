//! One master following another, a message at a time, so that anything can happen in between.

use anyhow::Result;
use brine_common::clock::Timestamp;
use brine_wire::StoreId;
use brine_wire::banks::{Batch, Page, Parcel, Query, Survey};

use super::Planted;
use super::node::BATCH_SIZE;
use crate::banks::repair::{Repair, Walk};
use crate::banks::replica::Replica;

#[derive(Default)]
pub(super) struct Link {
    stored: u64,
    batch: Option<Batch>,
    round: Option<(Repair, Flight)>,
}

/// The message of a round that is on its way.
enum Flight {
    AskingSurvey,
    Survey(Survey),
    AskingPage(Walk, Query),
    Page(Walk, Page),
}

pub(super) struct Ends<'a> {
    pub(super) follower: &'a Replica,
    pub(super) source: &'a Replica,
    /// By the follower's clock.
    pub(super) now: Timestamp,
    pub(super) planted: Option<Planted>,
}

impl Link {
    /// Both requests fail, and are made again.
    pub(super) fn lose_messages(&mut self) {
        (self.batch, self.round) = (None, None);
    }

    /// Whether the source has writes that the follower has not confirmed.
    pub(super) fn is_fed_by(&self, source: &Replica, follower: StoreId) -> bool {
        self.batch.is_some() || source.feed.borrow().waiting(follower).next().is_some()
    }

    pub(super) fn step_feed(&mut self, ends: &Ends<'_>) {
        let follower = ends.follower.placement().own;
        if let Some(Batch { mut parcels, through }) = self.batch.take() {
            ends.carry(&mut parcels);
            ends.follower.merge(&parcels, ends.now()).unwrap();
            self.stored = through;
        } else {
            ends.source.feed.send_modify(|feed| feed.confirm(follower, self.stored));
            self.batch = ends.source.batch(follower).unwrap();
        }
    }

    /// Returns whether a round is under way.
    pub(super) fn step_repair(&mut self, ends: &Ends<'_>) -> bool {
        if ends.planted == Some(Planted::NoRepair) {
            return false;
        }
        let placement = ends.follower.placement().id;
        self.round = match self.round.take() {
            // A refusal ends the round. It comes while the two have different rolls.
            Some((mut repair, flight)) => {
                ends.deliver(&mut repair, flight).ok().map(|it| (repair, it))
            }
            None => {
                Some((Repair::new(ends.source.placement().own, placement), Flight::AskingSurvey))
            }
        };
        !matches!(self.round, None | Some((_, Flight::AskingSurvey)))
    }
}

impl Ends<'_> {
    fn deliver(&self, repair: &mut Repair, flight: Flight) -> Result<Flight> {
        let walk = match flight {
            Flight::AskingSurvey => {
                let settled = match self.planted {
                    Some(Planted::OwnersConfirmUnseen) => self.source.store.read(|it| it.sums())?,
                    _ => repair.settled.clone(),
                };
                let follower = self.follower.placement().own;
                return self.source.survey(follower, repair.placement, settled).map(Flight::Survey);
            }
            Flight::AskingPage(walk, query) => {
                return Ok(Flight::Page(walk, self.source.page(repair.placement, &query)?));
            }
            Flight::Survey(survey) => repair.handle_survey(survey, self.follower).unwrap(),
            Flight::Page(mut walk, mut page) => {
                self.carry(&mut page.parcels);
                walk.handle_page(page, self.follower, self.now()).unwrap();
                walk
            }
        };
        match walk.query() {
            Some(query) => Ok(Flight::AskingPage(walk, query)),
            None => repair.finish(self.follower).map(|_| Flight::AskingSurvey),
        }
    }

    fn carry(&self, parcels: &mut [Parcel]) {
        assert!(parcels.iter().map(|parcel| parcel.rows.len().max(1)).sum::<usize>() <= BATCH_SIZE);
        if self.planted == Some(Planted::DeletionsStayHome) {
            parcels.iter_mut().for_each(|parcel| parcel.head.floor = None);
        }
    }

    fn now(&self) -> Timestamp {
        if self.planted == Some(Planted::ExpiredGroupsAreTaken) { Timestamp(0) } else { self.now }
    }
}
