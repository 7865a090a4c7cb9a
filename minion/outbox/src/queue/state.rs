//! The outbox's state apart from the events themselves, and the changes that update it. Processes
//! that apply the same changes have the same state.

use std::ops::Range;

use brine_wire::minion::events::{AgeClock, ClockReading, StreamId, StreamOffset};
use brine_wire::{Destination, MasterIdentity, StoreId};
use serde::{Deserialize, Serialize};

use super::Recipients;
use super::keys::KeyUse;

/// How many routes, and how many stores, are remembered. The oldest are evicted first.
const MAX_ROUTES: usize = 128;

/// A position between two events.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Position {
    #[serde(rename = "mark")]
    pub(super) offset: StreamOffset,
    /// Approximately how many bytes the journal had written at this position.
    pub(super) bytes: u64,
}

impl Position {
    pub(super) fn count(self) -> u64 {
        self.offset.count
    }
}

/// The state of an outbox. Events are numbered from 0, and keep their numbers when the stream gets
/// a new id.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct OutboxState {
    pub(super) stream: StreamId,
    pub(super) clock: AgeClock,
    pub(super) written: u64,
    /// The queued events are those from `floor` to `head`.
    pub(super) floor: Position,
    pub(super) head: Position,
    /// No master needs anything below this number, not even a gap notice. The events from here to
    /// `floor` were dropped.
    pub(super) done: u64,
    /// The latest range of events that expired before any master received them.
    #[serde(rename = "unheard")]
    pub(super) undelivered: Range<u64>,
    /// Every single-master event below this number has been claimed for a master.
    pub(super) claimed: u64,
    /// The claims whose events are not yet confirmed, oldest first.
    claims: Vec<Claim>,
    routes: Vec<Route>,
    /// The stores seen so far, including those that no route leads to any more.
    seen: Vec<StoreId>,
    /// The stores in `seen` whose master has since connected with a different store.
    replaced: Vec<StoreId>,
    progress: Vec<Progress>,
    /// The confirmed position of each destination: what a standalone master, or every member of a
    /// cluster, has received.
    #[serde(rename = "secured")]
    confirmed: Vec<(Destination, Position)>,
}

/// Reserves the single-master events in a range for `to`. They may have been sent there, so no
/// other destination gets them. A cluster counts as one master.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Claim {
    pub(super) to: Destination,
    pub(super) from: Position,
    pub(super) until: u64,
}

/// The master that was found at an address.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Route {
    pub(super) address: String,
    pub(super) master: MasterIdentity,
}

/// The position that a store has acknowledged, and the stream id at the time.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Progress {
    pub(super) store: StoreId,
    pub(super) destination: Destination,
    pub(super) stream: StreamId,
    pub(super) position: Position,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Change {
    Tick(AgeClock),
    /// Appends the frame's events to the queue.
    Queued {
        head: Position,
        keys: Vec<KeyUse>,
    },
    #[serde(rename = "Met")]
    RouteSeen(Route),
    Claimed(Claim),
    Acknowledged(Progress),
    #[serde(rename = "Secured")]
    Confirmed(Destination, Position),
    /// Every recipient has the events below this position.
    Done(Position),
    /// The events below this position were dropped to make room.
    Evicted(Position),
    /// The events below this position were dropped because of their age.
    Expired(Position),
    /// The stream gets a new id, because a master has a different history under the old one.
    #[serde(rename = "Renamed")]
    StreamReplaced(StreamId),
    /// The journal continues in the next segment.
    Sealed,
}

impl OutboxState {
    pub(super) fn new(stream: StreamId, now: ClockReading) -> Self {
        let origin = Position { offset: StreamOffset::ORIGIN, bytes: 0 };
        Self {
            stream,
            clock: AgeClock::new(now),
            written: 0,
            floor: origin,
            head: origin,
            done: 0,
            undelivered: 0..0,
            claimed: 0,
            claims: Vec::new(),
            routes: Vec::new(),
            seen: Vec::new(),
            replaced: Vec::new(),
            progress: Vec::new(),
            confirmed: Vec::new(),
        }
    }

    pub(super) fn apply(&mut self, change: &Change) {
        match change {
            Change::Tick(clock) => self.clock = *clock,
            Change::Queued { head, .. } => self.head = *head,
            Change::RouteSeen(route) => self.add_route(route),
            Change::Claimed(claim) => {
                let claimed = std::mem::replace(&mut self.claimed, claim.until);
                match self.claims.last_mut() {
                    Some(last) if last.to == claim.to && last.until == claimed => {
                        last.until = claim.until;
                    }
                    _ => self.claims.push(claim.clone()),
                }
            }
            Change::Acknowledged(progress) => {
                self.progress.retain(|other| other.store != progress.store);
                self.progress.push(*progress);
            }
            Change::Confirmed(destination, position) => {
                self.confirmed.retain(|(other, _)| other != destination);
                self.confirmed.push((*destination, *position));
                self.release_claims(*position, |claim| claim.to == *destination);
            }
            Change::Done(position) => {
                self.done = position.count();
                self.raise_floor(*position);
            }
            Change::Evicted(position) => self.raise_floor(*position),
            Change::Expired(position) => self.expire(*position),
            Change::StreamReplaced(stream) => self.stream = *stream,
            Change::Sealed => {}
        }
    }

    pub(super) fn has_route(&self, route: &Route) -> bool {
        self.routes.contains(route)
    }

    /// Whether this is the most recent route for its address.
    pub(super) fn is_latest_route(&self, route: &Route) -> bool {
        self.routes.iter().rfind(|known| known.address == route.address) == Some(route)
    }

    pub(super) fn is_replaced(&self, store: StoreId) -> bool {
        self.replaced.contains(&store)
    }

    pub(super) fn progress(&self, store: StoreId) -> Option<Progress> {
        self.progress.iter().find(|progress| progress.store == store).copied()
    }

    /// The destination that has claimed this single-master event, unless the event is already
    /// confirmed there.
    pub(super) fn claimant(&self, number: u64) -> Option<Destination> {
        let covers = |claim: &&Claim| (claim.from.count()..claim.until).contains(&number);
        self.claims.iter().find(covers).map(|claim| claim.to)
    }

    /// Whether this single-master event is claimed by a destination that has not acknowledged it.
    pub(super) fn is_in_doubt(&self, number: u64) -> bool {
        self.claimant(number)
            .is_some_and(|to| count(self.furthest_acknowledged_by(|it| it == to)) <= number)
    }

    /// The furthest position that any master has acknowledged.
    pub(super) fn furthest_acknowledged(&self) -> Option<Position> {
        self.furthest_acknowledged_by(|_| true)
    }

    pub(super) fn furthest_acknowledged_by(
        &self,
        among: impl Fn(Destination) -> bool,
    ) -> Option<Position> {
        let chosen = self.progress.iter().filter(|progress| among(progress.destination));
        max_position(chosen.map(|progress| progress.position))
    }

    pub(super) fn confirmed(&self, destination: Destination) -> Option<Position> {
        self.confirmed
            .iter()
            .find(|(known, _)| *known == destination)
            .map(|(_, position)| *position)
    }

    /// The position confirmed by the master at `address`, or by its whole cluster.
    pub(super) fn confirmed_at(&self, address: &str) -> Option<Position> {
        let route = self.routes.iter().rfind(|route| route.address == address)?;
        self.confirmed(route.master.destination())
    }

    /// The position below which every event has reached at least one master or been dropped.
    pub(super) fn delivered(&self) -> Position {
        let in_doubt = self.claims.iter().find_map(|claim| {
            let acknowledged = self.furthest_acknowledged_by(|destination| destination == claim.to);
            max_position(acknowledged.into_iter().chain([claim.from]))
                .filter(|at| at.count() < claim.until)
        });
        let delivered =
            min_position(in_doubt.map(Some).into_iter().chain([self.furthest_acknowledged()]));
        delivered.filter(|at| at.count() > self.floor.count()).unwrap_or(self.floor)
    }

    /// The position below which every recipient has every event.
    pub(super) fn fully_delivered(&self, recipients: &Recipients) -> Option<Position> {
        let reached = match recipients {
            Recipients::AnyOne => {
                max_position(self.confirmed.iter().map(|(_, position)| *position))
            }
            Recipients::All(addresses) => min_position(
                addresses.iter().map(|address| self.confirmed_at(&address.to_string())),
            ),
        };
        min_position(self.claims.first().map(|claim| Some(claim.from)).into_iter().chain([reached]))
    }

    /// Records a route. An address leads to one master, or to the members of one cluster. A master
    /// that appears with a new store has lost its old one, and inherits the old one's claims. That
    /// is only safe when the store is first seen: later its offset may have skipped those events as
    /// claimed by another.
    fn add_route(&mut self, route: &Route) {
        let new = &route.master;
        let is_new_store = self.seen.extract_if(.., |store| *store == new.store).count() == 0;
        self.seen.push(new.store);
        self.seen.drain(..self.seen.len().saturating_sub(MAX_ROUTES));
        self.replaced.retain(|store| *store != new.store && self.seen.contains(store));
        let (claims, replaced) = (&mut self.claims, &mut self.replaced);
        self.routes.retain(|Route { address, master: old }| {
            if *address != route.address {
                return true;
            }
            if is_new_store && old.member == new.member {
                let orphans = claims.iter_mut().filter(|claim| claim.to == old.destination());
                orphans.for_each(|claim| claim.to = new.destination());
                replaced.push(old.store);
            }
            old.destination() == new.destination() && old.member != new.member
        });
        self.routes.push(route.clone());
        self.routes.drain(..self.routes.len().saturating_sub(MAX_ROUTES));
        let masters = || self.routes.iter().map(|route| &route.master);
        self.progress.retain(|known| masters().any(|master| master.store == known.store));
        self.confirmed.retain(|(known, _)| masters().any(|master| master.destination() == *known));
    }

    fn expire(&mut self, position: Position) {
        let delivered = self.delivered().count();
        if delivered < position.count() {
            let start =
                if self.undelivered.end == delivered { self.undelivered.start } else { delivered };
            self.undelivered = start..position.count();
        }
        self.raise_floor(position);
    }

    fn raise_floor(&mut self, position: Position) {
        if position.count() > self.floor.count() {
            self.floor = position;
            self.release_claims(position, |_| true);
        }
    }

    /// Releases the parts of the chosen claims that lie below `position`.
    fn release_claims(&mut self, position: Position, chosen: impl Fn(&Claim) -> bool) {
        self.claims.retain_mut(|claim| {
            if chosen(claim) && claim.from.count() < position.count() {
                claim.from = position;
            }
            claim.from.count() < claim.until
        });
    }
}

/// Returns `None` if there are no positions, or if any is `None`.
fn min_position(positions: impl Iterator<Item = Option<Position>>) -> Option<Position> {
    positions.min_by_key(|position| position.map(Position::count)).flatten()
}

fn max_position(positions: impl Iterator<Item = Position>) -> Option<Position> {
    positions.max_by_key(|position| position.count())
}

/// The number of events before a position, or 0 for `None`.
pub(super) fn count(position: Option<Position>) -> u64 {
    position.map_or(0, Position::count)
}
