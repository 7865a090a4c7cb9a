//! All that an outbox knows apart from its events, and the changes that lead from one state to the
//! next. Every process that applies the same changes has the same ledger.

use std::ops::Range;

use brine_wire::cluster::Destination;
use brine_wire::events::{AgeClock, Mark, Reading, StreamId};
use brine_wire::{MasterIdentity, StoreId};
use serde::{Deserialize, Serialize};

use super::Audience;
use super::keys::KeyUse;

/// How many routes, and how many stores, are remembered. The oldest makes room.
const ROUTES: usize = 128;

/// A place between two events.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Position {
    pub(super) mark: Mark,
    /// About how much the journal had written by then.
    pub(super) bytes: u64,
}

impl Position {
    pub(super) fn count(self) -> u64 {
        self.mark.count
    }
}

/// Events are numbered from 0, and keep their numbers when the stream gets a new name.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Ledger {
    pub(super) stream: StreamId,
    pub(super) clock: AgeClock,
    pub(super) written: u64,
    /// The queue lies between these two.
    pub(super) floor: Position,
    pub(super) head: Position,
    /// No master is owed anything below this, not even the news of a loss. The events from here to
    /// the floor were dropped.
    pub(super) done: u64,
    /// The latest run of events that expired before any master had them.
    pub(super) unheard: Range<u64>,
    /// Every event for one master below this has been given to one.
    pub(super) claimed: u64,
    /// The claims whose events are not yet secured, oldest first.
    claims: Vec<Claim>,
    routes: Vec<Route>,
    /// The stores that have been met, also those that no route leads to any more.
    seen: Vec<StoreId>,
    /// Those of them whose masters have since been met with another store.
    replaced: Vec<StoreId>,
    progress: Vec<Progress>,
    /// How far all of a destination has come: a lone master, or every member of a cluster.
    secured: Vec<(Destination, Position)>,
}

/// The events for one master in this range may have been sent to `to`, so no other gets them.
/// A cluster counts as one master.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Claim {
    pub(super) to: Destination,
    pub(super) from: Position,
    pub(super) until: u64,
}

/// An address has led to this master.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Route {
    pub(super) address: String,
    pub(super) master: MasterIdentity,
}

/// A store has acknowledged this much, when the stream had this name.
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
    /// The frame's events go at the end of the queue.
    Queued {
        head: Position,
        keys: Vec<KeyUse>,
    },
    Met(Route),
    Claimed(Claim),
    Acknowledged(Progress),
    Secured(Destination, Position),
    /// All who should have the events below this have them.
    Done(Position),
    /// The events below this are given up, to make room.
    Evicted(Position),
    /// The events below this are given up, for their age.
    Expired(Position),
    /// A master knows another history under the stream's name.
    Renamed(StreamId),
    /// The journal goes on in the next segment.
    Sealed,
}

impl Ledger {
    pub(super) fn new(stream: StreamId, now: Reading) -> Self {
        let origin = Position { mark: Mark::ORIGIN, bytes: 0 };
        Self {
            stream,
            clock: AgeClock::new(now),
            written: 0,
            floor: origin,
            head: origin,
            done: 0,
            unheard: 0..0,
            claimed: 0,
            claims: Vec::new(),
            routes: Vec::new(),
            seen: Vec::new(),
            replaced: Vec::new(),
            progress: Vec::new(),
            secured: Vec::new(),
        }
    }

    pub(super) fn apply(&mut self, change: &Change) {
        match change {
            Change::Tick(clock) => self.clock = *clock,
            Change::Queued { head, .. } => self.head = *head,
            Change::Met(route) => self.meet(route),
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
            Change::Secured(destination, position) => {
                self.secured.retain(|(other, _)| other != destination);
                self.secured.push((*destination, *position));
                self.release(*position, |claim| claim.to == *destination);
            }
            Change::Done(position) => {
                self.done = position.count();
                self.raise_floor(*position);
            }
            Change::Evicted(position) => self.raise_floor(*position),
            Change::Expired(position) => self.expire(*position),
            Change::Renamed(stream) => self.stream = *stream,
            Change::Sealed => {}
        }
    }

    pub(super) fn knows(&self, route: &Route) -> bool {
        self.routes.contains(route)
    }

    /// Whether this is where the address led when it was last followed.
    pub(super) fn is_latest(&self, route: &Route) -> bool {
        self.routes.iter().rfind(|known| known.address == route.address) == Some(route)
    }

    pub(super) fn is_replaced(&self, store: StoreId) -> bool {
        self.replaced.contains(&store)
    }

    pub(super) fn progress(&self, store: StoreId) -> Option<Progress> {
        self.progress.iter().find(|progress| progress.store == store).copied()
    }

    /// Who alone gets this event for one master, unless it is secured there.
    pub(super) fn claimant(&self, number: u64) -> Option<Destination> {
        let covers = |claim: &&Claim| (claim.from.count()..claim.until).contains(&number);
        self.claims.iter().find(covers).map(|claim| claim.to)
    }

    /// Whether this event for one master has a claimant that has not said that it has it.
    pub(super) fn is_in_doubt(&self, number: u64) -> bool {
        self.claimant(number).is_some_and(|to| count(self.furthest_of(|it| it == to)) <= number)
    }

    /// How far the master has come that is furthest ahead.
    pub(super) fn furthest(&self) -> Option<Position> {
        self.furthest_of(|_| true)
    }

    pub(super) fn furthest_of(&self, among: impl Fn(Destination) -> bool) -> Option<Position> {
        let chosen = self.progress.iter().filter(|progress| among(progress.destination));
        fastest(chosen.map(|progress| progress.position))
    }

    pub(super) fn secured(&self, destination: Destination) -> Option<Position> {
        self.secured.iter().find(|(known, _)| *known == destination).map(|(_, position)| *position)
    }

    /// How far the master behind an address has come, with all of its cluster.
    pub(super) fn reached(&self, address: &str) -> Option<Position> {
        let route = self.routes.iter().rfind(|route| route.address == address)?;
        self.secured(route.master.destination())
    }

    /// Some master has each event below this.
    pub(super) fn heard(&self) -> Position {
        let in_doubt = self.claims.iter().find_map(|claim| {
            let taken = self.furthest_of(|destination| destination == claim.to);
            fastest(taken.into_iter().chain([claim.from])).filter(|at| at.count() < claim.until)
        });
        let heard = slowest(in_doubt.map(Some).into_iter().chain([self.furthest()]));
        heard.filter(|at| at.count() > self.floor.count()).unwrap_or(self.floor)
    }

    /// All who should have the events below this have them.
    pub(super) fn settled(&self, audience: &Audience) -> Option<Position> {
        let reached = match audience {
            Audience::AnyOne => fastest(self.secured.iter().map(|(_, position)| *position)),
            Audience::All(addresses) => {
                slowest(addresses.iter().map(|address| self.reached(&address.to_string())))
            }
        };
        slowest(self.claims.first().map(|claim| Some(claim.from)).into_iter().chain([reached]))
    }

    /// An address leads to one master, or to the members of one cluster. A master with a new store
    /// has lost the old one, and inherits its claims. That can be only at first sight: later its
    /// mark may have passed those events, as being another's.
    fn meet(&mut self, route: &Route) {
        let new = &route.master;
        let first_sight = self.seen.extract_if(.., |store| *store == new.store).count() == 0;
        self.seen.push(new.store);
        self.seen.drain(..self.seen.len().saturating_sub(ROUTES));
        self.replaced.retain(|store| *store != new.store && self.seen.contains(store));
        let (claims, replaced) = (&mut self.claims, &mut self.replaced);
        self.routes.retain(|Route { address, master: old }| {
            if *address != route.address {
                return true;
            }
            if first_sight && old.member == new.member {
                let orphans = claims.iter_mut().filter(|claim| claim.to == old.destination());
                orphans.for_each(|claim| claim.to = new.destination());
                replaced.push(old.store);
            }
            old.destination() == new.destination() && old.member != new.member
        });
        self.routes.push(route.clone());
        self.routes.drain(..self.routes.len().saturating_sub(ROUTES));
        let masters = || self.routes.iter().map(|route| &route.master);
        self.progress.retain(|known| masters().any(|master| master.store == known.store));
        self.secured.retain(|(known, _)| masters().any(|master| master.destination() == *known));
    }

    fn expire(&mut self, position: Position) {
        let heard = self.heard().count();
        if heard < position.count() {
            let start = if self.unheard.end == heard { self.unheard.start } else { heard };
            self.unheard = start..position.count();
        }
        self.raise_floor(position);
    }

    fn raise_floor(&mut self, position: Position) {
        if position.count() > self.floor.count() {
            self.floor = position;
            self.release(position, |_| true);
        }
    }

    /// Ends the chosen claims as far as they lie below `position`.
    fn release(&mut self, position: Position, chosen: impl Fn(&Claim) -> bool) {
        self.claims.retain_mut(|claim| {
            if chosen(claim) && claim.from.count() < position.count() {
                claim.from = position;
            }
            claim.from.count() < claim.until
        });
    }
}

/// `None` if there are none, or if one has not begun.
fn slowest(positions: impl Iterator<Item = Option<Position>>) -> Option<Position> {
    positions.min_by_key(|position| position.map(Position::count)).flatten()
}

fn fastest(positions: impl Iterator<Item = Position>) -> Option<Position> {
    positions.max_by_key(|position| position.count())
}

/// How many events lie before a place. One that has not begun has none.
pub(super) fn count(position: Option<Position>) -> u64 {
    position.map_or(0, Position::count)
}
