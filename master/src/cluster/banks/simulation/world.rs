//! One simulation run: random writes and faults, then a fault-free period, with invariants checked
//! throughout.

use std::collections::BTreeMap;

use brine_runtime::clock::Timestamp;
use brine_wire::peer::banks::{Version, slot_of};
use brine_wire::peer::cluster::{Incarnation, MemberInfo, MemberList};
use brine_wire::{BootstrapId, StoreId};
use fastrand::Rng;

use super::link::{Endpoints, Link};
use super::model::Model;
use super::node::{Node, RETENTION};
use super::{Scenario, Violation};
use crate::cluster::banks::pins::PinPurpose;
use crate::cluster::banks::placement::SLOTS;
use crate::cluster::banks::store::Change;

const STEPS: usize = 1200;

/// The fault-free rounds per link within which the masters must converge.
const CONVERGENCE_ROUNDS: usize = 8;

pub(super) struct World {
    scenario: Scenario,
    rng: Rng,
    now: Timestamp,
    /// Counts jumps in time. It prefixes each group's name, and groups of earlier ages have
    /// expired.
    age: u32,
    member_list: MemberList,
    nodes: BTreeMap<StoreId, Node>,
    /// Keyed by (follower, source).
    links: BTreeMap<(StoreId, StoreId), Link>,
    /// Everything written in this age, minus what was lost with a disk.
    expected: Model,
}

type CheckResult = Result<(), Violation>;

impl World {
    pub(super) fn run(scenario: Scenario, seed: u64) -> CheckResult {
        let incarnation = Incarnation { bootstrap_id: BootstrapId([0; 16]), era: 0, nonce: 0 };
        let member_list = MemberList { incarnation, index: 0, members: BTreeMap::new() };
        let (nodes, links, expected) = Default::default();
        let (rng, now) = (Rng::with_seed(seed), Timestamp(1 << 50));
        let mut world = Self { scenario, rng, now, age: 0, member_list, nodes, links, expected };
        (0..3).for_each(|_| world.join(None));
        world.heal();
        (0..STEPS).try_for_each(|_| world.step())?;
        world.converge()?;
        world.check_converged()
    }

    fn step(&mut self) -> CheckResult {
        self.now.0 += 1000;
        let (one, other) = (self.any_node(), self.any_node());
        let node = self.nodes.get_mut(&one).unwrap();
        match self.rng.u32(..1000) {
            0..100 => self.write(one),
            100..180 => self.hand_off(one)?,
            180..200 => node.replica.expire(node.clock(self.now)).unwrap(),
            200..250 => node.set_member_list(&self.member_list),
            250..260 => node.pins.clear(),
            260..268 => node.backup = node.image(),
            268..280 => self.links.entry((one, other)).or_default().lose_messages(),
            280..310 => drop(self.links.remove(&(one, other))),
            310..380 => drop(self.links.entry((one, other)).or_default()),
            380..385 => self.restart(one, Node::image),
            385..395 => self.inject_major_fault(one),
            _ => {
                let link = self.rng.choice(self.links.keys().copied());
                for _ in 0..self.rng.usize(1..6) {
                    let is_feed = self.rng.u8(..4) == 0;
                    link.map(|link| self.step_link(link, is_feed)).transpose()?;
                }
            }
        }
        self.update_reachable();
        Ok(())
    }

    fn write(&mut self, at: StoreId) {
        let (node, mut changes) = (self.nodes.get_mut(&at).unwrap(), Vec::new());
        for _ in 0..self.rng.usize(1..5) {
            let group = format!("{}-{}", self.age, self.rng.u8(..24));
            // Use few versions, so that masters often write different values under the same one.
            let version = Version(self.now.0 / 200_000, self.rng.u64(..3));
            if self.rng.u8(..8) == 0 {
                self.expected.delete(&group, Some(version));
                changes.push(Change::delete(group.as_bytes(), version));
            } else {
                let (key, value) = ([self.rng.u8(..6)], vec![self.rng.u8(..)]);
                self.expected.put(&group, &key, version, &value);
                changes.push(Change::put_at(group.as_bytes(), &key, version, value));
            }
            if self.rng.u8(..10) == 0 {
                let pin = node.replica.pin(group.as_bytes(), PinPurpose::Writing);
                node.pins.push((group, pin));
            }
        }
        node.replica.write(changes, node.clock(self.now)).unwrap();
    }

    fn hand_off(&self, at: StoreId) -> CheckResult {
        let node = &self.nodes[&at];
        let before = node.contents();
        node.replica.hand_off(node.clock(self.now)).unwrap();
        let after = node.contents();
        if let Some((group, _)) = node.pins.iter().find(|(it, _)| !after.0.contains_key(it)) {
            return Err(Violation::Lost(format!("the pinned group {group}")));
        }
        let difference =
            (before != after).then(|| self.expected.difference(&self.cluster_contents()));
        difference.flatten().map_or(Ok(()), |how| Err(Violation::Lost(how)))
    }

    /// Steps one link. Returns whether a repair round is in progress.
    fn step_link(&mut self, key: (StoreId, StoreId), is_feed: bool) -> Result<bool, Violation> {
        let (follower, source) = (&self.nodes[&key.0], &self.nodes[&key.1].replica);
        let (now, bug) = (follower.clock(self.now), self.scenario.bug);
        let ends = Endpoints { follower: &follower.replica, source, now, bug };
        let age = format!("{}-", self.age);
        let expired = || {
            let groups = follower.replica.store.read(|snapshot| snapshot.groups()).unwrap();
            groups.iter().filter(|group| !group.starts_with(age.as_bytes())).count()
        };
        let (before, link) = (expired(), self.links.get_mut(&key).unwrap());
        if is_feed {
            link.step_feed(&ends);
        }
        let in_progress = !is_feed && link.step_repair(&ends);
        match expired() > before {
            true => Err(Violation::Resurrected(format!("a group from before age {}", self.age))),
            false => Ok(in_progress),
        }
    }

    /// Injects a fault that changes the membership, or the data that the cluster as a whole holds.
    fn inject_major_fault(&mut self, at: StoreId) {
        match self.rng.u8(..6) {
            0 => self.restart(at, |node| node.backup.clone()),
            1 => self.join(Some(at)),
            2 if self.nodes.len() > 2 => self.leave(at),
            3 => {
                (self.age, self.now.0) =
                    (self.age + 1, self.now.0 + 2 * RETENTION.as_micros() as u64);
                self.nodes.values_mut().for_each(|node| node.pins.clear());
            }
            _ if self.nodes.len() < 5 => return self.join(None),
            _ => return,
        }
        // In-flight messages could bring back data that is about to be counted as lost.
        self.links.values_mut().for_each(Link::lose_messages);
        self.expected = self.cluster_contents();
    }

    /// Adds a master with an empty disk, under a new id or that of the master it replaces.
    fn join(&mut self, replaced: Option<StoreId>) {
        let member = replaced.map(|store| self.member_list.members[&store].member.clone());
        let member =
            member.unwrap_or_else(|| format!("m{}", self.member_list.index).parse().unwrap());
        replaced.into_iter().for_each(|store| self.leave(store));
        let store = StoreId(self.rng.u128(..).to_le_bytes());
        self.member_list
            .members
            .insert(store, MemberInfo { member, address: String::new(), voter: true });
        self.member_list.index += 1;
        let skew = self.rng.u64(..60_000_000);
        let node =
            Node::start((store, self.member_list.clone()), Vec::new(), self.scenario.route, skew);
        self.nodes.insert(store, node);
    }

    fn leave(&mut self, store: StoreId) {
        self.member_list.members.remove(&store);
        self.member_list.index += 1;
        self.nodes.remove(&store);
    }

    fn restart(&mut self, at: StoreId, image: fn(&Node) -> Vec<u8>) {
        let (old, skew) = (self.nodes.remove(&at).unwrap(), self.rng.u64(..60_000_000));
        let mut new =
            Node::start((at, old.member_list.clone()), image(&old), self.scenario.route, skew);
        new.backup = old.backup;
        self.nodes.insert(at, new);
        self.links.retain(|(follower, source), _| *follower != at && *source != at);
    }

    /// Drops links unless each end has the other in its member list.
    fn update_reachable(&mut self) {
        let knows =
            |one, other| self.nodes.get(&one).is_some_and(|node| node.member_list.contains(other));
        self.links
            .retain(|&(one, other), _| one != other && knows(one, other) && knows(other, one));
        for (store, node) in &self.nodes {
            let followed = self.links.keys().filter(|(follower, _)| follower == store);
            node.replica.set_reachable(&followed.map(|(_, source)| *source).collect());
        }
    }

    fn heal(&mut self) {
        self.nodes.values_mut().for_each(|node| node.set_member_list(&self.member_list));
        for &follower in self.nodes.keys() {
            for &source in self.nodes.keys() {
                self.links.entry((follower, source)).or_default();
            }
        }
        self.update_reachable();
    }

    fn converge(&mut self) -> CheckResult {
        self.heal();
        self.nodes.values_mut().for_each(|node| node.pins.clear());
        for _ in 0..CONVERGENCE_ROUNDS {
            for link in Vec::from_iter(self.links.keys().copied()) {
                while self.links[&link].has_unacked_writes(&self.nodes[&link.1].replica, link.0) {
                    self.step_link(link, true)?;
                }
                while self.step_link(link, false)? {}
            }
            for (&store, node) in &self.nodes {
                node.replica.expire(node.clock(self.now)).unwrap();
                self.hand_off(store)?;
            }
        }
        Ok(())
    }

    /// Checks that each master holds exactly its share, covers it, and has the same checksums as
    /// the other owners.
    fn check_converged(&self) -> CheckResult {
        let mut checksums = BTreeMap::new();
        for node in self.nodes.values() {
            let (placement, contents) = (node.replica.placement(), node.contents());
            if let Some(group) = self.expected.resurrected_in(&contents) {
                return Err(Violation::Resurrected(group.clone()));
            }
            let share =
                self.expected.clone().filter(|name| placement.owns(slot_of(name.as_bytes())));
            share.difference(&contents).map_or(Ok(()), |how| Err(Violation::Diverged(how)))?;
            let (local, covered) =
                node.replica.store.read(|it| Ok((it.checksums()?, it.covered()?))).unwrap();
            for slot in SLOTS.filter(|slot| placement.owns(*slot)) {
                let checksum = local.get(&slot).copied();
                if *checksums.entry(slot).or_insert(checksum) != checksum
                    || !covered.contains(&slot)
                {
                    return Err(Violation::Diverged(format!("slot {slot} is not settled")));
                }
            }
        }
        Ok(())
    }

    /// The union of all masters' groups of the current age.
    fn cluster_contents(&self) -> Model {
        let age = format!("{}-", self.age);
        Model::union(self.nodes.values().map(Node::contents)).filter(|name| name.starts_with(&age))
    }

    fn any_node(&mut self) -> StoreId {
        self.rng.choice(self.nodes.keys().copied()).unwrap()
    }
}
