//! The file server, whose paths are names in a tree and never paths of the master's disk.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::ids::byte_id;

/// Every piece of a file but the last has this size.
pub const PIECE_BYTES: usize = 1 << 20;

byte_id!(
    /// The BLAKE3 hash of a file's content.
    FileHash,
    32
);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FetchFile {
    pub environment: String,
    pub path: String,
    pub offset: u64,
    /// What the minion has already.
    pub have: Option<FileHash>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum FileReply {
    Absent,
    Unchanged,
    /// The first has the hash of the whole, by which a file that changes meanwhile is noticed.
    Piece(Option<FileHash>, ByteBuf),
}

/// The reply has the next paths in order, or none.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListFiles {
    pub environment: String,
    pub prefix: String,
    pub after: Option<String>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Purpose {
    Pillar,
    Files,
}

/// Has a peer fetch its git remotes, or those with this branch and URL. The reply comes once what
/// they had is being served.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UpdateGit {
    pub purpose: Purpose,
    pub branch: Option<String>,
    pub repo: Option<String>,
}
