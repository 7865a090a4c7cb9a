//! Fuzz tests for each layer of a connection.

use brine_fuzz::{Mutator, WIRE_DICTIONARY};

use crate::link::envelope::{Opener, Sealer};
use crate::link::sign_on::{AwaitingAnswer, AwaitingCaller, Hello, Port, SignOnError};
use crate::link::zmtp;
use crate::minion::events::EventContent;
use crate::types::packed::{self, Reader};
use crate::value::{Value, json};
use crate::{Chunk, ChunkHash, ChunkRef, Chunker, KeyPair, Record, Scope, codec};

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
    Mutator::new(corpus, WIRE_DICTIONARY).run(5000, |bytes, random| {
        let whole = decode(bytes, &mut || usize::MAX);
        assert_eq!(decode(bytes, &mut || random.usize(..12)), whole);
        assert!(whole.iter().flatten().all(|message| message.len() <= 300));
    });
}

#[test]
fn a_sign_on_with_any_changed_frame_fails() {
    let (mutator, key) = (Mutator::new(grains(), WIRE_DICTIONARY), KeyPair::from_secret([1; 32]));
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
    let mutator = Mutator::new(grains(), WIRE_DICTIONARY);
    mutator.run(3000, |message, random| {
        let sealed = Sealer::new([1; 32]).seal(message).remove(0);
        let open = |envelope| Opener::new([1; 32]).open(envelope, message.len());
        assert_eq!(open(sealed.clone()), Ok(Some(message.to_vec())));
        let mut changed = sealed.clone();
        mutator.mutate(&mut changed, random);
        assert_eq!(changed == sealed, open(changed).is_ok());
    });
}

#[test]
fn packed_values_that_pass_their_check_mean_the_same_to_every_reader() {
    Mutator::new(grains(), WIRE_DICTIONARY).run(5000, |bytes, _| {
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
    let mutator = Mutator::new(records.iter().cloned().chain([records.concat()]), WIRE_DICTIONARY);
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
