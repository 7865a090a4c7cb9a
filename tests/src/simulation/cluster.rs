//! The simulated masters, of which all but the first may be a cluster, and what its members do
//! among themselves.

use std::ops::Range;

use brine_wire::cluster::FoundingId;
use brine_wire::events::{EventId, Reading, StreamId};
use fastrand::Rng;

use super::judge::Violation;
use super::master::Master;
use super::{Planted, Scenario};

pub(super) struct Masters {
    pub(super) all: Vec<Master>,
    scenario: Scenario,
}

impl Masters {
    /// The first master is always alone. The second is too, until it founds the cluster.
    pub(super) const MOST: usize = 4;

    pub(super) fn new(scenario: Scenario, rng: &mut Rng) -> Self {
        Self { all: ["m0", "m1"].map(|name| Master::new(name, scenario, rng)).into(), scenario }
    }

    /// The masters that count as one with this one.
    pub(super) fn fellows(&self, master: usize) -> Range<usize> {
        if master == 0 { 0..1 } else { 1..self.all.len() }
    }

    /// Adds a member, if there is room for one.
    pub(super) fn grow(&mut self, rng: &mut Rng) {
        if self.scenario.cluster && self.all.len() < Self::MOST {
            let founder = &mut self.all[1].identity;
            let founding = *founder.founding.get_or_insert(FoundingId::draw(founder.store));
            let mut newcomer = Master::new(&format!("m{}", self.all.len()), self.scenario, rng);
            (newcomer.identity.founding, newcomer.is_serving) = (Some(founding), false);
            self.all.push(newcomer);
        }
    }

    /// Returns whether it did. A cluster is left at least one member that has its data.
    pub(super) fn wipe(&mut self, master: usize, rng: &mut Rng) -> bool {
        let may = match self.all[master].identity.founding {
            Some(_) => self.fellows(master).any(|it| it != master && self.all[it].is_serving),
            None if self.scenario.cluster && master == 1 => false,
            None => self.all[master].heard.len() == 1,
        };
        if may {
            self.all[master].wipe(rng);
        }
        may
    }

    /// One member reads on in another's log, and perhaps not to its end.
    pub(super) fn copy(
        &mut self,
        (from, to): (usize, usize),
        now: Reading,
        (is_calm, dies): (bool, bool),
        rng: &mut Rng,
    ) -> Result<(), Violation> {
        let Ok([peer, reader]) = self.all.get_disjoint_mut([from, to]) else { return Ok(()) };
        let name = &peer.identity.member;
        let is_short = !is_calm && rng.bool();
        let (bookmark, reader_store) = (reader.bookmark(name), reader.identity.store);
        let (name, is_source) = (name.clone(), peer.is_serving);
        let mut excerpt = peer.excerpt(reader_store, bookmark, is_short.then(|| rng.u64(..8)));
        let (stream, id) = (rng.u128(..).to_le_bytes(), rng.u128(..));
        for entry in excerpt.entries.iter_mut().filter(|_| !is_calm) {
            match self.scenario.planted {
                Some(Planted::CopiesLoseTheirMarks) => entry.stream = StreamId(stream),
                Some(Planted::CopiesLoseTheirIds) => {
                    entry.mark.last = EventId((id ^ u128::from(entry.mark.count)).to_le_bytes());
                }
                _ => {}
            }
        }
        reader.copy(name, excerpt, now, dies, rng)?;
        reader.is_serving |= is_source && !is_short && !dies;
        Ok(())
    }

    /// Whether a member would now confirm that all have its log up to `seq`.
    pub(super) fn confirms(&self, master: usize, seq: u64) -> bool {
        let has_it = |other: usize| {
            other == master
                || self.all[master].readers.get(&self.all[other].identity.store) >= Some(&seq)
        };
        self.fellows(master).all(has_it) || self.scenario.planted == Some(Planted::ConfirmationLies)
    }
}
