//! A simulated master: the real store, and a subscriber that reads all that it logs.

use std::time::Duration;

use brine_wire::events::{EventBatch, EventId, EventReply, Reading};
use brine_wire::{Epoch, MasterIdentity, MinionId, StoreId};
use fastrand::Rng;
use serde_json::{Value, json};

use super::judge::{Heard, Violation};
use super::store::{Committed, Input, Item, OwnEvent, Retention, Store};
use super::volume::Volume;
use super::{Planted, Scenario};
use crate::database::Medium;

pub(super) struct Master {
    pub(super) identity: MasterIdentity,
    pub(super) epoch: Epoch,
    /// One for each store that it has had.
    pub(super) heard: Vec<Heard>,
    scenario: Scenario,
    volume: Volume,
    store: Store,
    /// The time of the latest commit, and how far the subscriber has read.
    now: Reading,
    seq: u64,
}

impl Master {
    pub(super) fn new(name: &str, scenario: Scenario, rng: &mut Rng) -> Self {
        let store = StoreId(rng.u128(..).to_le_bytes());
        let identity =
            MasterIdentity { cluster: None, founding: None, member: name.parse().unwrap(), store };
        let volume = Volume::default();
        let store = open(&volume, scenario);
        volume.state().sync_lies = scenario.planted == Some(Planted::LogSyncLies);
        let (heard, now) = (vec![Heard::default()], Reading::default());
        Self { identity, epoch: Epoch(1), heard, scenario, volume, store, now, seq: 0 }
    }

    /// Commits the batches as one group. `None` means that the master died on the way, and has
    /// started again.
    pub(super) fn receive(
        &mut self,
        batches: Vec<(Epoch, EventBatch)>,
        now: Reading,
        dies: bool,
        rng: &mut Rng,
    ) -> Result<Option<Vec<Option<EventReply>>>, Violation> {
        let own = OwnEvent::new(EventId(rng.u128(..).to_le_bytes()), "own".into(), json!({}));
        let mut inputs = vec![Input::Own(own.unwrap())];
        for (epoch, batch) in batches {
            if self.scenario.planted == Some(Planted::MarksAreForgotten) {
                inputs.push(Input::Forget { minion: minion(), epoch });
            }
            inputs.push(Input::Batch { minion: minion(), epoch, batch });
        }
        self.now = now;
        self.volume.state().dies_in = dies.then(|| rng.u32(..20));
        let committed = self.store.commit(now, &inputs);
        if dies {
            return self.restart(rng).map(|()| None);
        }
        let Committed { replies, last, trim_in } = committed.unwrap();
        assert!(trim_in.is_some(), "what was just logged is in the log");
        self.read(last)?;
        Ok(Some(replies.into_iter().map(Result::ok).collect()))
    }

    /// After `kill -9` or a power cut.
    pub(super) fn restart(&mut self, rng: &mut Rng) -> Result<(), Violation> {
        // The new process gets the disk, and the old one can write nothing as it is dropped.
        let volume = Volume::default();
        std::mem::swap(&mut *volume.state(), &mut *self.volume.state());
        self.volume.state().dies_in = Some(0);
        volume.state().dies_in = None;
        if rng.bool() {
            volume.cut_power(rng);
        }
        (self.store, self.volume) = (open(&volume, self.scenario), volume);
        self.read(self.store.commit(self.now, &[]).unwrap().last)
    }

    pub(super) fn wipe(&mut self, rng: &mut Rng) {
        let old =
            std::mem::replace(self, Self::new(self.identity.member.as_str(), self.scenario, rng));
        self.heard.splice(..0, old.heard);
    }

    pub(super) fn accept_again(&mut self) {
        let forget = Input::Forget { minion: minion(), epoch: self.epoch };
        self.store.commit(self.now, &[forget]).unwrap();
        self.epoch.0 += 1;
    }

    fn read(&mut self, last: u64) -> Result<(), Violation> {
        if last < self.seq {
            return Err(Violation::Lost(format!("a log went back from {} to {last}", self.seq)));
        }
        let heard = self.heard.last_mut().unwrap();
        let mut expected = self.seq + 1..;
        while self.seq < last {
            for item in self.store.read(&mut self.seq, last).unwrap() {
                let Item::Event { seq, tag, json } = item else { panic!("{item:?}") };
                let body: Value = serde_json::from_str(&json).unwrap();
                assert_eq!([Some(seq), body["seq"].as_u64()], [expected.next(); 2]);
                match tag.as_str() {
                    "own" => {}
                    "brine/outbox/web/gap" => heard.missed += body["count"].as_u64().unwrap(),
                    _ => heard.events.push(body["data"].as_u64().unwrap()),
                }
            }
        }
        Ok(())
    }
}

fn minion() -> MinionId {
    "web".parse().unwrap()
}

fn open(volume: &Volume, scenario: Scenario) -> Store {
    let volume = volume.clone();
    let attach = move |builder: &redb::Builder| Ok(builder.create_with_backend(volume.clone())?);
    let age = if scenario.short_logs { Duration::from_secs(1) } else { Duration::MAX };
    Store::open(Medium::new("log".into(), attach), Retention { bytes: u64::MAX, age }).unwrap()
}
