//! The `file.hardlink` and `file.mknod` states.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context as _, Result, ensure};
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::filesystem::{
    AbsolutePath, Kind, Mode, Node, NodeType, PathAt, PathLock, SymlinkMode,
};
use brine_wire::value::json;
use serde::Deserialize;

use super::directory::enforce_access;
use super::{access, already_correct, prepare_path, report, user_or_owner};
use crate::exec::BlockingContext;
use crate::states::table::Context;

#[derive(Deserialize)]
pub(super) struct HardLink {
    name: AbsolutePath,
    target: AbsolutePath,
    #[serde(default)]
    force: bool,
    #[serde(default)]
    makedirs: bool,
    /// The owners and the mode are those of the directories that `makedirs` creates.
    user: Option<String>,
    owner: Option<String>,
    group: Option<String>,
    dir_mode: Option<Mode>,
}

impl State<BlockingContext> for HardLink {
    const NAME: &str = "file.hardlink";
    const HELP: &str = "Atomically creates a hard link or changes its target.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Self { name, target, .. } = &self;
        let _lock = PathLock::acquire(context.host, name, SymlinkMode::NoFollow)?;
        let user = user_or_owner(&self.user, &self.owner);
        let directories = access(user, &self.group, self.dir_mode, context)?.or_current_user();
        let found = PathAt::existing(target, SymlinkMode::Follow)?;
        let (file, status) =
            found.with_context(|| format!("the target {target} does not exist"))?;
        ensure!(status.kind != Kind::Directory, "the target {target} is a directory");
        let label = format!("Hard link {name} -> {target}");
        let mut changes = json!({"new": name.to_string()});
        if let Some((old, status)) = PathAt::existing(name, SymlinkMode::NoFollow)? {
            if old.path() == file.path() || old.is_hard_link_of(&file)? {
                return Ok(already_correct(&label));
            }
            ensure!(status.kind != Kind::Directory, "{name} is a directory");
            // Replacing one of several names loses no content.
            let is_link = old.metadata()?.nlink() > 1;
            ensure!(is_link || self.force, "{name} is not a hard link; set `force` to replace it");
            match (is_link, context.test) {
                (true, true) => changes = json!({"change": name.to_string()}),
                (true, false) => {}
                (false, true) => changes = json!({}),
                (false, false) => changes["forced"] = "Replace a file".into(),
            }
        }
        if !context.test {
            prepare_path(name, SymlinkMode::NoFollow, self.makedirs.then_some(directories))?
                .create_hard_link(&file)?;
        }
        Ok(report(context, &label, "created", changes))
    }
}

#[derive(Deserialize)]
pub(super) struct Mknod {
    name: AbsolutePath,
    ntype: NodeType,
    #[serde(default)]
    major: u32,
    #[serde(default)]
    minor: u32,
    user: Option<String>,
    group: Option<String>,
    mode: Option<Mode>,
}

impl State<BlockingContext> for Mknod {
    const NAME: &str = "file.mknod";
    const HELP: &str = "Creates a named pipe (p), a character device (c) or a block device (b).";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let _lock = PathLock::acquire(context.host, &self.name, SymlinkMode::Follow)?;
        let node = Node { node_type: self.ntype, major: self.major, minor: self.minor };
        let access = access(&self.user, &self.group, self.mode.or(Some(Mode(0o600))), context)?;
        let label = format!("{} {}", node.label(), self.name);
        if let Some((path_at, _)) = PathAt::existing(&self.name, SymlinkMode::Follow)? {
            ensure!(node.is_at(&path_at)?, "{} exists, with another type or number", self.name);
            return Ok(match enforce_access(&access, &path_at, context)? {
                Some(changes) => report(context, &label, "updated", changes),
                None => already_correct(&label),
            });
        }
        let mut changes = json!({});
        if !context.test {
            let directories = Some(access.with_mode(None));
            node.create(&prepare_path(&self.name, SymlinkMode::Follow, directories)?, &access)?;
            changes["new"] = format!("{label} created.").into();
        }
        Ok(report(context, &label, "created", changes))
    }
}
