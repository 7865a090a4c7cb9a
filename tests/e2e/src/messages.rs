//! Pins the encoding of every message and reply, since older releases read them.
//!
//! This test is not in `brine-wire` because that crate is optimised, and optimising the sampler for
//! every message takes over a minute.

use brine_fuzz::golden::{check, lines};
use brine_harness::repo_path;
use brine_wire::codec::encode;
use brine_wire::link::packet::ReplyVisitor;
use brine_wire::link::sign_on::Hello;
use brine_wire::peer::messages::ToPeer;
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
