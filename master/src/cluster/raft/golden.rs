//! Pins the encoding of every Raft message, reply and stored record, since older releases read
//! them.

use brine_fuzz::golden::{check, lines};
use brine_wire::codec::encode;
use brine_wire::peer::cluster::Incarnation;
use brine_wire::peer::messages::KeyRecord;
use serde_bytes::ByteBuf;

use super::StateMachine;
use super::claims::ClaimsHead;
use super::leader::{Committed, Rejected};
use super::messages::{AppendReply, InstallReply, Message, TransferReply, VoteReply};
use super::plans::Plans;
use super::records::{Entry, LogId, SnapshotMeta, Vote};

#[test]
fn messages_and_records_are_encoded_as_released() {
    let all = [
        lines::<Message>("message", encode),
        lines::<AppendReply>("reply to Append", encode),
        lines::<VoteReply>("reply to PreVote and Vote", encode),
        lines::<TransferReply>("reply to Transfer", encode),
        lines::<()>("reply to Piece", encode),
        lines::<InstallReply>("reply to Install", encode),
        lines::<Result<Committed, Rejected>>("reply to Petition", encode),
        lines::<Entry>("stored log entry", encode),
        lines::<Vote>("stored vote", encode),
        lines::<LogId>("stored purged", encode),
        lines::<SnapshotMeta>("stored applied", encode),
        lines::<(SnapshotMeta, ByteBuf)>("stored snapshot", encode),
        lines::<Incarnation>("stored lineage", encode),
        lines::<KeyRecord>("stored key", encode),
        lines::<Plans>("stored plans", encode),
        lines::<ClaimsHead>("stored claims", encode),
        // Members also compare digests of this encoding.
        lines::<StateMachine>("snapshot data", encode),
    ];
    check(concat!(env!("CARGO_MANIFEST_DIR"), "/src/cluster/raft/encoding.golden"), all.concat());
}
