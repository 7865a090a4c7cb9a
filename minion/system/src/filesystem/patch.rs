//! Applies a patch with the `patch` program.

use std::path::Path;

use anyhow::{Context, Result};

use super::{Kind, PathAt, SymlinkMode};
use crate::Exec;
use crate::command::{CommandOutput, SystemCommand};

/// Patches a file, or the files in a directory. It asks no questions, and never reverses a patch
/// that is already applied. `options` come last, so they override the defaults.
pub fn run(
    ctx: &dyn Exec,
    target: &Path,
    patch: &Path,
    options: &[String],
) -> Result<CommandOutput> {
    let found = PathAt::existing(target, SymlinkMode::Follow)?;
    let (target, status) = found.with_context(|| format!("{} does not exist", target.display()))?;
    let command = SystemCommand::new("patch")
        .args(["--forward", "--batch", "--reject-file=-", "--strip=0"])
        .arg(format!("--input={}", patch.display()))
        .args(options);
    ctx.run(match status.kind {
        Kind::Directory => command.arg(format!("--directory={target}")),
        _ => command.args(["--".to_owned(), target.to_string()]),
    })
}
