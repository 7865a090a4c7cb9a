//! One-time sign-in codes. A code lives only in the memory of the member that issued it, and the
//! others ask that member to use it up. So it works once in the whole cluster, without a quorum.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use brine_access::Principal;
use brine_runtime::ipc::OverLimit;
use brine_runtime::locked::Locked;
use brine_wire::codec;
use brine_wire::peer::tokens::{RedeemCode, TokenHash};
use serde_bytes::ByteBuf;
use tokio::time::timeout;

use super::replication::PEER_TIMEOUT;
use super::{Tokens, new_secret};
use crate::cluster::membership::Peer;

pub(crate) const CODE_LIFETIME: Duration = Duration::from_secs(10 * 60);

/// The most unused codes of one account.
const MAX_CODES: usize = 100;

/// Who asked for each unused code, and when.
pub(super) type Codes = HashMap<TokenHash, (Principal, Instant)>;

impl Tokens {
    /// Returns a code that signs `principal` in once.
    pub(crate) fn issue_code(&self, principal: &Principal) -> Result<String> {
        let (mut codes, account) = (self.0.codes.locked(), principal.who.account());
        codes.retain(|_, (_, issued)| issued.elapsed() < CODE_LIFETIME);
        let unused = codes.values().filter(|(owner, _)| owner.who.account() == account).count();
        ensure!(unused < MAX_CODES, OverLimit(format!("you have {MAX_CODES} unused codes")));
        let code = new_secret();
        codes.insert(TokenHash::of(&code), (principal.clone(), Instant::now()));
        Ok(code)
    }

    /// Uses up a code, and returns who asked for it.
    pub(crate) async fn redeem_code(&self, code: &str) -> Option<Principal> {
        let request = RedeemCode(TokenHash::of(code));
        let ask = |peer: Peer| async move {
            Ok(timeout(PEER_TIMEOUT, peer.sender.call(request)).await??)
        };
        let encoded = match self.redeem_local_code(request) {
            Some(encoded) => encoded,
            None => self.0.cluster.broadcast(ask).await.0.into_iter().flatten().next()?,
        };
        codec::decode(&encoded).ok()
    }

    pub(crate) fn redeem_local_code(&self, RedeemCode(hash): RedeemCode) -> Option<ByteBuf> {
        let (principal, issued) = self.0.codes.locked().remove(&hash)?;
        (issued.elapsed() < CODE_LIFETIME).then(|| codec::encode(&principal).into())
    }
}
