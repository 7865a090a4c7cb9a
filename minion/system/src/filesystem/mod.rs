//! Crash-safe and symlink-safe changes to the host's files: a crash never leaves a partial file,
//! and another user's symlink cannot redirect root. Both the `file` states and the `file.*`
//! functions use this module.

mod access;
mod append;
mod atomic_write;
mod attributes;
mod content;
mod copy;
pub mod edits;
mod effects;
mod encoding;
mod lock;
mod nodes;
pub mod patch;
mod path_at;
mod patterns;
mod prune;
mod temporary;
mod text;
mod unsynced;
mod user_path;

use std::path::Path;

use anyhow::{Context, Result};
use brine_sls::tree::Content;

pub use access::{Access, Mode, Owner};
pub use atomic_write::TempFile;
pub use attributes::Attributes;
pub use content::{Algorithm, copy_content, describe_diff, has_digest, read_all, same_content};
pub use effects::Effects;
pub use encoding::{Encoding, Unencodable};
pub use lock::PathLock;
pub use nodes::{Node, NodeType};
pub use path_at::{FileStatus, Kind, PathAt, SymlinkMode};
pub use patterns::{Patterns, expand_glob};
pub use prune::{Pruned, Pruning};
pub use temporary::{TEMPORARY_PREFIX, TemporaryDirectory, remove_abandoned, temporary_file};
pub use text::{Backup, TextFile};
pub use user_path::{AbsolutePath, ExpandedPath, normalized};

/// Atomically writes `bytes` to `path`. An existing file keeps its owner, mode and extended
/// attributes, and a symlink to it stays a symlink.
pub fn write_atomically(path: &Path, bytes: &[u8], mode_if_new: u32) -> Result<()> {
    let path_at = PathAt::resolve(path, SymlinkMode::Follow)?;
    let mode = path_at.status()?.is_none().then_some(Mode(mode_if_new));
    path_at.write(&Content::Bytes(bytes.into()), &Access { mode, ..Access::default() })
}

/// Adds "cannot VERB PATH" to an error.
trait PathContext<T> {
    fn path_context(self, verb: &str, path_at: &PathAt) -> Result<T>;
}

impl<T, E> PathContext<T> for Result<T, E>
where
    Self: Context<T, E>,
{
    fn path_context(self, verb: &str, path_at: &PathAt) -> Result<T> {
        self.with_context(|| format!("cannot {verb} {path_at}"))
    }
}
