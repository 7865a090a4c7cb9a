//! Pins the encoding of every message and reply, since older releases read them, and fuzzes them.
//!
//! These tests are not in `brine-wire` because that crate is optimised, and optimising the code for
//! every message takes over a minute.

use std::fmt::Debug;

use brine_fuzz::golden::{check, lines};
use brine_fuzz::{Mutator, WIRE_DICTIONARY};
use brine_harness::repo_path;
use brine_wire::codec::{self, encode};
use brine_wire::link::packet::{Kind, Packet, ReplyVisitor};
use brine_wire::link::sign_on::Hello;
use brine_wire::minion::jobs;
use brine_wire::peer::messages::ToPeer;
use brine_wire::value::json;
use brine_wire::{MasterIdentity, MinionClaim, ToMaster, ToMinion};
use serde::Serialize;
use serde::de::DeserializeOwned;

struct Samples(Vec<String>);

impl Samples {
    fn add<T: Serialize + DeserializeOwned>(&mut self, label: &str) {
        self.0.extend(lines::<T>(label, encode));
    }
}

impl ReplyVisitor for Samples {
    fn visit<Reply: Serialize + DeserializeOwned>(&mut self, request: &'static str) {
        self.add::<Reply>(&format!("reply to {request}"));
    }
}

#[test]
fn messages_are_encoded_as_released() {
    let mut samples = Samples(Vec::new());
    samples.add::<Hello<MasterIdentity>>("master's hello");
    samples.add::<Hello<MinionClaim>>("minion's hello");
    samples.add::<ToMaster>("to master");
    samples.add::<ToMinion>("to minion");
    samples.add::<ToPeer>("to peer");
    ToMaster::visit_replies(&mut samples);
    ToMinion::visit_replies(&mut samples);
    ToPeer::visit_replies(&mut samples);
    check(repo_path("wire/messages.golden"), samples.0);
}

/// Whether the bytes decode as a `T`. If so, asserts that the value survives a round trip.
fn decodes_as<T: Serialize + DeserializeOwned + Debug>(bytes: &[u8]) -> bool {
    let Ok(message) = codec::decode::<T>(bytes) else { return false };
    let again: T = codec::decode(&codec::encode(&message)).unwrap();
    assert_eq!(format!("{again:?}"), format!("{message:?}"));
    true
}

#[test]
fn a_fuzzed_packet_that_is_understood_can_be_passed_on() {
    let (id, hash) = (Vec::from_iter(0..16), Vec::from_iter(0..32));
    let (offset, part) = (json!({"count": u64::MAX, "last": id}), json!([1, 2]));
    let call = json!({"function": "f", "args": [{"value": {"a": [1.5]}}], "kwargs": []});
    let event = json!({"id": id, "content": {"tag": "a/b", "data": [0x81, 0xa1, b'a', 1]}});
    let messages = [
        json!({"Register": {
            "chunk_rtype": "vm", "generation": 1, "chunk_index": 0, "body": [1], "functions": "a b",
            "chunk": {"hash": hash, "records": 1}, "chunk_final": {"count": 1, "manifest": hash},
        }}),
        json!({"Events": {"stream": id, "follows": offset, "start": offset, "lost": 0, "events": [event]}}),
        json!({"Claim": {"asker": id, "number": 1, "holding": [part]}}),
        json!({"Returns": {"asker": id, "only_copy": true, "parcels": [
            {"part": part, "content": {"Answers": [[0, 0, 0, [b'1']]]}},
            {"part": part, "content": {"Unasked": {"call": call, "retcode": -1, "json": []}}},
        ]}}),
        json!({"Admission": {"Refused": "no"}}),
        json!({"Heads": {"heads": [{"rtype": "vm", "generation": 1, "manifest": hash}], "window_ttl_ms": 1}}),
        json!([{
            "jid": 1, "call": call, "about": {"tgt": "*", "tgt_type": "glob", "user": "u"},
            "valid_ms": 1, "parts": [{"number": 0, "rtype": "vm", "chunk": hash, "ids": "a"}],
        }]),
    ];
    let is_understood = |bytes: &[u8]| {
        Packet::parse(bytes).is_some_and(|Packet { body, .. }| {
            decodes_as::<ToMaster>(body)
                | decodes_as::<ToMinion>(body)
                | decodes_as::<Vec<jobs::JobDispatch>>(body)
        })
    };
    let corpus = messages.map(|message| Packet::encode(Kind::Request, 1, &message));
    assert_eq!(corpus.iter().position(|packet| !is_understood(packet)), None);
    Mutator::new(corpus, WIRE_DICTIONARY).run(5000, |bytes, _| _ = is_understood(bytes));
}
