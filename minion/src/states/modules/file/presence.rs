//! The `file.absent`, `file.exists`, `file.missing` and `file.touch` states.

use anyhow::{Result, ensure};
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::filesystem::{
    AbsolutePath, Access, ExpandedPath, Kind, PathAt, PathLock, SymlinkMode,
};
use brine_wire::value::json;
use serde::Deserialize;

use super::{prepare_path, report, source};
use crate::exec::BlockingContext;
use crate::states::table::Context;

#[derive(Deserialize)]
pub(super) struct Absent {
    name: AbsolutePath,
}

impl State<BlockingContext> for Absent {
    const NAME: &str = "file.absent";
    const HELP: &str = "Removes a file, a link or a whole directory.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);

    fn check(&self) -> Result<()> {
        ensure!(self.name.file_name().is_some(), "refusing to remove {}", self.name);
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let _lock = PathLock::acquire(context.host, &self.name, SymlinkMode::NoFollow)?;
        let name = self.name.to_string();
        let Some((path_at, status)) = PathAt::existing(&self.name, SymlinkMode::NoFollow)? else {
            return Ok(Outcome::unchanged(format!("File {name} is not present")));
        };
        if !context.test {
            path_at.remove()?;
        }
        let what = if status.kind == Kind::Directory { "Directory" } else { "File" };
        Ok(report(context, &format!("{what} {name}"), "removed", json!({"removed": name})))
    }
}

#[derive(Deserialize)]
pub(super) struct Exists {
    name: ExpandedPath,
}

impl State<BlockingContext> for Exists {
    const NAME: &str = "file.exists";
    const HELP: &str = "Fails unless a path exists.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);

    fn apply(self, _: &Context<'_>) -> Result<Outcome> {
        ensure!(self.name.exists(), "{} does not exist", self.name.display());
        Ok(Outcome::unchanged(format!("Path {} exists", self.name.display())))
    }
}

#[derive(Deserialize)]
pub(super) struct Missing {
    name: ExpandedPath,
}

impl State<BlockingContext> for Missing {
    const NAME: &str = "file.missing";
    const HELP: &str = "Fails if a path exists.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);

    fn apply(self, _: &Context<'_>) -> Result<Outcome> {
        ensure!(!self.name.exists(), "{} exists", self.name.display());
        Ok(Outcome::unchanged(format!("Path {} is missing", self.name.display())))
    }
}

#[derive(Deserialize)]
pub(super) struct Touch {
    name: AbsolutePath,
    atime: Option<i64>,
    mtime: Option<i64>,
    #[serde(default)]
    makedirs: bool,
}

impl State<BlockingContext> for Touch {
    const NAME: &str = "file.touch";
    const HELP: &str = "Makes an empty file if there is none, and sets its times.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let _lock = PathLock::acquire(context.host, &self.name, SymlinkMode::Follow)?;
        let (label, found) = (format!("File {}", self.name), self.name.exists());
        if !context.test {
            let path_at =
                prepare_path(&self.name, SymlinkMode::Follow, self.makedirs.then(Access::default))?;
            if path_at.status()?.is_none() {
                path_at.write(&source::bytes(String::new()), &Access::default())?;
            }
            path_at.set_times(self.atime, self.mtime)?;
        }
        let (key, action) = if found { ("touched", "touched") } else { ("new", "created") };
        Ok(report(context, &label, action, json!({key: self.name.to_string()})))
    }
}
