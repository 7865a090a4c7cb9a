//! The `file` states.

mod checksum;
mod clean;
mod copy;
mod directory;
mod edits;
mod keyvalue;
mod lines;
mod managed;
mod own_source;
mod presence;
mod put;
mod recurse;
mod serialize;
mod source;
mod symlink;

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use brine_wire::value::Value;
pub(in crate::states) use own_source::ensure_other_sources;

use crate::filesystem::edits::{Line, Replace};
use crate::filesystem::{Access, Link, Mode, Place};
use crate::states::{Context, Outcome, StateFunction};

pub(super) const STATES: &[StateFunction] = &[
    StateFunction::of::<presence::Absent>(),
    StateFunction::of::<lines::Append>(),
    StateFunction::of::<edits::BlockReplace>(),
    StateFunction::of::<lines::Comment>(),
    StateFunction::of::<copy::FileCopy>(),
    StateFunction::of::<directory::Directory>(),
    StateFunction::of::<presence::Exists>(),
    StateFunction::of::<keyvalue::KeyValue>(),
    StateFunction::of::<Line>(),
    StateFunction::of::<managed::Managed>(),
    StateFunction::of::<presence::Missing>(),
    StateFunction::of::<lines::Prepend>(),
    StateFunction::of::<recurse::Recurse>(),
    StateFunction::of::<Replace>(),
    StateFunction::of::<serialize::Serialize>(),
    StateFunction::of::<symlink::Symlink>(),
    StateFunction::of::<presence::Touch>(),
    StateFunction::of::<lines::Uncomment>(),
];

/// What stands for a diff that is not to be shown.
const HIDDEN: &str = "<show_changes=False>";

/// In test mode the owners need not exist, since an earlier state may be about to add them.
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

/// The place for something new. `makedirs` is for the folders above it, if they may be made.
fn new_place(path: &Path, link: Link, makedirs: Option<Access>) -> Result<Place> {
    if let Some(folders) = makedirs {
        Place::make_way(path, &folders)?;
    }
    let advice =
        || format!("the folder of {} does not exist; set `makedirs: True`", path.display());
    Place::find(path, link)?.with_context(advice)
}

/// Gives what is in the way its `backupname`, which may be a name in the same folder.
fn set_aside(place: &Place, backupname: &Path, force: bool, context: &Context<'_>) -> Result<()> {
    let backup = Place::of(&place.path().with_file_name(backupname), Link::Itself)?;
    ensure!(!place.path().starts_with(backup.path()), "`backupname` must lie apart from {place}");
    ensure!(force || backup.status()?.is_none(), "the backup {backup} exists; set `force: True`");
    if !context.test {
        backup.remove()?;
        place.rename(&backup)?;
    }
    Ok(())
}

/// Such as "File /a would be updated" in test mode, and otherwise "File /a updated".
fn report(context: &Context<'_>, subject: &str, deed: &str, changes: impl Into<Value>) -> Outcome {
    match context.test {
        true => Outcome::would(format!("{subject} would be {deed}"), changes),
        false => Outcome::changed(format!("{subject} {deed}"), changes),
    }
}

fn in_order(subject: &str) -> Outcome {
    Outcome::unchanged(format!("{subject} is in the correct state"))
}
