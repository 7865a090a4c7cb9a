use std::fs;
use std::time::Duration;

use brine_transport::{Credentials, Incoming, Listener, Session, dial};
use brine_wire::link::sign_on::Port;
use brine_wire::minion::events::{EventBatch, EventReply, KEY_LIFETIME};
use brine_wire::value::json;
use brine_wire::{KeyPair, MasterIdentity, StoreId, ToMaster, random};
use tempfile::{TempDir, tempdir};

use super::*;

/// A master on loopback that keeps one stream in memory.
struct FakeMaster {
    address: Address,
    identity: MasterIdentity,
    session: Session<ToMaster, ()>,
    /// The tags received, and `gap N` for each gap.
    log: watch::Receiver<Vec<String>>,
}

impl FakeMaster {
    /// Starts a master that fails its first `refusals` batches.
    async fn start(mut refusals: u32) -> Self {
        let credentials =
            || Credentials::new(Port::Minions, KeyPair::generate(), (), Duration::from_secs(5));
        let mut listener = Listener::bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let address = listener.address().to_string().parse().unwrap();
        let (writer, log) = watch::channel(Vec::new());
        tokio::spawn(async move {
            let answered =
                credentials().respond::<(), (), _>(listener.accept().await.unwrap()).await;
            let (mut session, mut offset) = (answered.unwrap().1, None);
            session.sender.admit();
            session.sender.notify(());
            while let Ok(Incoming { message: ToMaster::Events(batch), responder }) =
                session.receive().await
            {
                if refusals > 0 {
                    refusals -= 1;
                    responder.fail("the disk is full");
                    continue;
                }
                if let Some(fresh) = batch.after(offset) {
                    let gap = (fresh.lost > 0).then(|| format!("gap {}", fresh.lost));
                    let tags = fresh.events.iter().filter_map(|e| Some(e.content.clone()?.tag));
                    writer.send_modify(|log| log.extend(gap.into_iter().chain(tags)));
                    offset = Some(batch.end());
                }
                responder.reply::<EventBatch>(&EventReply { offset });
            }
        });
        let called =
            credentials().initiate::<(), _, _>(dial(&address).await.unwrap(), |_| Ok(())).await;
        let mut session = called.unwrap().1;
        session.receive().await.unwrap();
        let identity = MasterIdentity {
            bootstrap_id: None,
            cluster: None,
            member: "m".parse().unwrap(),
            store: StoreId(random()),
        };
        Self { address, identity, session, log }
    }

    async fn receive(&self, outbox: &Outbox, until: Until) -> Result<()> {
        Ok(outbox.deliver(&self.address, &self.identity, &self.session.sender, until).await?)
    }

    /// Delivers up to `event`, and returns the master's log.
    async fn catch_up(&self, outbox: &Outbox, event: QueuedEvent) -> Vec<String> {
        self.receive(outbox, Until::Delivered(event)).await.unwrap();
        self.log.borrow().clone()
    }
}

fn open(dir: &TempDir, bytes: u64, masters: &[&FakeMaster]) -> Outbox {
    let recipients = Recipients::All(masters.iter().map(|master| master.address.clone()).collect());
    let settings = OutboxSettings { event_outbox_max_bytes: bytes, ..OutboxSettings::default() };
    Outbox::open(dir.path(), &settings, recipients).unwrap()
}

fn event(tag: impl ToString) -> NewEvent {
    NewEvent { tag: tag.to_string(), data: json!("x".repeat(500)), key: None, one_master: false }
}

async fn enqueue(outbox: &Outbox, tags: std::ops::Range<u64>) -> QueuedEvent {
    let mut last = None;
    for tag in tags {
        last = Some(outbox.enqueue(event(tag)).await.unwrap());
    }
    last.unwrap()
}

fn tags(numbers: std::ops::Range<u64>) -> Vec<String> {
    numbers.map(|number| number.to_string()).collect()
}

fn files(dir: &TempDir) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

#[tokio::test]
async fn the_daemon_delivers_events_from_concurrent_calls_in_order_despite_refusals() {
    let (dir, master) = (tempdir().unwrap(), FakeMaster::start(2).await);
    let daemon = open(&dir, 400_000, &[&master]);
    let calls = async {
        let mut calls = tokio::task::JoinSet::new();
        for tag in 0..200 {
            let call = if tag % 4 == 0 { open(&dir, 400_000, &[&master]) } else { daemon.clone() };
            calls.spawn(async move { (call.enqueue(event(tag)).await.unwrap().number, tag) });
        }
        let mut queued = calls.join_all().await;
        queued.push((enqueue(&open(&dir, 400_000, &[&master]), 200..201).await.number, 200));
        queued.sort_unstable();
        let log = master.log.clone().wait_for(|log| log.len() > 200).await.unwrap().clone();
        assert_eq!(log, Vec::from_iter(queued.iter().map(|(_, tag)| tag.to_string())));
        master.session.sender.close();
    };
    tokio::join!(master.receive(&daemon, Until::SessionEnds), calls).0.unwrap();
}

#[tokio::test]
async fn an_event_stays_until_each_master_has_it_and_then_its_file_goes() {
    let (dir, near, far) =
        (tempdir().unwrap(), FakeMaster::start(0).await, FakeMaster::start(1).await);
    let outbox = open(&dir, 100_000, &[&near, &far]);
    let last = enqueue(&outbox, 0..30).await;
    assert_eq!(near.catch_up(&outbox, last).await, tags(0..30));
    let refusal = far.receive(&outbox, Until::Delivered(last)).await.unwrap_err();
    assert_eq!(refusal.to_string(), "the disk is full");
    let [none, all] = [&near, &far].map(|master| outbox.backlog(&master.address).unwrap());
    assert_eq!(none, Backlog { events: 0, bytes: 0, oldest: None });
    assert!(all.events == 30 && all.bytes > 15_000 && all.oldest.is_some(), "{all:?}");
    assert!(files(&dir).len() > 2);
    assert_eq!(far.catch_up(&open(&dir, 100_000, &[&near, &far]), last).await, tags(0..30));
    assert_eq!(files(&dir).len(), 1);
}

#[tokio::test]
async fn a_full_outbox_names_its_limit_until_it_can_evict_delivered_events() {
    let (dir, near, far) =
        (tempdir().unwrap(), FakeMaster::start(0).await, FakeMaster::start(0).await);
    let outbox = open(&dir, 10_000, &[&near, &far]);
    let mut last = enqueue(&outbox, 0..1).await;
    let refusal = loop {
        match outbox.enqueue(event(last.number + 1)).await {
            Ok(queued) => last = queued,
            Err(refusal) => break refusal.to_string(),
        }
    };
    assert!(refusal.contains("raise event_outbox_max_bytes"), "{refusal}");
    near.catch_up(&outbox, last).await;
    let end = last.number + 4;
    let last = enqueue(&outbox, last.number + 1..end).await;
    assert_eq!(near.catch_up(&outbox, last).await, tags(0..end));
    let log = far.catch_up(&outbox, last).await;
    let lost = end + 1 - log.len() as u64;
    assert!((3..8).contains(&lost), "{log:?}");
    assert_eq!(log, [vec![format!("gap {lost}")], tags(lost..end)].concat());
}

#[tokio::test]
async fn a_key_is_remembered_for_a_day_after_its_event_has_left() {
    let (dir, master) = (tempdir().unwrap(), FakeMaster::start(0).await);
    let outbox = open(&dir, 50_000, &[&master]);
    let keyed = || NewEvent { key: Some("deploy".into()), ..event(0) };
    let first = outbox.enqueue(keyed()).await.unwrap();
    assert_eq!(outbox.enqueue(keyed()).await.unwrap(), first);
    master.catch_up(&outbox, enqueue(&outbox, 1..12).await).await;
    assert_eq!(open(&dir, 50_000, &[&master]).enqueue(keyed()).await.unwrap(), first);
    assert_eq!(master.catch_up(&outbox, first).await, tags(0..12));

    let content = EventContent::new("0".into(), &json!(1), Some("deploy"));
    let again = outbox.with_queue(|queue, mut now| {
        now.steady += KEY_LIFETIME.as_micros() as u64;
        queue.enqueue(now, &[CheckedEvent { content, one_master: false }])
    });
    assert_eq!(again.unwrap().remove(0).unwrap().number, 12);
}

#[tokio::test]
async fn events_expire_by_the_monotonic_clock_and_the_master_gets_a_gap() {
    let (dir, master) = (tempdir().unwrap(), FakeMaster::start(0).await);
    let outbox = open(&dir, 50_000, &[&master]);
    let expired = enqueue(&outbox, 0..20).await;
    let waiting = |steady: u64, wall: u64| {
        let backlog = outbox.with_queue(|queue, now| {
            let now = ClockReading { steady: now.steady + steady, wall: now.wall + wall, ..now };
            queue.backlog(now, &master.address)
        });
        backlog.unwrap().events
    };
    let hour = 3_600_000_000;
    assert_eq!([waiting(23 * hour, 9000 * hour), waiting(25 * hour, 0)], [20, 0]);
    assert!(master.receive(&outbox, Until::Delivered(expired)).await.is_err());
    assert_eq!(master.catch_up(&outbox, enqueue(&outbox, 20..21).await).await, ["gap 20", "20"]);
}

#[tokio::test]
async fn a_damaged_segment_loses_only_its_own_events_and_the_master_gets_a_gap() {
    let (dir, master) = (tempdir().unwrap(), FakeMaster::start(0).await);
    let last = enqueue(&open(&dir, 50_000, &[&master]), 0..20).await;
    fs::write(&files(&dir)[1], "rubbish").unwrap();
    let log = master.catch_up(&open(&dir, 50_000, &[&master]), last).await;
    let from = log.iter().position(|tag| tag.starts_with("gap")).unwrap() as u64;
    let lost = 21 - log.len() as u64;
    assert!(from > 0 && lost < 7, "{log:?}");
    assert_eq!(log, [tags(0..from), vec![format!("gap {lost}")], tags(from + lost..20)].concat());
}

#[tokio::test]
async fn an_event_for_one_master_goes_to_the_first_that_was_sent_it() {
    let (dir, first, other) =
        (tempdir().unwrap(), FakeMaster::start(1).await, FakeMaster::start(0).await);
    let outbox = open(&dir, 50_000, &[&first, &other]);
    let single = outbox.enqueue(NewEvent { one_master: true, ..event("single") }).await.unwrap();
    first.receive(&outbox, Until::Delivered(single)).await.unwrap_err();
    let last = outbox.enqueue(event("both")).await.unwrap();
    assert_eq!(other.catch_up(&outbox, last).await, ["both"]);
    let logs = tokio::join!(other.catch_up(&outbox, single), first.catch_up(&outbox, last));
    assert_eq!([logs.0, logs.1], [&["both"][..], &["single", "both"]]);
}

#[tokio::test]
async fn a_store_that_was_replaced_is_given_nothing_until_it_answers_again() {
    let (dir, old, mut new) =
        (tempdir().unwrap(), FakeMaster::start(2).await, FakeMaster::start(0).await);
    new.address = old.address.clone();
    let outbox = open(&dir, 50_000, &[&old]);
    let single = async |tag| outbox.enqueue(NewEvent { one_master: true, ..event(tag) }).await;
    for tag in ["inherited", "unclaimed"] {
        let event = single(tag).await.unwrap();
        // The old master first refuses the first event, and then an empty probe batch.
        old.receive(&outbox, Until::Delivered(event)).await.unwrap_err();
        assert_eq!(new.catch_up(&outbox, event).await.last().unwrap(), tag);
    }
    assert_eq!(old.catch_up(&outbox, single("back").await.unwrap()).await, ["back"]);
}

#[tokio::test]
async fn an_event_that_a_master_would_refuse_is_not_queued() {
    let dir = tempdir().unwrap();
    let outbox = open(&dir, 1 << 30, &[]).with_minion_id("web".parse().unwrap());
    let large = NewEvent { data: json!("x".repeat(1 << 20)), ..event("t") };
    for (event, reason) in [(event("salt/minion/db/start"), "is reserved"), (large, "1 MiB")] {
        assert!(outbox.enqueue(event).await.unwrap_err().to_string().contains(reason));
    }
    assert_eq!(outbox.enqueue(event("salt/minion/web/start")).await.unwrap().number, 0);
}
