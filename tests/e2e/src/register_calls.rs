//! The master's replies to register calls that a real minion never makes, or cannot be made to send
//! on demand.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use brine_harness::{Fleet, Master, wait_until};
use brine_transport::{CallError, Credentials, Remote, Session};
use brine_wire::link::sign_on::Port;
use brine_wire::minion::register::{RegisterCall, RegisterReply, Totals};
use brine_wire::types::packed;
use brine_wire::{
    Admission, Chunker, Generation, KeyPair, Manifest, MasterIdentity, MinionClaim, Record, Scope,
    SealedChunk, ToMaster, ToMinion,
};
use serde_json::json;
use tokio::runtime::Runtime;

use crate::inventories::{colours, status};

/// A fake minion `edge` that sends only the calls that the test chooses.
pub(crate) struct FakeMinion {
    pub(crate) session: Session<ToMaster, ToMinion>,
    runtime: Runtime,
}

impl FakeMinion {
    pub(crate) fn sign_on(master: &Master) -> Self {
        let claim = MinionClaim { id: "edge".parse().unwrap(), instance: None };
        let key = KeyPair::from_secret([7; 32]);
        let credentials = Credentials::new(Port::Minions, key, claim, Duration::from_secs(30));
        let (runtime, address) = (Runtime::new().unwrap(), master.address().to_string());
        let session = runtime.block_on(async {
            let connection = brine_transport::dial(&address.parse().unwrap()).await.unwrap();
            let (_, mut session): (Remote<MasterIdentity>, Session<_, _>) =
                credentials.initiate(connection, |_| Ok(())).await.unwrap();
            let first = session.receive().await.unwrap().message;
            assert!(matches!(first, ToMinion::Admission(Admission::Accepted)), "{first:?}");
            session
        });
        Self { session, runtime }
    }

    fn try_call(&self, call: RegisterCall) -> Result<RegisterReply, CallError> {
        self.runtime.block_on(self.session.sender.call(call))
    }

    pub(crate) fn call(&self, call: RegisterCall) -> RegisterReply {
        self.try_call(call).unwrap()
    }

    #[track_caller]
    pub(crate) fn assert_refused(&self, call: RegisterCall, message: &str) {
        match self.call(call) {
            RegisterReply::Refused(why) => assert!(why.to_string().contains(message), "{why}"),
            other => panic!("it was answered {other:?}"),
        }
    }
}

fn seal(minion: &str, rtype: &str, ids: &[String], colour: &str) -> SealedChunk {
    let scope = Scope { minion: minion.parse().unwrap(), rtype: rtype.parse().unwrap() };
    let packed = packed::pack_value(&brine_wire::json!({"colour": colour}));
    let mut chunker = Chunker::new(&scope, u32::MAX);
    for id in ids {
        assert!(chunker.push(Record { id, packed: &packed }).unwrap().is_none());
    }
    chunker.finish().unwrap()
}

pub(crate) fn chunk(numbers: Range<u32>, colour: &str) -> SealedChunk {
    seal("edge", "vm", &Vec::from_iter(numbers.map(|n| format!("vm-{n}"))), colour)
}

/// The calls that register these chunks, each with its body.
pub(crate) fn calls<const N: usize>(
    generation: u64,
    chunks: [SealedChunk; N],
) -> [RegisterCall; N] {
    let manifest = Manifest(chunks.iter().map(|chunk| chunk.name).collect());
    let totals = Totals { count: manifest.count(), manifest: manifest.hash() };
    std::array::from_fn(|index| RegisterCall {
        chunk_rtype: "vm".parse().unwrap(),
        generation: Generation(generation),
        chunk_index: index as u32,
        chunk: Some(chunks[index].name),
        body: Some(chunks[index].body.clone()),
        chunk_final: (index == N - 1).then_some(totals),
        functions: None,
        per_host: None,
        since: None,
    })
}

fn three_calls(generation: u64, colour: &str) -> [RegisterCall; 3] {
    calls(generation, [0..10, 10..20, 20..30].map(|numbers| chunk(numbers, colour)))
}

fn without_body(call: &RegisterCall) -> RegisterCall {
    RegisterCall { body: None, ..call.clone() }
}

#[test]
fn a_minion_is_limited_to_1000_types() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let caller = FakeMinion::sign_on(&master);
    let offer = |number: u32| {
        let rtype = format!("t{number}");
        let [call] = calls(1, [seal("edge", &rtype, &["one".into()], "red")]);
        RegisterCall { chunk_rtype: rtype.parse().unwrap(), ..without_body(&call) }
    };
    (0..1000).for_each(|number| assert_eq!(caller.call(offer(number)), RegisterReply::SendBody));
    caller.assert_refused(offer(1000), "1000 types, which is the limit");
    assert_eq!(caller.call(offer(0)), RegisterReply::SendBody);
}

#[test]
fn a_repeated_chunk_is_harmless_and_a_gap_is_refused() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let caller = FakeMinion::sign_on(&master);
    let [first, second, last] = three_calls(2, "red");
    caller.assert_refused(second.clone(), "chunk 0 must come first");
    assert_eq!(caller.call(without_body(&first)), RegisterReply::SendBody);
    assert_eq!(caller.call(first.clone()), RegisterReply::Stored);
    caller.assert_refused(last.clone(), "chunk 1 must come first");
    for call in [&second, &first, &second, &without_body(&first)] {
        assert_eq!(caller.call(call.clone()), RegisterReply::Stored);
    }
    assert_eq!(colours(&master), json!({}));
    for _ in 0..2 {
        assert_eq!(caller.call(last.clone()), RegisterReply::Committed);
        assert_eq!(colours(&master), json!({"red": 30}));
    }
    caller.assert_refused(three_calls(1, "blue")[0].clone(), "already has generation 2");
}

#[test]
fn a_wrong_hash_wrong_totals_a_repeated_id_and_too_many_are_refused_and_change_nothing() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({"max_resources": 30}));
    let caller = FakeMinion::sign_on(&master);
    three_calls(1, "red").into_iter().for_each(|call| drop(caller.call(call)));

    let [blue] = calls(2, [chunk(0..10, "blue")]);
    let [green] = calls(2, [chunk(0..10, "green")]);
    for (mut calls, message) in [
        (vec![RegisterCall { body: green.body, ..blue.clone() }], "does not have the hash"),
        (vec![RegisterCall { chunk_final: green.chunk_final, ..blue }], "do not add up"),
        (calls(2, [chunk(0..10, "blue"), chunk(9..20, "blue")]).into(), "\"vm-9\""),
        (calls(2, [chunk(0..31, "blue")]).into(), "max_resources"),
    ] {
        let last = calls.pop().unwrap();
        calls.into_iter().for_each(|call| assert_eq!(caller.call(call), RegisterReply::Stored));
        caller.assert_refused(last, message);
        assert!(status(&master, "edge", "vm")["last_error"].as_str().unwrap().contains(message));
        assert_eq!(colours(&master), json!({"red": 30}));
    }
}

#[test]
fn a_minion_can_neither_change_nor_probe_nor_adopt_what_another_has_registered() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let file = fleet.write("vms.csv", "id,colour\nvm-0,red\n");
    let _other = fleet.minion("other", &[&master], crate::inventories::from_file(&file));
    master.wait_for_count(json!({"vm": 1}));
    let caller = FakeMinion::sign_on(&master);

    let [theirs] = calls(9, [seal("other", "vm", &["vm-0".into()], "red")]);
    assert_eq!(caller.call(without_body(&theirs)), RegisterReply::SendBody);
    caller.assert_refused(theirs, "does not have the hash");
    let [grains] = calls(9, [seal("edge", "minion", &["other".into()], "blue")]);
    caller.assert_refused(
        RegisterCall { chunk_rtype: "minion".parse().unwrap(), ..grains },
        "own id",
    );
    let [same_id] = calls(9, [chunk(0..1, "blue")]);
    assert_eq!(caller.call(same_id), RegisterReply::Committed);
    assert_eq!(master.answer(&["resource.show_grains", "vm", "vm-0", "other"])["colour"], "red");
}

#[test]
fn after_a_kill_at_any_moment_the_master_has_every_chunk_and_inventory_that_it_acknowledged() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let calls_of = |generation: u64| three_calls(generation, &format!("c{generation}"));
    let mut generation = 0;
    for round in 0..9 {
        let (caller, first, answered) =
            (FakeMinion::sign_on(&master), generation + 1, AtomicU64::new(0));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let replies =
                    (first..).flat_map(calls_of).map_while(|call| caller.try_call(call).ok());
                for reply in replies {
                    assert!(matches!(reply, RegisterReply::Stored | RegisterReply::Committed));
                    answered.fetch_add(1, Ordering::Relaxed);
                }
            });
            wait_until("some calls", || answered.load(Ordering::Relaxed) > 3 + round);
            master.kill();
        });
        master.start();

        let answered = answered.into_inner();
        let (committed, stored) = (first - 1 + answered / 3, answered as usize % 3);
        generation = status(&master, "edge", "vm")["generation"].as_u64().unwrap();
        assert!(generation >= committed, "{generation} after {committed}");
        assert_eq!(colours(&master), json!({format!("c{generation}"): 30}));
        if generation == committed {
            let caller = FakeMinion::sign_on(&master);
            for call in &calls_of(committed + 1)[..stored] {
                assert_eq!(caller.call(without_body(call)), RegisterReply::Stored);
            }
        }
    }
}

#[test]
fn a_duplicate_id_or_chunk_is_refused_whichever_shard_has_the_first() {
    let fleet = Fleet::new();
    let ring =
        json!({"cluster_cache_routing": {"resource_grains": "ring"}, "cluster_ring_replicas": 1});
    let [m1, m2, _m3] = &fleet.cluster(ring);
    let tenth = |n: usize| chunk(n as u32 * 10..n as u32 * 10 + 10, "red");
    let first = FakeMinion::sign_on(m1);
    calls::<8>(1, std::array::from_fn(tenth)).into_iter().for_each(|call| drop(first.call(call)));
    m2.wait_for_count(json!({"vm": 80}));

    let caller = FakeMinion::sign_on(m2);
    let offer_with = |extra: SealedChunk| {
        let chunks = std::array::from_fn(|n| if n < 8 { tenth(n) } else { extra.clone() });
        let [kept @ .., last] = calls::<9>(2, chunks);
        kept.iter().for_each(|it| assert_eq!(caller.call(without_body(it)), RegisterReply::Stored));
        last
    };
    for n in 0..8 {
        let id = n as u32 * 10 + 3;
        caller.assert_refused(offer_with(chunk(id..id + 1, "blue")), &format!("\"vm-{id}\""));
        caller.assert_refused(offer_with(tenth(n)), "more than once");
    }
    assert_eq!(caller.call(offer_with(chunk(80..81, "blue"))), RegisterReply::Committed);
    assert_eq!(colours(m2), json!({"red": 80, "blue": 1}));
}
