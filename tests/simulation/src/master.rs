//! A simulated master: the real event store, and a subscriber that reads everything it logs.

use std::collections::BTreeMap;
use std::time::Duration;

use brine_eventlog::{Committed, LogInput, LogItem, MasterEvent, Retention, Store, SyncStatus};
use brine_runtime::database::Storage;
use brine_wire::minion::events::{ClockReading, EventBatch, EventId, EventReply, StreamId};
use brine_wire::peer::log::{LogBatch, LogCursor};
use brine_wire::value::{Value, json};
use brine_wire::{Epoch, MasterIdentity, MemberId, MinionId, StoreId};
use fastrand::Rng;

use crate::checker::{StoreLog, Violation};
use crate::master_disk::Volume;
use crate::{InjectedBug, Scenario};

pub(crate) struct Master {
    pub(crate) identity: MasterIdentity,
    pub(crate) epoch: Epoch,
    /// One log for each store that this master has had. A wipe starts a new one.
    pub(crate) logs: Vec<StoreLog>,
    /// A new member serves no minions until it has replicated a peer's whole log.
    pub(crate) is_serving: bool,
    /// The subscriber's position, which is always the end of the log.
    pub(crate) end: u64,
    /// The position that each peer has reported reading up to.
    pub(crate) readers: BTreeMap<StoreId, u64>,
    scenario: Scenario,
    volume: Volume,
    store: Store,
    /// The time of the latest commit.
    now: ClockReading,
}

impl Master {
    pub(crate) fn new(name: &str, scenario: Scenario, rng: &mut Rng) -> Self {
        let store = StoreId(rng.u128(..).to_le_bytes());
        let identity = MasterIdentity {
            cluster: None,
            bootstrap_id: None,
            member: name.parse().unwrap(),
            store,
        };
        let volume = Volume::default();
        let store = open(&volume, scenario);
        volume.state().sync_lies = scenario.bug == Some(InjectedBug::LogSyncLies);
        let now = ClockReading { run: rng.u64(..), ..ClockReading::default() };
        Self {
            identity,
            epoch: Epoch(1),
            logs: vec![StoreLog::default()],
            is_serving: true,
            end: 0,
            readers: BTreeMap::new(),
            scenario,
            volume,
            store,
            now,
        }
    }

    /// Commits the batches as one group. Returns `None` if the master crashed during the commit and
    /// restarted.
    pub(crate) fn receive(
        &mut self,
        batches: Vec<(Epoch, EventBatch)>,
        now: ClockReading,
        dies: bool,
        rng: &mut Rng,
    ) -> Result<Option<Vec<Option<EventReply>>>, Violation> {
        let is_forgetful = self.scenario.bug == Some(InjectedBug::OffsetsAreForgotten);
        let input = |(epoch, mut batch): (_, EventBatch)| {
            if is_forgetful {
                batch.stream = StreamId(rng.u128(..).to_le_bytes());
            }
            LogInput::Batch { minion: minion(), epoch, batch, sync_status: SyncStatus::default() }
        };
        self.commit(batches.into_iter().map(input).collect(), now, dies, rng)
    }

    pub(crate) fn cursor(&self, peer: &MemberId) -> Option<LogCursor> {
        self.store.peer_cursor(peer).unwrap()
    }

    /// Answers a peer's replication request with at most `rows` rows.
    pub(crate) fn log_batch(
        &mut self,
        reader: StoreId,
        after: Option<LogCursor>,
        rows: Option<u64>,
    ) -> LogBatch {
        let position = self.store.resolve_cursor(after).unwrap();
        self.readers.insert(reader, position);
        let seq = rows.map_or(self.end, |rows| self.end.min(position + rows));
        self.store.read_batch(position, seq).unwrap()
    }

    pub(crate) fn apply_replicated(
        &mut self,
        peer: MemberId,
        log_batch: LogBatch,
        now: ClockReading,
        dies: bool,
        rng: &mut Rng,
    ) -> Result<(), Violation> {
        let input = LogInput::Replicate { peer, batch: log_batch, is_history: !self.is_serving };
        self.commit(vec![input], now, dies, rng).map(drop)
    }

    fn commit(
        &mut self,
        mut inputs: Vec<LogInput>,
        now: ClockReading,
        dies: bool,
        rng: &mut Rng,
    ) -> Result<Option<Vec<Option<EventReply>>>, Violation> {
        let own = MasterEvent::new(EventId(rng.u128(..).to_le_bytes()), "own".into(), json!({}));
        inputs.insert(0, LogInput::Master(own.unwrap()));
        self.now = ClockReading { run: self.now.run, ..now };
        self.volume.state().dies_in = dies.then(|| rng.u32(..20));
        let committed = self.store.commit(self.now, &inputs);
        if dies {
            return self.restart(rng).map(|()| None);
        }
        let Committed { replies, end, next_trim_in } = committed.unwrap();
        assert!(next_trim_in.is_some(), "what was just logged is in the log");
        self.read(end)?;
        Ok(Some(replies.into_iter().map(Result::ok).collect()))
    }

    /// Restarts after `kill -9` or a power cut.
    pub(crate) fn restart(&mut self, rng: &mut Rng) -> Result<(), Violation> {
        // Move the disk to the new process, so that the old one cannot write while it is dropped.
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

    pub(crate) fn wipe(&mut self, rng: &mut Rng) {
        let old =
            std::mem::replace(self, Self::new(self.identity.member.as_str(), self.scenario, rng));
        self.identity.bootstrap_id = old.identity.bootstrap_id;
        self.is_serving = old.identity.bootstrap_id.is_none();
        self.logs.splice(..0, old.logs);
    }

    fn read(&mut self, end: u64) -> Result<(), Violation> {
        let (mut position, last) = (std::mem::replace(&mut self.end, end), end);
        if last < position {
            return Err(Violation::Lost(format!("a log went back from {position} to {last}")));
        }
        let log = self.logs.last_mut().unwrap();
        let mut expected = position + 1..;
        while position < last {
            for item in self.store.read(&mut position, last).unwrap() {
                let LogItem::Event { seq, tag, json } = item else { panic!("{item:?}") };
                let body: Value = serde_json::from_str(&json).unwrap();
                assert_eq!([Some(seq), body["seq"].as_u64()], [expected.next(); 2]);
                assert_eq!(body["history"] == true, !self.is_serving && tag != "own");
                match tag.as_str() {
                    "own" => {}
                    "brine/outbox/web/gap" => log.missed += body["count"].as_u64().unwrap(),
                    _ => log.events.push(body["data"].as_u64().unwrap()),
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
    // In a cluster, choose an age at which some events expire before a peer reads them and others
    // do not.
    let short = Duration::from_secs(if scenario.cluster { 30 } else { 1 });
    let age = if scenario.short_logs { short } else { Duration::MAX };
    Store::open(Storage::new("log".into(), attach), Retention { bytes: u64::MAX, age }).unwrap()
}
