//! A simulated master: the real store, and a subscriber that reads all that it logs.

use std::collections::BTreeMap;
use std::time::Duration;

use brine_wire::events::{Bookmark, EventBatch, EventId, EventReply, Excerpt, Reading, StreamId};
use brine_wire::value::{Value, json};
use brine_wire::{Epoch, MasterIdentity, MemberId, MinionId, StoreId};
use fastrand::Rng;

use super::judge::{Heard, Violation};
use super::store::{Committed, Input, Item, OwnEvent, Retention, Standing, Store};
use super::volume::Volume;
use super::{Planted, Scenario};
use crate::database::Medium;

pub(super) struct Master {
    pub(super) identity: MasterIdentity,
    pub(super) epoch: Epoch,
    /// One for each store that it has had.
    pub(super) heard: Vec<Heard>,
    /// A new member serves no minion until it has read another's log to the end.
    pub(super) is_serving: bool,
    /// How far the subscriber has read, which is to the end.
    pub(super) end: u64,
    /// How far each peer has said that it has read.
    pub(super) readers: BTreeMap<StoreId, u64>,
    scenario: Scenario,
    volume: Volume,
    store: Store,
    /// The time of the latest commit.
    now: Reading,
}

impl Master {
    pub(super) fn new(name: &str, scenario: Scenario, rng: &mut Rng) -> Self {
        let store = StoreId(rng.u128(..).to_le_bytes());
        let identity =
            MasterIdentity { cluster: None, founding: None, member: name.parse().unwrap(), store };
        let volume = Volume::default();
        let store = open(&volume, scenario);
        volume.state().sync_lies = scenario.planted == Some(Planted::LogSyncLies);
        let now = Reading { run: rng.u64(..), ..Reading::default() };
        Self {
            identity,
            epoch: Epoch(1),
            heard: vec![Heard::default()],
            is_serving: true,
            end: 0,
            readers: BTreeMap::new(),
            scenario,
            volume,
            store,
            now,
        }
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
        let is_forgetful = self.scenario.planted == Some(Planted::MarksAreForgotten);
        let input = |(epoch, mut batch): (_, EventBatch)| {
            if is_forgetful {
                batch.stream = StreamId(rng.u128(..).to_le_bytes());
            }
            Input::Batch { minion: minion(), epoch, batch, standing: Standing::default() }
        };
        self.commit(batches.into_iter().map(input).collect(), now, dies, rng)
    }

    pub(super) fn bookmark(&self, peer: &MemberId) -> Option<Bookmark> {
        self.store.bookmark(peer).unwrap()
    }

    /// Answers a peer, with at most this many rows.
    pub(super) fn excerpt(
        &mut self,
        reader: StoreId,
        after: Option<Bookmark>,
        rows: Option<u64>,
    ) -> Excerpt {
        let place = self.store.place(after).unwrap();
        self.readers.insert(reader, place);
        let seq = rows.map_or(self.end, |rows| self.end.min(place + rows));
        self.store.excerpt(place, seq).unwrap()
    }

    pub(super) fn copy(
        &mut self,
        peer: MemberId,
        excerpt: Excerpt,
        now: Reading,
        dies: bool,
        rng: &mut Rng,
    ) -> Result<(), Violation> {
        let input = Input::Copy { peer, excerpt, is_history: !self.is_serving };
        self.commit(vec![input], now, dies, rng).map(drop)
    }

    fn commit(
        &mut self,
        mut inputs: Vec<Input>,
        now: Reading,
        dies: bool,
        rng: &mut Rng,
    ) -> Result<Option<Vec<Option<EventReply>>>, Violation> {
        let own = OwnEvent::new(EventId(rng.u128(..).to_le_bytes()), "own".into(), json!({}));
        inputs.insert(0, Input::Own(own.unwrap()));
        self.now = Reading { run: self.now.run, ..now };
        self.volume.state().dies_in = dies.then(|| rng.u32(..20));
        let committed = self.store.commit(self.now, &inputs);
        if dies {
            return self.restart(rng).map(|()| None);
        }
        let Committed { replies, end, trim_in } = committed.unwrap();
        assert!(trim_in.is_some(), "what was just logged is in the log");
        self.read(end)?;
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
        self.readers.clear();
        self.read(self.store.commit(self.now, &[]).unwrap().end)
    }

    pub(super) fn wipe(&mut self, rng: &mut Rng) {
        let old =
            std::mem::replace(self, Self::new(self.identity.member.as_str(), self.scenario, rng));
        self.identity.founding = old.identity.founding;
        self.is_serving = old.identity.founding.is_none();
        self.heard.splice(..0, old.heard);
    }

    fn read(&mut self, end: u64) -> Result<(), Violation> {
        let (mut place, last) = (std::mem::replace(&mut self.end, end), end);
        if last < place {
            return Err(Violation::Lost(format!("a log went back from {place} to {last}")));
        }
        let heard = self.heard.last_mut().unwrap();
        let mut expected = place + 1..;
        while place < last {
            for item in self.store.read(&mut place, last).unwrap() {
                let Item::Event { seq, tag, json } = item else { panic!("{item:?}") };
                let body: Value = serde_json::from_str(&json).unwrap();
                assert_eq!([Some(seq), body["seq"].as_u64()], [expected.next(); 2]);
                assert_eq!(body["history"] == true, !self.is_serving && tag != "own");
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
    // In a cluster, some events must last until a peer reads them, and others must not.
    let short = Duration::from_secs(if scenario.cluster { 30 } else { 1 });
    let age = if scenario.short_logs { short } else { Duration::MAX };
    Store::open(Medium::new("log".into(), attach), Retention { bytes: u64::MAX, age }).unwrap()
}
