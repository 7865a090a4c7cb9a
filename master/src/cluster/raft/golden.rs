//! Pins the encoding of every Raft message, reply and stored record, since older releases read
//! them.

use brine_fuzz::golden::{check, lines};
use brine_wire::codec::encode;
use brine_wire::peer::cluster::Incarnation;
use brine_wire::peer::messages::KeyRecord;
use openraft::raft::{
    AppendEntriesResponse, SnapshotResponse, TransferLeaderResponse, VoteResponse,
};
use openraft::type_config::alias::{EntryOf, LogIdOf, SnapshotMetaOf, VoteOf};
use serde_bytes::ByteBuf;

use super::claims::ClaimsHead;
use super::leader::{Committed, Rejected};
use super::network::Message;
use super::plans::Plans;
use super::{StateMachine, Types};

#[test]
fn messages_and_records_are_encoded_as_released() {
    let all = [
        lines::<Message>("message", encode),
        lines::<AppendEntriesResponse<Types>>("reply to Append", encode),
        lines::<VoteResponse<Types>>("reply to PreVote and Vote", encode),
        lines::<TransferLeaderResponse<Types>>("reply to Transfer", encode),
        lines::<()>("reply to Piece", encode),
        lines::<SnapshotResponse<Types>>("reply to Install", encode),
        lines::<Result<Committed, Rejected>>("reply to Petition", encode),
        lines::<EntryOf<Types>>("stored log entry", encode),
        lines::<VoteOf<Types>>("stored vote", encode),
        lines::<LogIdOf<Types>>("stored purged", encode),
        lines::<SnapshotMetaOf<Types>>("stored applied", encode),
        lines::<(SnapshotMetaOf<Types>, ByteBuf)>("stored snapshot", encode),
        lines::<Incarnation>("stored lineage", encode),
        lines::<KeyRecord>("stored key", encode),
        lines::<Plans>("stored plans", encode),
        lines::<ClaimsHead>("stored claims", encode),
        // Members also compare digests of this encoding.
        lines::<StateMachine>("snapshot data", encode),
    ];
    check(concat!(env!("CARGO_MANIFEST_DIR"), "/src/cluster/raft/encoding.golden"), all.concat());
}
