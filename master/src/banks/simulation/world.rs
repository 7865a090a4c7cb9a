//! One run: random writes and faults, then calm, and the checks during both.

use std::collections::BTreeMap;

use brine_common::clock::Timestamp;
use brine_wire::StoreId;
use brine_wire::banks::{Version, slot_of};
use brine_wire::cluster::{FoundingId, Lineage, Roll, Seat};
use fastrand::Rng;

use super::link::{Ends, Link};
use super::model::Model;
use super::node::{KEEP, Node};
use super::{Scenario, Violation};
use crate::banks::pins::Purpose;
use crate::banks::placement::SLOTS;
use crate::banks::store::Change;

const STEPS: usize = 1200;

/// The rounds on each link that are given to the masters to converge.
const CALM_ROUNDS: usize = 8;

pub(super) struct World {
    scenario: Scenario,
    rng: Rng,
    now: Timestamp,
    /// Counts the leaps of time. It begins each group's name, and those of earlier ages have expired.
    age: u32,
    roll: Roll,
    nodes: BTreeMap<StoreId, Node>,
    /// By follower and source.
    links: BTreeMap<(StoreId, StoreId), Link>,
    /// All that was written in this age, less what went with a disk.
    expected: Model,
}

type Checked = Result<(), Violation>;

impl World {
    pub(super) fn run(scenario: Scenario, seed: u64) -> Checked {
        let lineage = Lineage { founding: FoundingId([0; 16]), era: 0, draw: 0 };
        let roll = Roll { lineage, index: 0, seats: BTreeMap::new() };
        let (nodes, links, expected) = Default::default();
        let (rng, now) = (Rng::with_seed(seed), Timestamp(1 << 50));
        let mut world = Self { scenario, rng, now, age: 0, roll, nodes, links, expected };
        (0..3).for_each(|_| world.join(None));
        world.heal();
        (0..STEPS).try_for_each(|_| world.step())?;
        world.calm()?;
        world.judge()
    }

    fn step(&mut self) -> Checked {
        self.now.0 += 1000;
        let (one, other) = (self.any_node(), self.any_node());
        let node = self.nodes.get_mut(&one).unwrap();
        match self.rng.u32(..1000) {
            0..100 => self.write(one),
            100..180 => self.hand_over(one)?,
            180..200 => node.replica.expire(node.clock(self.now)).unwrap(),
            200..250 => node.hear_of(&self.roll),
            250..260 => node.pins.clear(),
            260..268 => node.backup = node.image(),
            268..280 => self.links.entry((one, other)).or_default().lose_messages(),
            280..310 => drop(self.links.remove(&(one, other))),
            310..380 => drop(self.links.entry((one, other)).or_default()),
            380..385 => self.restart(one, Node::image),
            385..395 => self.upheave(one),
            _ => {
                let link = self.rng.choice(self.links.keys().copied());
                for _ in 0..self.rng.usize(1..6) {
                    let is_feed = self.rng.u8(..4) == 0;
                    link.map(|link| self.exchange(link, is_feed)).transpose()?;
                }
            }
        }
        self.update_reach();
        Ok(())
    }

    fn write(&mut self, at: StoreId) {
        let (node, mut changes) = (self.nodes.get_mut(&at).unwrap(), Vec::new());
        for _ in 0..self.rng.usize(1..5) {
            let group = format!("{}-{}", self.age, self.rng.u8(..24));
            // Few versions, so that masters often write different values under the same one.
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
                let pin = node.replica.pin(group.as_bytes(), Purpose::Writing);
                node.pins.push((group, pin));
            }
        }
        node.replica.write(changes, node.clock(self.now)).unwrap();
    }

    fn hand_over(&self, at: StoreId) -> Checked {
        let node = &self.nodes[&at];
        let before = node.contents();
        node.replica.hand_over(node.clock(self.now)).unwrap();
        let after = node.contents();
        if let Some((group, _)) = node.pins.iter().find(|(it, _)| !after.0.contains_key(it)) {
            return Err(Violation::Lost(format!("the pinned group {group}")));
        }
        let difference = (before != after).then(|| self.expected.difference(&self.held()));
        difference.flatten().map_or(Ok(()), |how| Err(Violation::Lost(how)))
    }

    /// Returns whether a round of repair is under way.
    fn exchange(&mut self, key: (StoreId, StoreId), is_feed: bool) -> Result<bool, Violation> {
        let (follower, source) = (&self.nodes[&key.0], &self.nodes[&key.1].replica);
        let (now, planted) = (follower.clock(self.now), self.scenario.planted);
        let ends = Ends { follower: &follower.replica, source, now, planted };
        let age = format!("{}-", self.age);
        let expired = || {
            let groups = follower.replica.store.read(|snapshot| snapshot.groups()).unwrap();
            groups.iter().filter(|group| !group.starts_with(age.as_bytes())).count()
        };
        let (before, link) = (expired(), self.links.get_mut(&key).unwrap());
        if is_feed {
            link.step_feed(&ends);
        }
        let is_under_way = !is_feed && link.step_repair(&ends);
        match expired() > before {
            true => Err(Violation::Resurrected(format!("a group from before age {}", self.age))),
            false => Ok(is_under_way),
        }
    }

    /// The faults that change what the cluster as a whole has, or who is in it.
    fn upheave(&mut self, at: StoreId) {
        match self.rng.u8(..6) {
            0 => self.restart(at, |node| node.backup.clone()),
            1 => self.join(Some(at)),
            2 if self.nodes.len() > 2 => self.leave(at),
            3 => {
                (self.age, self.now.0) = (self.age + 1, self.now.0 + 2 * KEEP.as_micros() as u64);
                self.nodes.values_mut().for_each(|node| node.pins.clear());
            }
            _ if self.nodes.len() < 5 => return self.join(None),
            _ => return,
        }
        // What is on its way could bring back what has just been counted as lost.
        self.links.values_mut().for_each(Link::lose_messages);
        self.expected = self.held();
    }

    /// Adds a master with an empty disk, under a new name or under that of one that it replaces.
    fn join(&mut self, replaced: Option<StoreId>) {
        let member = replaced.map(|store| self.roll.seats[&store].member.clone());
        let member = member.unwrap_or_else(|| format!("m{}", self.roll.index).parse().unwrap());
        replaced.into_iter().for_each(|store| self.leave(store));
        let store = StoreId(self.rng.u128(..).to_le_bytes());
        self.roll.seats.insert(store, Seat { member, address: String::new(), voter: true });
        self.roll.index += 1;
        let skew = self.rng.u64(..60_000_000);
        let node = Node::start((store, self.roll.clone()), Vec::new(), self.scenario.route, skew);
        self.nodes.insert(store, node);
    }

    fn leave(&mut self, store: StoreId) {
        self.roll.seats.remove(&store);
        self.roll.index += 1;
        self.nodes.remove(&store);
    }

    fn restart(&mut self, at: StoreId, image: fn(&Node) -> Vec<u8>) {
        let (old, skew) = (self.nodes.remove(&at).unwrap(), self.rng.u64(..60_000_000));
        let mut new = Node::start((at, old.roll.clone()), image(&old), self.scenario.route, skew);
        new.backup = old.backup;
        self.nodes.insert(at, new);
        self.links.retain(|(follower, source), _| *follower != at && *source != at);
    }

    /// Links last only between masters that each have the other on their rolls.
    fn update_reach(&mut self) {
        let knows = |one, other| self.nodes.get(&one).is_some_and(|node| node.roll.seats(other));
        self.links
            .retain(|&(one, other), _| one != other && knows(one, other) && knows(other, one));
        for (store, node) in &self.nodes {
            let followed = self.links.keys().filter(|(follower, _)| follower == store);
            node.replica.set_reach(&followed.map(|(_, source)| *source).collect());
        }
    }

    fn heal(&mut self) {
        self.nodes.values_mut().for_each(|node| node.hear_of(&self.roll));
        for &follower in self.nodes.keys() {
            for &source in self.nodes.keys() {
                self.links.entry((follower, source)).or_default();
            }
        }
        self.update_reach();
    }

    fn calm(&mut self) -> Checked {
        self.heal();
        self.nodes.values_mut().for_each(|node| node.pins.clear());
        for _ in 0..CALM_ROUNDS {
            for link in Vec::from_iter(self.links.keys().copied()) {
                while self.links[&link].is_fed_by(&self.nodes[&link.1].replica, link.0) {
                    self.exchange(link, true)?;
                }
                while self.exchange(link, false)? {}
            }
            for (&store, node) in &self.nodes {
                node.replica.expire(node.clock(self.now)).unwrap();
                self.hand_over(store)?;
            }
        }
        Ok(())
    }

    /// Each master has exactly its share, knows that, and has the same sums as the other owners.
    fn judge(&self) -> Checked {
        let mut sums = BTreeMap::new();
        for node in self.nodes.values() {
            let (placement, held) = (node.replica.placement(), node.contents());
            if let Some(group) = self.expected.revived_in(&held) {
                return Err(Violation::Resurrected(group.clone()));
            }
            let share = self.expected.clone().only(|name| placement.owns(slot_of(name.as_bytes())));
            share.difference(&held).map_or(Ok(()), |how| Err(Violation::Diverged(how)))?;
            let (own, covered) =
                node.replica.store.read(|it| Ok((it.sums()?, it.covered()?))).unwrap();
            for slot in SLOTS.filter(|slot| placement.owns(*slot)) {
                let sum = own.get(&slot).copied();
                if *sums.entry(slot).or_insert(sum) != sum || !covered.contains(&slot) {
                    return Err(Violation::Diverged(format!("slot {slot} is not settled")));
                }
            }
        }
        Ok(())
    }

    /// What the masters have between them, of this age.
    fn held(&self) -> Model {
        let age = format!("{}-", self.age);
        Model::union(self.nodes.values().map(Node::contents)).only(|name| name.starts_with(&age))
    }

    fn any_node(&mut self) -> StoreId {
        self.rng.choice(self.nodes.keys().copied()).unwrap()
    }
}
