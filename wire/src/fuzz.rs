//! Fuzz tests for each layer of a connection.

use std::fmt::Debug;

use brine_fuzz::Mutator;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::link::envelope::{Opener, Sealer};
use crate::link::packet::{Kind, Packet};
use crate::link::sign_on::{AwaitingAnswer, AwaitingCaller, Hello, Port, SignOnError};
use crate::link::zmtp;
use crate::minion::events::EventContent;
use crate::minion::jobs;
use crate::types::packed::{self, Reader};
use crate::value::{Value, json};
use crate::{
    Chunk, ChunkHash, ChunkRef, Chunker, KeyPair, Record, Scope, ToMaster, ToMinion, codec,
};

/// Frame flags, frame lengths and MessagePack markers.
const DICTIONARY: &[u8] = b"\x01 \x02 \x04 \x06 \xff \x80 \x81 \x90 \x91 \xa0 \xa1a \xc0 \xc1 \xc3 \xc4\x01 \
    \xc7 \xca \xcb\x7f\xf0\0\0\0\0\0\0 \xcf \xd3 \xd9 \xdb\xff\xff\xff\xff \xdd\xff\xff\xff\xff \
    \xdf\xff\xff\xff\xff \xc6\xff\xff\xff\xff \x02\0\0\0\0\0\0\0\x01 \xff\xff\xff\xff\xff\xff\xff\xff";

fn grains() -> [Vec<u8>; 3] {
    let deep = (0..63).fold(json!([]), |inner, _| json!({"a": inner}));
    let wide =
        json!({"n": [0, 200, 70_000, u64::MAX, -1, -200, i64::MIN, 1.5], "t": "é".repeat(20)});
    [json!({"a": null, "b": {"a": true, "c": [[], {}]}}), wide, deep].map(|it| codec::encode(&it))
}

#[test]
fn frames_are_the_same_however_the_bytes_are_cut() {
    let stream = |sizes: &[usize]| {
        let frames = sizes.iter().flat_map(|&size| zmtp::frame(&vec![0; size]));
        Vec::from_iter(zmtp::greeting().into_iter().chain(frames))
    };
    let decode = |mut bytes: &[u8], piece_len: &mut dyn FnMut() -> usize| {
        let (mut decoder, mut found) = (zmtp::Decoder::default(), Vec::new());
        while let Some(mut piece) = bytes.split_off(..piece_len().min(bytes.len())) {
            while let Some(outcome) = decoder.decode(&mut piece, 300).transpose() {
                found.push(outcome);
                if found.last().is_some_and(Result::is_err) {
                    return found;
                }
            }
            assert!(piece.is_empty());
            if bytes.is_empty() {
                break;
            }
        }
        found
    };
    let corpus = [stream(&[0, 1, 2, 3, 0, 9]), stream(&[255, 256]), stream(&[300, 301])];
    Mutator::new(corpus, DICTIONARY).run(5000, |bytes, random| {
        let whole = decode(bytes, &mut || usize::MAX);
        assert_eq!(decode(bytes, &mut || random.usize(..12)), whole);
        assert!(whole.iter().flatten().all(|message| message.len() <= 300));
    });
}

#[test]
fn a_sign_on_with_any_changed_frame_fails() {
    let (mutator, key) = (Mutator::new(grains(), DICTIONARY), KeyPair::from_secret([1; 32]));
    mutator.run(500, |who, random| {
        let who = serde_bytes::ByteBuf::from(&who[..who.len().min(100)]);
        let hello = Hello { who, release: "1".into(), heartbeat_ms: 1, key: None };
        let (corrupted, mut is_changed) = (random.u8(..3), false);
        let mut pass = |number, frame: Vec<u8>| {
            let mut passed = frame.clone();
            if number == corrupted {
                mutator.mutate(&mut passed, random);
            }
            is_changed |= passed != frame;
            passed
        };
        let mut sign_on = || {
            let (caller, first) = AwaitingAnswer::start(Port::Minions, &key)?;
            let (listener, second) =
                AwaitingCaller::answer(Port::Minions, &key, &hello, &pass(0, first))?;
            let (_, third) =
                caller.handle::<serde_bytes::ByteBuf>(&pass(1, second))?.trust(&hello)?;
            Ok::<_, SignOnError>(listener.handle(&pass(2, third))?.hello.who)
        };
        let who = sign_on().ok();
        assert_eq!(who, (!is_changed).then_some(hello.who));
    });
}

#[test]
fn an_envelope_opens_only_unchanged() {
    let mutator = Mutator::new(grains(), DICTIONARY);
    mutator.run(3000, |message, random| {
        let sealed = Sealer::new([1; 32]).seal(message).remove(0);
        let open = |envelope| Opener::new([1; 32]).open(envelope, message.len());
        assert_eq!(open(sealed.clone()), Ok(Some(message.to_vec())));
        let mut changed = sealed.clone();
        mutator.mutate(&mut changed, random);
        assert_eq!(changed == sealed, open(changed).is_ok());
    });
}

/// Whether the bytes decode as a `T`. If so, asserts that the value survives a round trip.
fn decodes_as<T: Serialize + DeserializeOwned + Debug>(bytes: &[u8]) -> bool {
    let Ok(message) = codec::decode::<T>(bytes) else { return false };
    let again: T = codec::decode(&codec::encode(&message)).unwrap();
    assert_eq!(format!("{again:?}"), format!("{message:?}"));
    true
}

#[test]
fn a_packet_that_is_understood_can_be_passed_on() {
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
    Mutator::new(corpus, DICTIONARY).run(5000, |bytes, _| _ = is_understood(bytes));
}

#[test]
fn packed_values_that_pass_their_check_mean_the_same_to_every_reader() {
    Mutator::new(grains(), DICTIONARY).run(5000, |bytes, _| {
        let (value, skipped) = (Reader::new(bytes).value(), Reader::new(bytes).skip());
        let event =
            EventContent { data: bytes.to_vec(), ..EventContent::new("t".into(), &json!(0), None) };
        let json = event.check(None).map(|json| serde_json::from_slice::<Value>(&json).unwrap());
        assert_eq!(json.ok(), value.clone().ok());
        assert!(skipped.is_ok() || value.is_err());
        if packed::check(bytes).is_ok() {
            assert_eq!(codec::decode::<Value>(bytes).unwrap(), value.unwrap());
        }
    });
}

#[test]
fn a_chunk_that_is_received_is_exactly_its_records() {
    let scope = Scope { minion: "a".parse().unwrap(), rtype: "vm".parse().unwrap() };
    let encode_record = |Record { id, packed }: Record<'_>| {
        [&[id.len() as u8], id.as_bytes(), &(packed.len() as u32).to_le_bytes(), packed].concat()
    };
    let records = grains().map(|packed| encode_record(Record { id: "vm-1", packed: &packed }));
    let mutator = Mutator::new(records.iter().cloned().chain([records.concat()]), DICTIONARY);
    mutator.run(5000, |unpacked, random| {
        let hash = blake3::keyed_hash(&crate::types::chunk::scope_key(&scope), unpacked);
        let name = ChunkRef { hash: ChunkHash(hash.into()), records: 1 + 2 * random.u32(..2) };
        let mut body = [&[1], &lz4_flex::compress_prepend_size(unpacked)[..]].concat();
        if random.bool() {
            mutator.mutate(&mut body, random);
        }
        let Ok(chunk) = Chunk::receive(&scope, name, &body) else { return };
        assert_eq!(Vec::from_iter(chunk.records().flat_map(encode_record)), unpacked);
        assert!(chunk.records().all(|record| Chunker::new(&scope, 9).push(record).is_ok()));
    });
}
