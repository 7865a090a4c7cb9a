//! `file.copy`

use anyhow::{Context as _, Result};
use brine_wire::value::json;
use serde::Deserialize;

use super::{access, new_place, report};
use crate::filesystem::{Absolute, Access, Kind, Link, Mode, Place};
use crate::states::{Context, Outcome, State};

#[derive(Deserialize)]
pub(super) struct FileCopy {
    name: Absolute,
    source: Absolute,
    #[serde(default)]
    force: bool,
    #[serde(default)]
    makedirs: bool,
    #[serde(default)]
    preserve: bool,
    user: Option<String>,
    group: Option<String>,
    mode: Option<Mode>,
    dir_mode: Option<Mode>,
    #[serde(default)]
    subdir: bool,
}

impl State for FileCopy {
    const NAME: &str = "file.copy";
    const HELP: &str = "Copies a file or a folder of this host, unless the copy exists.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let found = Place::existing(&self.source, Link::Followed)?;
        let (source, status) = found.with_context(|| format!("{} does not exist", self.source))?;
        let access = match self.preserve {
            true => Access::of(&status),
            false => access(&self.user, &self.group, self.mode, context)?.or_ours(),
        };
        let mut path = self.name.to_path_buf();
        if self.subdir
            && Place::existing(&path, Link::Followed)?
                .is_some_and(|it| it.1.kind == Kind::Directory)
        {
            path.extend(self.source.file_name());
        }
        let _lock = context.lock(&path, Link::Itself)?;
        let name = path.to_string_lossy();
        if !self.force && Place::existing(&path, Link::Itself)?.is_some() {
            return Ok(Outcome::unchanged(format!("{name} exists, and is not overwritten")));
        }
        let mut changes = json!({});
        if !context.test {
            let dir_mode =
                self.dir_mode.unwrap_or(access.mode.unwrap_or(status.mode).of_its_folder());
            let folders = self.makedirs.then(|| access.with_mode(Some(dir_mode)));
            source.copy_over(&new_place(&path, Link::Itself, folders)?, &access)?;
            changes[&*name] = self.source.to_string().into();
        }
        Ok(report(context, &self.source.to_string(), &format!("copied to {name}"), changes))
    }
}
