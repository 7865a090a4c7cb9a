//! The simulated masters, and replication among them. All but the first may form a cluster.

use std::ops::Range;

use brine_wire::BootstrapId;
use brine_wire::minion::events::{ClockReading, EventId, StreamId};
use fastrand::Rng;

use crate::checker::Violation;
use crate::master::Master;
use crate::{InjectedBug, Scenario};

pub(crate) struct Masters {
    pub(crate) all: Vec<Master>,
    scenario: Scenario,
}

impl Masters {
    /// The first master is always standalone. So is the second, until it bootstraps the cluster.
    pub(crate) const MAX: usize = 4;

    pub(crate) fn new(scenario: Scenario, rng: &mut Rng) -> Self {
        Self { all: ["m0", "m1"].map(|name| Master::new(name, scenario, rng)).into(), scenario }
    }

    /// The indexes of the masters in this master's cluster, including itself.
    pub(crate) fn cluster_of(&self, master: usize) -> Range<usize> {
        if master == 0 { 0..1 } else { 1..self.all.len() }
    }

    /// Adds a member, unless the cluster is full.
    pub(crate) fn grow(&mut self, rng: &mut Rng) {
        if self.scenario.cluster && self.all.len() < Self::MAX {
            let first_member = &mut self.all[1].identity;
            let bootstrap_id =
                *first_member.bootstrap_id.get_or_insert(BootstrapId::generate(first_member.store));
            let mut new_member = Master::new(&format!("m{}", self.all.len()), self.scenario, rng);
            (new_member.identity.bootstrap_id, new_member.is_serving) = (Some(bootstrap_id), false);
            self.all.push(new_member);
        }
    }

    /// Wipes a master's disk if the scenario allows it, and returns whether it did. A cluster
    /// always keeps at least one member with data.
    pub(crate) fn wipe(&mut self, master: usize, rng: &mut Rng) -> bool {
        let allowed = match self.all[master].identity.bootstrap_id {
            Some(_) => self.cluster_of(master).any(|it| it != master && self.all[it].is_serving),
            None if self.scenario.cluster && master == 1 => false,
            None => self.all[master].logs.len() == 1,
        };
        if allowed {
            self.all[master].wipe(rng);
        }
        allowed
    }

    /// Replicates the next part of the log of `from` to `to`, not necessarily up to its end.
    pub(crate) fn replicate(
        &mut self,
        (from, to): (usize, usize),
        now: ClockReading,
        (faults_off, dies): (bool, bool),
        rng: &mut Rng,
    ) -> Result<(), Violation> {
        let Ok([peer, reader]) = self.all.get_disjoint_mut([from, to]) else { return Ok(()) };
        let name = &peer.identity.member;
        let is_short = !faults_off && rng.bool();
        let (cursor, reader_store) = (reader.cursor(name), reader.identity.store);
        let (name, is_source) = (name.clone(), peer.is_serving);
        let mut log_batch = peer.log_batch(reader_store, cursor, is_short.then(|| rng.u64(..8)));
        let (stream, id) = (rng.u128(..).to_le_bytes(), rng.u128(..));
        for entry in log_batch.entries.iter_mut().filter(|_| !faults_off) {
            match self.scenario.bug {
                Some(InjectedBug::ReplicasLoseOffsets) => entry.stream = StreamId(stream),
                Some(InjectedBug::ReplicasLoseIds) => {
                    entry.offset.last =
                        EventId((id ^ u128::from(entry.offset.count)).to_le_bytes());
                }
                _ => {}
            }
        }
        reader.apply_replicated(name, log_batch, now, dies, rng)?;
        reader.is_serving |= is_source && !is_short && !dies;
        Ok(())
    }

    /// Whether this master would now confirm that all members have its log up to `seq`.
    pub(crate) fn confirms(&self, master: usize, seq: u64) -> bool {
        let has_it = |other: usize| {
            other == master
                || self.all[master].readers.get(&self.all[other].identity.store) >= Some(&seq)
        };
        self.cluster_of(master).all(has_it)
            || self.scenario.bug == Some(InjectedBug::ConfirmationLies)
    }
}
