//! Text edits shared by the `file` states and the `file.*` functions.

mod block;
mod line;
mod marker_line;
mod markers;
mod replace;

use anyhow::Result;
pub(crate) use block::{Block, IfMissing};
use brine_wire::value::Value;
pub(crate) use line::Line;
pub(crate) use replace::{Flags, Replace};

use super::AbsolutePath;
use crate::modules::BlockingContext;

/// The arguments of an edit. The first is the file's `name`.
pub(crate) trait Edit: serde::de::DeserializeOwned + 'static {
    const NAME: &'static str;
    const HELP: &'static str;

    fn name(&self) -> &AbsolutePath;

    /// Rejects arguments that are invalid for any file.
    fn check(&self) -> Result<()>;

    /// Applies the edit. Returns `None` if the file needs no change, and otherwise the [diff to
    /// report](reported_diff).
    fn edit(&self, ctx: &BlockingContext, dry_run: bool) -> Result<Option<Value>>;
}

/// Returns the diff, or `true` if `show_changes` is off.
pub(crate) fn reported_diff(diff: String, show_changes: Option<bool>) -> Value {
    if show_changes == Some(false) { true.into() } else { diff.into() }
}

/// Appends lines, first adding a newline if the text does not end with one.
pub(crate) fn appended(text: &str, lines: &[impl AsRef<str>]) -> String {
    let is_unterminated = !text.is_empty() && !text.ends_with('\n') && !lines.is_empty();
    [text, if is_unterminated { "\n" } else { "" }, &prepended("", lines)].concat()
}

pub(crate) fn prepended(text: &str, lines: &[impl AsRef<str>]) -> String {
    lines.iter().flat_map(|line| [line.as_ref(), "\n"]).chain([text]).collect()
}
