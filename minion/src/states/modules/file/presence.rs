//! `file.absent`, `file.exists`, `file.missing` and `file.touch`

use anyhow::{Result, ensure};
use brine_wire::value::json;
use serde::Deserialize;

use super::{new_place, report, source};
use crate::filesystem::{Absolute, Access, Expanded, Kind, Link, Place};
use crate::states::{Context, Outcome, State};

#[derive(Deserialize)]
pub(super) struct Absent {
    name: Absolute,
}

impl State for Absent {
    const NAME: &str = "file.absent";
    const HELP: &str = "Removes a file, a link or a whole folder.";

    fn check(&self) -> Result<()> {
        ensure!(self.name.file_name().is_some(), "refusing to remove {}", self.name);
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let _lock = context.lock(&self.name, Link::Itself)?;
        let name = self.name.to_string();
        let Some((place, status)) = Place::existing(&self.name, Link::Itself)? else {
            return Ok(Outcome::unchanged(format!("File {name} is not present")));
        };
        if !context.test {
            place.remove()?;
        }
        let what = if status.kind == Kind::Directory { "Directory" } else { "File" };
        Ok(report(context, &format!("{what} {name}"), "removed", json!({"removed": name})))
    }
}

#[derive(Deserialize)]
pub(super) struct Exists {
    name: Expanded,
}

impl State for Exists {
    const NAME: &str = "file.exists";
    const HELP: &str = "Fails unless a path exists.";

    fn apply(self, _: &Context<'_>) -> Result<Outcome> {
        ensure!(self.name.exists(), "{} does not exist", self.name.display());
        Ok(Outcome::unchanged(format!("Path {} exists", self.name.display())))
    }
}

#[derive(Deserialize)]
pub(super) struct Missing {
    name: Expanded,
}

impl State for Missing {
    const NAME: &str = "file.missing";
    const HELP: &str = "Fails if a path exists.";

    fn apply(self, _: &Context<'_>) -> Result<Outcome> {
        ensure!(!self.name.exists(), "{} exists", self.name.display());
        Ok(Outcome::unchanged(format!("Path {} is missing", self.name.display())))
    }
}

#[derive(Deserialize)]
pub(super) struct Touch {
    name: Absolute,
    atime: Option<i64>,
    mtime: Option<i64>,
    #[serde(default)]
    makedirs: bool,
}

impl State for Touch {
    const NAME: &str = "file.touch";
    const HELP: &str = "Makes an empty file if there is none, and sets its times.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let _lock = context.lock(&self.name, Link::Followed)?;
        let (subject, found) = (format!("File {}", self.name), self.name.exists());
        if !context.test {
            let place = new_place(&self.name, Link::Followed, self.makedirs.then(Access::default))?;
            if place.status()?.is_none() {
                place.write(&source::bytes(String::new()), &Access::default())?;
            }
            place.set_times(self.atime, self.mtime)?;
        }
        let (key, deed) = if found { ("touched", "touched") } else { ("new", "created") };
        Ok(report(context, &subject, deed, json!({key: self.name.to_string()})))
    }
}
