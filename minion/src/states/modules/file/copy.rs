//! The `file.copy` state.

use anyhow::{Context as _, Result};
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::filesystem::{AbsolutePath, Access, Kind, Mode, PathAt, PathLock, SymlinkMode};
use brine_wire::value::json;
use serde::Deserialize;

use super::{access, prepare_path, report, user_or_owner};
use crate::exec::BlockingContext;
use crate::states::table::Context;

#[derive(Deserialize)]
pub(super) struct FileCopy {
    name: AbsolutePath,
    source: AbsolutePath,
    #[serde(default)]
    force: bool,
    #[serde(default)]
    makedirs: bool,
    #[serde(default)]
    preserve: bool,
    user: Option<String>,
    owner: Option<String>,
    group: Option<String>,
    mode: Option<Mode>,
    dir_mode: Option<Mode>,
    #[serde(default)]
    subdir: bool,
}

impl State<BlockingContext> for FileCopy {
    const NAME: &str = "file.copy";
    const HELP: &str = "Copies a file or a directory on this host, unless the copy exists.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let found = PathAt::existing(&self.source, SymlinkMode::Follow)?;
        let (source, status) = found.with_context(|| format!("{} does not exist", self.source))?;
        let access = match self.preserve {
            true => Access::from_status(&status),
            false => {
                access(user_or_owner(&self.user, &self.owner), &self.group, self.mode, context)?
                    .or_current_user()
            }
        };
        let mut path = self.name.to_path_buf();
        if self.subdir
            && PathAt::existing(&path, SymlinkMode::Follow)?
                .is_some_and(|it| it.1.kind == Kind::Directory)
        {
            path.extend(self.source.file_name());
        }
        let _lock = PathLock::acquire(context.host, &path, SymlinkMode::NoFollow)?;
        let name = path.to_string_lossy();
        if !self.force && PathAt::existing(&path, SymlinkMode::NoFollow)?.is_some() {
            return Ok(Outcome::unchanged(format!("{name} exists, and is not overwritten")));
        }
        let mut changes = json!({});
        if !context.test {
            let dir_mode =
                self.dir_mode.unwrap_or(access.mode.unwrap_or(status.mode).for_parent_directory());
            let directories = self.makedirs.then(|| access.with_mode(Some(dir_mode)));
            source.copy_over(&prepare_path(&path, SymlinkMode::NoFollow, directories)?, &access)?;
            changes[&*name] = self.source.to_string().into();
        }
        Ok(report(context, &self.source.to_string(), &format!("copied to {name}"), changes))
    }
}
