//! Text edits shared by the `file` states and the `file.*` functions.

mod block;
mod line;
mod marker_line;
mod markers;
mod replace;

use anyhow::Result;
use brine_wire::value::Value;

use super::AbsolutePath;
use crate::Exec;

pub use block::{Block, IfMissing};
pub use line::Line;
pub use replace::{Flags, Replace};

/// The arguments of an edit. The first is the file's `name`.
pub trait Edit: serde::de::DeserializeOwned + 'static {
    const NAME: &'static str;
    const HELP: &'static str;

    fn name(&self) -> &AbsolutePath;

    /// Rejects arguments that are invalid for any file.
    fn check(&self) -> Result<()>;

    /// Applies the edit. Returns `None` if the file needs no change, and otherwise the [diff to
    /// report](reported_diff).
    fn edit(&self, ctx: &dyn Exec, dry_run: bool) -> Result<Option<Value>>;
}

/// Returns the diff, or `true` if `show_changes` is off.
pub fn reported_diff(diff: String, show_changes: Option<bool>) -> Value {
    if show_changes == Some(false) { true.into() } else { diff.into() }
}

/// Appends lines, first adding a newline if the text does not end with one.
pub fn appended(text: &str, lines: &[impl AsRef<str>]) -> String {
    let is_unterminated = !text.is_empty() && !text.ends_with('\n') && !lines.is_empty();
    [text, if is_unterminated { "\n" } else { "" }, &prepended("", lines)].concat()
}

pub fn prepended(text: &str, lines: &[impl AsRef<str>]) -> String {
    lines.iter().flat_map(|line| [line.as_ref(), "\n"]).chain([text]).collect()
}
