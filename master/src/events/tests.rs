use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use brine_eventlog::MasterEvent;
use brine_runtime::database::Storage;
use brine_transport::{CallError, Credentials, Incoming, Listener, Session, dial};
use brine_wire::link::sign_on::Port;
use brine_wire::minion::events::{
    ClockReading, Event, EventContent, EventId, KEY_LIFETIME, StreamId, StreamOffset,
};
use brine_wire::value::json;
use brine_wire::{KeyPair, ToMaster, random};
use redb::backends::InMemoryBackend;
use redb::{BackendError, StorageBackend};

use super::*;

const WEEK: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// An in-memory backend that can be made to fail every write.
#[derive(Debug, Clone, Default)]
struct Disk(Arc<(InMemoryBackend, AtomicBool)>);

impl Disk {
    fn store(&self) -> Store {
        let disk = self.clone();
        let attach = move |builder: &redb::Builder| Ok(builder.create_with_backend(disk.clone())?);
        Store::open(Storage::new("log".into(), attach), Retention { bytes: 1 << 30, age: WEEK })
            .unwrap()
    }

    fn set_full(&self, full: bool) {
        self.0.1.store(full, Ordering::SeqCst);
    }
}

impl StorageBackend for Disk {
    fn len(&self) -> Result<u64, BackendError> {
        self.0.0.len()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.0.0.read(offset, out)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.0.0.set_len(len)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        match self.0.1.load(Ordering::SeqCst) {
            true => Err(io::Error::from(ErrorKind::StorageFull).into()),
            false => self.0.0.write(offset, data),
        }
    }
}

/// Opens a minion session whose batches go to `log`.
async fn connect(log: &EventLog, minion: &str, epoch: u64) -> Session<ToMaster, ()> {
    let credentials =
        || Credentials::new(Port::Minions, KeyPair::generate(), (), Duration::from_secs(5));
    let mut listener = Listener::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = listener.address().to_string().parse().unwrap();
    let (log, minion) = (log.clone(), minion.parse().unwrap());
    tokio::spawn(async move {
        let connection = listener.accept().await.unwrap();
        let (_, mut session) = credentials().respond::<(), (), _>(connection).await.unwrap();
        session.sender.admit();
        while let Ok(Incoming { message: ToMaster::Events(batch), responder }) =
            session.receive().await
        {
            log.receive(&minion, Epoch(epoch), batch, responder);
        }
    });
    credentials().initiate::<(), _, _>(dial(&address).await.unwrap(), |_| Ok(())).await.unwrap().1
}

fn event(tag: &str) -> Event {
    let content = EventContent::new(tag.into(), &json!({"id": "other"}), None);
    Event { id: EventId(random()), content: Some(content) }
}

/// The first batch of a new stream.
fn first_batch(events: &[Event]) -> EventBatch {
    let (stream, events) = (StreamId(random()), events.to_vec());
    EventBatch { stream, follows: None, start: StreamOffset::ORIGIN, lost: 0, events }
}

async fn items(mut subscription: Subscription) -> Vec<LogItem> {
    let mut items = Vec::new();
    while let Some(batch) = subscription.next_batch(false).await.unwrap() {
        items.extend(batch);
    }
    items
}

async fn bodies(log: &EventLog) -> Vec<(String, Value)> {
    let parse = |item| match item {
        LogItem::Event { tag, json, .. } => (tag, serde_json::from_str(&json).unwrap()),
        missed => panic!("{missed:?}"),
    };
    items(log.subscribe(Some(0))).await.into_iter().map(parse).collect()
}

async fn tags(log: &EventLog) -> Vec<String> {
    bodies(log).await.into_iter().map(|(tag, _)| tag).collect()
}

fn in_memory() -> EventLog {
    EventLog::start(Disk::default().store()).unwrap()
}

#[tokio::test]
async fn a_batch_that_is_sent_twice_is_logged_once_with_salts_body() {
    let log = in_memory();
    let mut follower = log.subscribe(None);
    let (minion, batch) = (connect(&log, "web", 1).await, first_batch(&[event("app/up")]));
    for _ in 0..2 {
        assert_eq!(minion.sender.call(batch.clone()).await.unwrap().offset, Some(batch.end()));
    }
    assert_eq!(follower.next_batch(true).await.unwrap().unwrap().len(), 1);
    let [(tag, body)] = &bodies(&log).await[..] else { panic!() };
    let stamp = body["_stamp"].as_str().unwrap();
    assert!(stamp.parse::<jiff::Timestamp>().is_ok() && stamp[26..] == *"+00:00", "{stamp}");
    let id = batch.events[0].id.for_minion(&"web".parse().unwrap()).to_string();
    let expected = json!({
        "id": "web", "tag": "app/up", "data": {"id": "other"}, "cmd": "_minion_event",
        "_stamp": stamp, "event_id": id, "seq": 1,
    });
    assert_eq!((tag.as_str(), body), ("app/up", &expected));
}

#[tokio::test]
async fn gaps_and_invalid_events_are_reported_and_the_stream_continues() {
    let log = in_memory();
    let mut events = ["salt/minion/db/start", "cut", "salt/minion/web/start"].map(event);
    events[1].content.as_mut().unwrap().data.pop();
    let start = StreamOffset { count: 7, last: EventId(random()) };
    let batch = EventBatch { start, lost: 7, ..first_batch(&events) };
    let reply = connect(&log, "web", 1).await.sender.call(batch.clone()).await.unwrap();
    assert_eq!(reply.offset, Some(batch.end()));
    let (tags, bodies): (Vec<_>, Vec<_>) = bodies(&log).await.into_iter().unzip();
    let refused = "brine/outbox/web/refused";
    assert_eq!(tags, ["brine/outbox/web/gap", refused, refused, "salt/minion/web/start"]);
    assert_eq!(bodies[0]["count"], 7);
    assert!(bodies[1]["reason"].as_str().unwrap().contains("is reserved"));
}

#[tokio::test]
async fn an_id_or_a_key_suppresses_only_the_same_minions_event_and_a_key_only_for_a_day() {
    let log = in_memory();
    let keyed = |tag: &str, made: Duration| Event {
        id: EventId::new(made.as_micros() as u64, [tag.len() as u8; 10]),
        content: Some(EventContent::new(tag.into(), &json!(1), Some("deploy"))),
    };
    let first = keyed("first", Duration::ZERO);
    let events =
        [first.clone(), first, keyed("retry", KEY_LIFETIME / 2), keyed("next", KEY_LIFETIME)];
    for minion in ["a", "b"] {
        connect(&log, minion, 1).await.sender.call(first_batch(&events)).await.unwrap();
    }
    assert_eq!(tags(&log).await, ["first", "next", "first", "next"]);
}

#[tokio::test]
async fn a_key_that_is_accepted_again_logs_nothing_twice_and_the_old_one_is_refused() {
    let log = in_memory();
    let (old, new) = (connect(&log, "web", 1).await, connect(&log, "web", 2).await);
    let mut batch = first_batch(&[event("one")]);
    old.sender.call(batch.clone()).await.unwrap();
    batch.events.push(event("two"));
    new.sender.call(batch).await.unwrap();
    assert!(matches!(
        old.sender.call(first_batch(&[event("late")])).await,
        Err(CallError::Failed(_))
    ));
    assert_eq!(tags(&log).await, ["one", "two"]);
}

#[tokio::test]
async fn a_minion_has_offsets_for_its_16_latest_streams_only() {
    let minion = connect(&in_memory(), "web", 1).await;
    let batches: Vec<_> = (0..17).map(|_| first_batch(&[event("t")])).collect();
    for batch in &batches {
        minion.sender.call(batch.clone()).await.unwrap();
    }
    for (batch, known) in [(&batches[0], false), (&batches[1], true)] {
        let probe = EventBatch { follows: Some(StreamOffset::ORIGIN), ..batch.clone() };
        assert_eq!(minion.sender.call(probe).await.unwrap().offset.is_some(), known);
    }
}

#[tokio::test]
async fn a_stalled_subscriber_learns_what_it_missed_and_seq_continues_after_a_restart() {
    let dir = tempfile::tempdir().unwrap();
    let settings = LogSettings { event_log_max_bytes: 2600, ..LogSettings::default() };
    let publish = |log: &EventLog| log.publish("t".into(), json!({"seq": 0, "x": "x".repeat(900)}));
    let log = EventLog::open(dir.path(), &settings).unwrap();
    (0..4).for_each(|_| publish(&log));
    drop(log);
    let log = EventLog::open(dir.path(), &settings).unwrap();
    let mut stalled = log.subscribe(Some(2));
    (0..3).for_each(|_| publish(&log));
    log.flush().await.unwrap();
    let batch = stalled.next_batch(true).await.unwrap().unwrap();
    let [
        LogItem::Missed { count: 3 },
        LogItem::Event { seq: 6, json, .. },
        LogItem::Event { seq: 7, .. },
    ] = &batch[..]
    else {
        panic!("{batch:?}")
    };
    assert!(json.ends_with(r#""seq":6}"#) && !json.contains(r#""seq":0"#));
    assert_eq!(items(log.subscribe(None)).await, []);
    let beyond = log.subscribe(Some(8)).next_batch(true).await.unwrap_err();
    assert!(beyond.to_string().contains("past the end"));
}

#[test]
fn events_expire_by_age_whatever_the_wall_clock_does() {
    let store = Disk::default().store();
    let week = WEEK.as_micros() as u64;
    let master_event = MasterEvent::new(EventId(random()), "t".into(), json!({})).unwrap();
    store
        .commit(
            ClockReading { run: 1, steady: 0, wall: 50 * week },
            &[LogInput::Master(master_event)],
        )
        .unwrap();
    let trim_in = |steady, wall| {
        store.commit(ClockReading { run: 1, steady, wall }, &[]).unwrap().next_trim_in
    };
    assert_eq!(trim_in(week / 2, 99 * week), Some(WEEK / 2));
    assert_eq!(trim_in(week, 0), None);
    assert_eq!(store.read(&mut 0, 1).unwrap(), [LogItem::Missed { count: 1 }]);
}

#[test]
fn a_cursor_is_valid_only_in_the_history_that_it_came_from() {
    let grow = |store: &Store, run, steady| {
        let master_event = MasterEvent::new(EventId(random()), "t".into(), json!({})).unwrap();
        let now = ClockReading { run, steady, wall: steady };
        let end = store.commit(now, &[LogInput::Master(master_event)]).unwrap().end;
        Some(store.read_batch(0, end).unwrap().until)
    };
    let [original, restored, rolled_back] = [(); 3].map(|()| Disk::default().store());
    let [shared, ..] = [&original, &restored, &rolled_back].map(|store| grow(store, 1, 0));
    let later = grow(&original, 1, 1);
    grow(&original, 2, 2);
    grow(&restored, 3, 1);
    grow(&rolled_back, 1, 2);
    let positions = |store: &Store| [shared, later].map(|at| store.resolve_cursor(at).unwrap());
    assert_eq!([&original, &restored, &rolled_back].map(positions), [[1, 2], [1, 0], [1, 0]]);
    // A cursor stays valid after its event has expired.
    grow(&original, 2, 2 * WEEK.as_micros() as u64);
    grow(&restored, 3, 2 * WEEK.as_micros() as u64);
    assert_eq!([&original, &restored].map(positions), [[1, 2], [1, 0]]);
}

#[tokio::test]
async fn a_full_disk_acknowledges_nothing_and_the_log_recovers_and_says_what_it_dropped() {
    let disk = Disk::default();
    let log = EventLog::start(disk.store()).unwrap();
    let (minion, batch) = (connect(&log, "web", 1).await, first_batch(&[event("theirs")]));
    disk.set_full(true);
    assert!(matches!(minion.sender.call(batch.clone()).await, Err(CallError::Failed(_))));
    log.publish("ours".into(), json!("x".repeat(32 << 20)));
    log.publish("too much".into(), json!(1));
    disk.set_full(false);
    while minion.sender.call(batch.clone()).await.is_err() {}
    log.flush().await.unwrap();
    let mut tags = tags(&log).await;
    tags.sort();
    assert_eq!(tags, ["brine/log/dropped", "ours", "theirs"]);
}

#[tokio::test]
async fn a_burst_of_job_events_waits_for_the_log_and_none_is_dropped() {
    let log = in_memory();
    for n in 0..6 {
        log.publish_to_cluster(format!("salt/job/{n}/ret/a"), json!("x".repeat(8 << 20)), None);
    }
    log.publish("other".into(), json!(1));
    log.flush().await.unwrap();
    assert_eq!((log.end(), log.get(7).await.unwrap().unwrap().0), (7, "other".into()));
}

#[tokio::test]
async fn a_scheduled_run_that_two_members_have_stored_is_logged_once_by_each() {
    let members = [in_memory(), in_memory()];
    for (jid, log) in members.iter().enumerate() {
        let key = Some(EventKey::new("run"));
        log.publish_to_cluster(format!("salt/job/{jid}/ret/a"), json!({}), key);
        log.flush().await.unwrap();
    }
    let batch = members[0].0.store.read_batch(0, 1).unwrap();
    assert_eq!(batch.entries.len(), 1);
    let copy = LogInput::Replicate { peer: "m0".parse().unwrap(), batch, is_history: false };
    members[1].0.queue.flush(Some(copy)).await.unwrap().unwrap();
    assert_eq!(tags(&members[1]).await, ["salt/job/1/ret/a"]);
}

/// Logs a return of `bytes` bytes from `minion` at time `second`.
fn log_return(store: &Store, second: u64, minion: &str, bytes: usize) -> u64 {
    let (tag, data) = (format!("salt/job/1/ret/{minion}"), json!("x".repeat(bytes)));
    let input = LogInput::Master(MasterEvent::new(EventId(random()), tag, data).unwrap());
    store
        .commit(ClockReading { run: 1, steady: second * 1_000_000, wall: 0 }, &[input])
        .unwrap()
        .end
}

#[test]
fn a_large_new_event_stays_for_a_minute_in_a_log_that_is_full_of_equal_shares() {
    let store = Disk::default().store().with_disk_limit(|_| 50_000);
    (0..100).for_each(|n| _ = log_return(&store, 0, &format!("m{}", n % 20), 500));
    let large = log_return(&store, 100, "new", 10_000);
    log_return(&store, 130, "m0", 2000);
    assert!(store.get(large).unwrap().is_some());
    log_return(&store, 161, "m0", 2000);
    assert!(store.get(large).unwrap().is_none());
}

#[test]
fn a_flood_is_not_spared_for_being_recent() {
    let store = Disk::default().store().with_disk_limit(|_| 50_000);
    let old = Vec::from_iter((0..9).map(|_| log_return(&store, 0, "quiet", 2000)));
    (0..45).for_each(|_| _ = log_return(&store, 100, "loud", 2000));
    assert!(old.into_iter().all(|seq| store.get(seq).unwrap().is_some()));
}

#[test]
fn a_log_that_may_not_grow_keeps_its_size_through_any_number_of_trims() {
    let is_full = Arc::new(AtomicBool::new(false));
    let store = Disk::default().store().with_disk_limit({
        let is_full = is_full.clone();
        move |used| if is_full.load(Ordering::SeqCst) { used } else { u64::MAX }
    });
    (0..50).for_each(|_| _ = log_return(&store, 0, "a", 500));
    is_full.store(true, Ordering::SeqCst);
    (0..200).for_each(|_| _ = log_return(&store, 0, "a", 500));
    assert!((200..=202).contains(&store.removed_count().unwrap()));
}
