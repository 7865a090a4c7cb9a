//! Edits of text that a state and a function have in common.

mod block;
mod line;
mod marker_line;
mod markers;
mod replace;

use anyhow::Result;
pub(crate) use block::{Block, Otherwise};
use brine_wire::value::Value;
pub(crate) use line::Line;
pub(crate) use replace::{Flags, Replace};

use super::Absolute;
use crate::functions::Work;

/// The arguments of an edit, of which the first is the file's `name`.
pub(crate) trait Edit: serde::de::DeserializeOwned + 'static {
    const NAME: &'static str;
    const HELP: &'static str;

    fn name(&self) -> &Absolute;

    /// Refuses what can work on no file.
    fn check(&self) -> Result<()>;

    /// `None` if the file is as it should be, and otherwise what to [show](shown) of the change.
    fn edit(&self, work: &Work, dry_run: bool) -> Result<Option<Value>>;
}

/// A diff, or `true` in its place if `show_changes` is off.
pub(crate) fn shown(diff: String, show_changes: Option<bool>) -> Value {
    if show_changes == Some(false) { true.into() } else { diff.into() }
}

/// Adds lines at the end, after ending the last one if that is open.
pub(crate) fn appended(text: &str, lines: &[impl AsRef<str>]) -> String {
    let is_open = !text.is_empty() && !text.ends_with('\n') && !lines.is_empty();
    [text, if is_open { "\n" } else { "" }, &prepended("", lines)].concat()
}

pub(crate) fn prepended(text: &str, lines: &[impl AsRef<str>]) -> String {
    lines.iter().flat_map(|line| [line.as_ref(), "\n"]).chain([text]).collect()
}
