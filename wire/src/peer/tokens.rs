//! Messages that replicate the API's tokens between the members of a cluster. No message holds a
//! token, only its hash.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::types::ids::byte_id;

byte_id!(
    /// The hash of a token or of a one-time code. It identifies the token, and is no secret.
    TokenHash,
    32
);

impl TokenHash {
    pub fn of(token: &str) -> Self {
        Self(blake3::derive_key("brine token 1", token.as_bytes()))
    }
}

/// A token as members store it. It changes once at most, when it is revoked.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TokenRecord {
    pub hash: TokenHash,
    /// For a sign-in session, the account whose limit of sessions it counts against.
    pub session_of: Option<String>,
    /// For a program's token, the account that it counts against, also once it is revoked.
    #[serde(default)]
    pub created_by: Option<String>,
    /// In microseconds since 1970. Every member forgets the record then.
    pub expires: u64,
    /// What the token stands for, in the master's own encoding. `None` if it is revoked.
    pub grant: Option<ByteBuf>,
}

/// Asks for the records that the peer has stored or changed, including its copies of others'.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct ReadTokens {
    /// The `through` of the last batch on this link, or 0.
    pub after: u64,
    /// Long-poll if there are none.
    pub wait: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TokenBatch {
    pub records: Vec<TokenRecord>,
    pub through: u64,
    pub more: bool,
}

/// Stores records on the peer, which replies once they are in effect.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoreTokens(pub Vec<TokenRecord>);

/// Uses up a one-time code. Only the member that issued it has it, and replies with its grant.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct RedeemCode(pub TokenHash);
