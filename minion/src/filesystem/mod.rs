//! Changing the host's files so that no crash leaves half of one, and no other user's link leads
//! root astray. The `file` states and the `file.*` functions are both built on it.

mod access;
mod append;
mod content;
mod copy;
mod draft;
pub(crate) mod edits;
mod effects;
mod lock;
mod names;
mod place;
mod temporary;
mod text;

use std::path::Path;

pub(crate) use access::{Access, Mode, Owner};
use anyhow::{Context, Result};
use brine_common::tree::Content;
pub(crate) use content::{Algorithm, difference, is_same, pour, whole};
pub(crate) use draft::Draft;
pub(crate) use effects::Effects;
pub(crate) use lock::PathLock;
pub(crate) use names::{Absolute, Expanded, normalized};
pub(crate) use place::{Kind, Link, Place, Status};
pub(crate) use temporary::{
    TEMPORARY_PREFIX, TemporaryDirectory, remove_abandoned, temporary_file,
};
pub(crate) use text::{Backup, TextFile};

/// Puts `bytes` at `path` in one step. A file that is there keeps its owner, mode and extended
/// attributes, and a link to it stays a link.
pub(crate) fn write_whole(path: &Path, bytes: &[u8], mode_if_new: u32) -> Result<()> {
    let place = Place::of(path, Link::Followed)?;
    let mode = place.status()?.is_none().then_some(Mode(mode_if_new));
    place.write(&Content::Bytes(bytes.into()), &Access { mode, ..Access::default() })
}

/// Names the deed and the path in an error.
trait Doing<T> {
    fn doing(self, verb: &str, place: &Place) -> Result<T>;
}

impl<T, E> Doing<T> for Result<T, E>
where
    Self: Context<T, E>,
{
    fn doing(self, verb: &str, place: &Place) -> Result<T> {
        self.with_context(|| format!("cannot {verb} {place}"))
    }
}
