//! Pins the encoding of every message and reply, since older releases read them.

use brine_fuzz::golden::{check, lines};

use crate::codec::encode;
use crate::link::sign_on::Hello;
use crate::peer::messages::ToPeer;
use crate::{MasterIdentity, MinionClaim, ToMaster, ToMinion};

#[test]
fn messages_are_encoded_as_released() {
    let all = [
        lines::<Hello<MasterIdentity>>("master's hello", encode),
        lines::<Hello<MinionClaim>>("minion's hello", encode),
        lines::<ToMaster>("to master", encode),
        lines::<ToMinion>("to minion", encode),
        lines::<ToPeer>("to peer", encode),
        ToMaster::golden_replies(),
        ToMinion::golden_replies(),
        ToPeer::golden_replies(),
    ];
    check(concat!(env!("CARGO_MANIFEST_DIR"), "/messages.golden"), all.concat());
}
