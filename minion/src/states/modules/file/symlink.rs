//! The `file.symlink` state.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::filesystem::{
    AbsolutePath, Access, ExpandedPath, FileStatus, Kind, Mode, Owner, PathAt, PathLock,
    SymlinkMode, normalized,
};
use brine_wire::value::json;
use serde::Deserialize;

use super::{access, already_correct, move_to_backup, prepare_path, report, user_or_owner};
use crate::exec::BlockingContext;
use crate::states::table::Context;

#[derive(Deserialize)]
pub(super) struct Symlink {
    name: AbsolutePath,
    target: String,
    #[serde(default)]
    force: bool,
    backupname: Option<ExpandedPath>,
    #[serde(default)]
    makedirs: bool,
    user: Option<String>,
    owner: Option<String>,
    group: Option<String>,
    /// The mode of the directories that `makedirs` creates.
    mode: Option<Mode>,
    /// Every symlink is created atomically, so this only allows replacing a file.
    #[serde(default)]
    atomic: bool,
    #[serde(default)]
    inherit_user_and_group: bool,
    /// `backupname` must be on the same file system.
    #[serde(default)]
    disallow_copy_and_unlink: bool,
}

impl State<BlockingContext> for Symlink {
    const NAME: &str = "file.symlink";
    const HELP: &str = "Atomically creates a symbolic link or changes its target.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);

    fn check(&self) -> Result<()> {
        ensure!(!self.target.is_empty(), "`target` is empty");
        ensure!(self.name.file_name().is_some(), "{} cannot be a link", self.name);
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let _lock = PathLock::acquire(context.host, &self.name, SymlinkMode::NoFollow)?;
        let found = PathAt::existing(&self.name, SymlinkMode::NoFollow)?;
        let owners = self.owners(found.as_ref().map(|(_, status)| status), context)?;
        let label = format!("Symlink {} -> {}", self.name, self.target);
        let mut changes = json!({"new": self.name.to_string()});
        match &found {
            None => {}
            Some((path_at, status)) if status.kind == Kind::Symlink => {
                if normalized(&path_at.read_link()?.to_string_lossy()) == normalized(&self.target) {
                    return update_owner(path_at, status, &owners, &label, context);
                }
                if context.test {
                    changes = json!({"change": self.name.to_string()});
                }
            }
            Some((path_at, status)) => {
                match &self.backupname {
                    Some(backupname) => move_to_backup(
                        path_at,
                        backupname,
                        self.force,
                        !self.disallow_copy_and_unlink,
                        context,
                    )?,
                    None if status.kind == Kind::Directory && !self.force => {
                        bail!("{} is a directory; set `force` or `backupname`", self.name)
                    }
                    None if self.force || self.atomic => self.ensure_target_outside(path_at)?,
                    None => bail!("{} is not a link; set `force` or `backupname`", self.name),
                }
                if context.test {
                    let comment =
                        format!("{} would be replaced by a link to {}", self.name, self.target);
                    return Ok(Outcome::would_change(comment, json!({})));
                }
            }
        }
        if !context.test {
            let directories = self.makedirs.then(|| owners.with_mode(self.mode));
            prepare_path(&self.name, SymlinkMode::NoFollow, directories)?
                .create_symlink(self.target.as_ref(), &owners)?;
        }
        Ok(report(context, &label, "created", changes))
    }
}

impl Symlink {
    /// A link of `file.recurse`, with the owners of `directories` and any parents that it needs.
    pub(super) fn below_directory(
        name: AbsolutePath,
        target: &str,
        force: bool,
        directories: &Access,
    ) -> Self {
        let [user, group] =
            [&directories.user, &directories.group].map(|it| Some(it.as_ref()?.name.clone()));
        Self {
            name,
            target: target.into(),
            force,
            backupname: None,
            makedirs: true,
            user,
            owner: None,
            group,
            mode: directories.mode,
            atomic: false,
            inherit_user_and_group: false,
            disallow_copy_and_unlink: false,
        }
    }

    /// Fails if the symlink's target is inside the entry that it replaces, which is about to be
    /// deleted.
    fn ensure_target_outside(&self, path_at: &PathAt) -> Result<()> {
        let target = path_at.path().with_file_name(&self.target);
        let real = target.canonicalize().unwrap_or(target);
        ensure!(
            !Path::new(&normalized(&real.to_string_lossy())).starts_with(path_at.path()),
            "{} is not replaced, since that would delete the target {}",
            self.name,
            self.target
        );
        Ok(())
    }

    fn owners(&self, found: Option<&FileStatus>, context: &Context<'_>) -> Result<Access> {
        let mut owners =
            access(user_or_owner(&self.user, &self.owner), &self.group, None, context)?;
        if let Some(link) =
            found.filter(|it| self.inherit_user_and_group && it.kind == Kind::Symlink)
        {
            owners.user.get_or_insert_with(|| Owner::from_uid(link.uid));
            owners.group.get_or_insert_with(|| Owner::from_gid(link.gid));
        }
        Ok(owners.or_current_user())
    }
}

/// Updates the owner of a symlink that already has the right target.
fn update_owner(
    link: &PathAt,
    status: &FileStatus,
    owners: &Access,
    label: &str,
    context: &Context<'_>,
) -> Result<Outcome> {
    if owners.changes(status).is_empty() {
        return Ok(already_correct(label));
    }
    if !context.test {
        owners.apply(link)?;
    }
    let names = [&owners.user, &owners.group].map(|it| it.as_ref().map_or("", |owner| &owner.name));
    Ok(report(context, label, "given a new owner", json!({"ownership": names.join(":")})))
}
