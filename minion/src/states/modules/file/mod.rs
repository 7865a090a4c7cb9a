//! The `file` states.

mod accumulated;
mod cached;
pub(super) mod checksum;
mod clean;
mod copy;
mod decode;
mod directory;
mod edits;
mod keyvalue;
mod lines;
mod managed;
mod nodes;
mod patch;
mod presence;
mod recurse;
mod rename;
mod retention;
mod self_source;
mod serialize;
mod serializers;
pub(super) mod signature;
pub(super) mod source;
mod symlink;
mod tidy;
mod writer;

pub(super) mod text_source;

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use brine_states::Outcome;
use brine_system::filesystem::edits::{Line, Replace};
use brine_system::filesystem::{Access, Kind, Mode, PathAt, SymlinkMode};
use brine_wire::value::Value;

use crate::states::table::{Context, states};

pub(crate) use self_source::ensure_no_self_source;

states!(
    presence::Absent,
    accumulated::Accumulated,
    lines::Append,
    edits::BlockReplace,
    cached::Cached,
    lines::Comment,
    copy::FileCopy,
    decode::Decode,
    directory::Directory,
    presence::Exists,
    nodes::HardLink,
    keyvalue::KeyValue,
    edits::Editing<Line>,
    managed::Managed,
    presence::Missing,
    nodes::Mknod,
    cached::NotCached,
    patch::Patch,
    lines::Prepend,
    tidy::Prune,
    recurse::Recurse,
    rename::Rename,
    edits::Editing<Replace>,
    retention::RetentionSchedule,
    serialize::Serialize,
    symlink::Symlink,
    tidy::Tidied,
    presence::Touch,
    lines::Uncomment
);

/// The placeholder for a hidden diff.
const HIDDEN: &str = "<show_changes=False>";

/// Builds the desired owners and mode. In test mode the owners need not exist, because an earlier
/// state may add them.
fn access(
    user: &Option<String>,
    group: &Option<String>,
    mode: Option<Mode>,
    context: &Context<'_>,
) -> Result<Access> {
    let access = Access::new(user.as_deref(), group.as_deref(), mode)?;
    if !context.test {
        access.verify()?;
    }
    Ok(access)
}

/// Salt accepts `owner` in place of `user` in some states.
fn user_or_owner<'a>(user: &'a Option<String>, owner: &'a Option<String>) -> &'a Option<String> {
    if user.as_ref().is_some_and(|user| !user.is_empty()) { user } else { owner }
}

/// Resolves an existing directory, or a symlink to one.
fn existing_directory(path: &Path) -> Result<PathAt> {
    let found = PathAt::existing(path, SymlinkMode::Follow)?;
    let found = found.filter(|(_, status)| status.kind == Kind::Directory);
    Ok(found.with_context(|| format!("{} is not a directory", path.display()))?.0)
}

/// Resolves the path of a new entry. With `makedirs`, missing parent directories are created with
/// those owners and mode.
fn prepare_path(path: &Path, link: SymlinkMode, makedirs: Option<Access>) -> Result<PathAt> {
    if let Some(directories) = makedirs {
        PathAt::create_parents(path, &directories)?;
    }
    let advice = || {
        format!("the parent directory of {} does not exist; set `makedirs: True`", path.display())
    };
    PathAt::find(path, link)?.with_context(advice)
}

/// Moves an entry that is in the way to `backupname`, which may be relative to the same directory.
/// With `may_copy`, it may be on another file system.
fn move_to_backup(
    path_at: &PathAt,
    backupname: &Path,
    force: bool,
    may_copy: bool,
    context: &Context<'_>,
) -> Result<()> {
    let backup =
        PathAt::resolve(&path_at.path().with_file_name(backupname), SymlinkMode::NoFollow)?;
    ensure!(
        !path_at.path().starts_with(backup.path()),
        "`backupname` must not be or contain {path_at}"
    );
    ensure!(force || backup.status()?.is_none(), "the backup {backup} exists; set `force: True`");
    if !context.test {
        if may_copy {
            return path_at.move_over(&backup);
        }
        backup.remove()?;
        path_at.rename(&backup)?;
    }
    Ok(())
}

/// Builds an outcome such as "File /a updated", or in test mode "File /a would be updated".
fn report(context: &Context<'_>, label: &str, action: &str, changes: impl Into<Value>) -> Outcome {
    match context.test {
        true => Outcome::would_change(format!("{label} would be {action}"), changes),
        false => Outcome::changed(format!("{label} {action}"), changes),
    }
}

fn already_correct(label: &str) -> Outcome {
    Outcome::unchanged(format!("{label} is in the correct state"))
}
