//! Message size limits, before and after sign-on.

use std::io::{BufReader, Read, Write};
use std::net::TcpStream;

use brine_wire::link::packet::{Kind, Packet};
use brine_wire::link::{sign_on, zmtp};
use brine_wire::minion::register::{RegisterCall, RegisterReply};
use brine_wire::{ChunkHash, ChunkRef, SealedChunk, ToMaster, codec};

use super::*;
use crate::register_calls::{FakeMinion, calls, chunk};

/// A chunk of eight `vm` records for `edge`, larger than a real minion would build.
fn chunk_of(bytes: usize) -> SealedChunk {
    let mut unpacked = Vec::new();
    for id in b'1'..=b'8' {
        let len = if id == b'8' { bytes - unpacked.len() } else { MIB };
        let packed = codec::encode(&json!({"a": "x".repeat(len - 14)}));
        unpacked.extend([&[1, id][..], &(packed.len() as u32).to_le_bytes(), &packed].concat());
    }
    let hash = blake3::keyed_hash(&blake3::derive_key("brine chunk 1", b"edge\0vm"), &unpacked);
    SealedChunk {
        name: ChunkRef { hash: ChunkHash(hash.into()), records: 8 },
        body: [vec![1], lz4_flex::compress_prepend_size(&unpacked)].concat(),
    }
}

#[test]
fn an_unpacked_chunk_is_limited_to_8_mib() {
    let fleet = Fleet::with_memory_cap(CAP);
    let master = fleet.master("m1", json!({}));
    let caller = FakeMinion::sign_on(&master);
    let ([under], [over]) = (calls(1, [chunk_of(8 * MIB)]), calls(2, [chunk_of(8 * MIB + 1)]));
    assert_eq!(caller.call(under), RegisterReply::Committed);
    caller.assert_refused(over, "8388609 bytes, and the limit is 8 MiB");
    assert_eq!(master.answer(&["resource.count"]), json!({"vm": 8}));
}

#[test]
fn a_message_over_8_mib_ends_only_its_own_session() {
    let fleet = Fleet::with_memory_cap(CAP);
    let master = fleet.master("m1", json!({}));
    let caller = FakeMinion::sign_on(&master);
    let [call] = calls(1, [chunk(0..1, "red")]);
    let with_body = |bytes| RegisterCall { body: Some(vec![1; bytes]), ..call.clone() };
    let rest = Packet::encode(Kind::Request, 0, &ToMaster::from(with_body(MIB))).len() - MIB;
    caller.assert_refused(with_body(8 * MIB - rest), "the chunk");
    caller.session.sender.notify(with_body(8 * MIB - rest + 1));
    master.wait_for_log("edge ended: a message exceeded the limit of 8388608 bytes");
    wait_until("the session to end", || caller.session.sender.is_closed());
    assert_eq!(FakeMinion::sign_on(&master).call(call), RegisterReply::Committed);
}

#[test]
fn an_unauthenticated_client_is_limited_to_4_kib_and_10_seconds() {
    let fleet = Fleet::with_memory_cap(CAP);
    let master = fleet.master("m1", json!({"log_level": "debug"}));
    let _minion = fleet.minion("a", &[&master], json!({}));
    // Everything that the master sends before it closes the connection.
    let answer_to = |bytes: &[u8]| {
        let mut stream = TcpStream::connect(master.address()).unwrap();
        stream.write_all(&[&zmtp::greeting(), bytes].concat()).unwrap();
        Vec::from_iter(BufReader::new(stream).bytes().map_while(Result::ok))
    };
    let refusal = zmtp::frame(&sign_on::refusal());
    answer_to(&zmtp::frame(&[0; 4096]));
    master.wait_for_log("does not speak Brine's sign-on");
    assert!(!answer_to(&zmtp::frame(&[0; 4097])).ends_with(&refusal));
    master.wait_for_log("4097 bytes, and the limit is 4096");
    answer_to(&zmtp::frame(&[0; 4096])[..100]);
    master.wait_for_log("the limit of 10 seconds");
    assert_eq!(master.job(&["a", "test.ping"]), json!({"a": true}));
}
