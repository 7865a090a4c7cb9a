//! Messages for the file server. Paths are relative to a tree, never paths on the master's disk.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::jobs::PartId;
use super::pillar::Revision;
use crate::types::ids::byte_id;

/// Every piece of a file but the last has this size.
pub const PIECE_BYTES: usize = 1 << 20;

byte_id!(
    /// The BLAKE3 hash of a file's content.
    FileHash,
    32
);

byte_id!(
    /// Identifies a snapshot of the commits that a master serves. Valid only on that master.
    ViewId,
    16
);

/// Opens a view, so that a series of requests is served from the same commits.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OpenFiles {}

/// Like [`OpenFiles`], for the commits of a job that the minion is running.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OpenJobFiles {
    pub part: PartId,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OpenedFiles {
    /// `None` if no file comes from git.
    pub view: Option<ViewId>,
    /// Each environment's name and commits.
    pub environments: Vec<(String, Revision)>,
    /// The master's `nodegroups` as JSON, for top files.
    pub nodegroups: String,
    /// The master's settings for top files and aggregation as JSON, unless all are defaults.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tree_settings: Option<String>,
}

/// Selects one environment of a view.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FileEnvironment {
    pub view: Option<ViewId>,
    pub environment: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FetchFile {
    #[serde(rename = "shelf")]
    pub location: FileEnvironment,
    pub path: String,
    pub offset: u64,
    /// The hash of the minion's cached copy.
    #[serde(rename = "have")]
    pub cached_hash: Option<FileHash>,
}

/// Fetches many small files at once, each with the hash of the minion's cached copy. The reply
/// covers as many as fit, in order, with `None` for a file that is large or unreadable.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FetchFiles {
    #[serde(rename = "shelf")]
    pub location: FileEnvironment,
    pub files: Vec<(String, Option<FileHash>)>,
}

/// The most files in one request.
pub const MAX_FILES: usize = 512;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum FileReply {
    Absent,
    Unchanged,
    /// The first piece carries the whole file's hash, to detect a change during the transfer.
    Piece(Option<FileHash>, ByteBuf),
}

/// Lists paths in order, one page at a time. An empty reply is the end.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListFiles {
    #[serde(rename = "shelf")]
    pub location: FileEnvironment,
    pub after: Option<String>,
}

/// Like [`ListFiles`], for the files below some directories.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListFilesBelow {
    pub location: FileEnvironment,
    pub directories: Vec<String>,
    pub after: Option<String>,
}

/// Describes a path and everything below it, in order and one page at a time. An empty reply is the
/// end.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListEntries {
    pub location: FileEnvironment,
    pub path: String,
    pub after: Option<String>,
}

/// A file, directory or symlink. The type and mode of a symlink are those of its target.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FileEntry {
    pub is_directory: bool,
    /// The permission bits.
    pub mode: u32,
    /// The target, if this is a symlink.
    pub link: Option<String>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum GitPurpose {
    Pillar,
    Files,
}

/// Asks a peer to fetch its git remotes, or those with this branch and URL. It replies once it
/// serves the fetched commits.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UpdateGit {
    pub purpose: GitPurpose,
    pub branch: Option<String>,
    pub repo: Option<String>,
}

/// Tells a peer that a remote has changed. The reply is the earliest time that the peer knows for
/// that change. Times are in microseconds since 1970.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReportGitChange {
    /// A hash of the remote's URL.
    pub remote: String,
    /// A hash of its branches and tags, or `None` if it cannot be fetched.
    pub refs: Option<String>,
    /// The time of the last change that the sender has seen.
    pub after: u64,
    pub time: u64,
}
