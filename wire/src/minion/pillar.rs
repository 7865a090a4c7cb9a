//! Messages with which a minion fetches its pillar. The session identifies the minion.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::jobs::PartId;
use super::resource_states::CompileResourcePillar;

/// The most pillar bytes in one message.
pub const PIECE_BYTES: usize = 1 << 20;

/// The commit of each git remote that a pillar was compiled from.
pub type Revision = std::collections::BTreeMap<String, String>;

/// Asks the master to compile the pillar from its current files.
#[derive(Clone, Serialize, Deserialize)]
pub struct CompilePillar {
    /// The minion's grains, as JSON.
    pub grains: String,
    /// `pillarenv`: the only environment to use.
    pub environment: Option<String>,
    /// The environment is not the minion's default, so this pillar must not be used for targeting.
    #[serde(default)]
    #[serde(rename = "is_unusual")]
    pub is_other_environment: bool,
    /// The minion already has its pillar, and asks only to fill the masters' cache for targeting.
    #[serde(default)]
    pub only_if_uncached: bool,
}

/// Asks for a pillar from the commits of a job that the minion is running.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CompileJobPillar {
    pub part: PartId,
    pub subject: PillarOf,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum PillarOf {
    Minion(CompilePillar),
    Resource(CompileResourcePillar),
}

#[derive(Clone, Serialize, Deserialize)]
pub enum PillarReply {
    #[serde(rename = "Begun")]
    Compiled(PillarPiece, Revision),
    /// Compilation failed, for this reason.
    Failed(String),
    /// The reply to `only_if_uncached` when the pillar was already cached.
    Cached,
}

/// One piece of a pillar's JSON.
#[derive(Clone, Serialize, Deserialize)]
pub struct PillarPiece {
    pub json: ByteBuf,
    /// The request for the next piece, or `None` at the end.
    pub next: Option<ReadPillar>,
    /// In the first piece only: the position in the whole JSON of each value that gpg decrypted,
    /// once per value.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<Span>,
}

/// Start and end byte offsets.
pub type Span = (u32, u32);

/// Asks for the next piece of a compiled pillar. The ticket ensures that all pieces come from one
/// compilation.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct ReadPillar {
    pub ticket: u64,
    pub offset: u64,
}

macro_rules! redacted_debug {
    ($($secret:ident),*) => {$(
        impl std::fmt::Debug for $secret {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(stringify!($secret))
            }
        }
    )*};
}
redacted_debug!(CompilePillar, PillarReply, PillarPiece);
