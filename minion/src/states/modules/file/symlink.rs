//! `file.symlink`

use std::path::Path;

use anyhow::{Result, bail, ensure};
use brine_wire::value::json;
use serde::Deserialize;

use super::{access, in_order, new_place, report, set_aside};
use crate::filesystem::{
    Absolute, Access, Expanded, Kind, Link, Mode, Owner, Place, Status, normalized,
};
use crate::states::{Context, Outcome, State};

#[derive(Deserialize)]
pub(super) struct Symlink {
    name: Absolute,
    target: String,
    #[serde(default)]
    force: bool,
    backupname: Option<Expanded>,
    #[serde(default)]
    makedirs: bool,
    user: Option<String>,
    group: Option<String>,
    /// Of the folders that `makedirs` makes.
    mode: Option<Mode>,
    /// Every link is made in one step, so this only lets it replace a file.
    #[serde(default)]
    atomic: bool,
    #[serde(default)]
    inherit_user_and_group: bool,
}

impl State for Symlink {
    const NAME: &str = "file.symlink";
    const HELP: &str = "Makes a symbolic link, or points it elsewhere, in one step.";

    fn check(&self) -> Result<()> {
        ensure!(!self.target.is_empty(), "`target` is empty");
        ensure!(self.name.file_name().is_some(), "{} cannot be a link", self.name);
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let _lock = context.lock(&self.name, Link::Itself)?;
        let found = Place::existing(&self.name, Link::Itself)?;
        let owners = self.owners(found.as_ref().map(|(_, status)| status), context)?;
        let subject = format!("Symlink {} -> {}", self.name, self.target);
        let mut changes = json!({"new": self.name.to_string()});
        match &found {
            None => {}
            Some((place, status)) if status.kind == Kind::Symlink => {
                if normalized(&place.target()?.to_string_lossy()) == normalized(&self.target) {
                    return own(place, status, &owners, &subject, context);
                }
                if context.test {
                    changes = json!({"change": self.name.to_string()});
                }
            }
            Some((place, status)) => {
                match &self.backupname {
                    Some(backupname) => set_aside(place, backupname, self.force, context)?,
                    None if status.kind == Kind::Directory && !self.force => {
                        bail!("{} is a folder; set `force` or `backupname`", self.name)
                    }
                    None if self.force || self.atomic => self.ensure_target_outside(place)?,
                    None => bail!("{} is not a link; set `force` or `backupname`", self.name),
                }
                if context.test {
                    let comment =
                        format!("{} would be replaced by a link to {}", self.name, self.target);
                    return Ok(Outcome::would(comment, json!({})));
                }
            }
        }
        if !context.test {
            let folders = self.makedirs.then(|| owners.with_mode(self.mode));
            new_place(&self.name, Link::Itself, folders)?.link(self.target.as_ref(), &owners)?;
        }
        Ok(report(context, &subject, "created", changes))
    }
}

impl Symlink {
    /// What is in the way is deleted, so it must not be the only copy of what the link leads to.
    fn ensure_target_outside(&self, place: &Place) -> Result<()> {
        let target = place.path().with_file_name(&self.target);
        let real = target.canonicalize().unwrap_or(target);
        ensure!(
            !Path::new(&normalized(&real.to_string_lossy())).starts_with(place.path()),
            "{} is not replaced, since that would delete the target {}",
            self.name,
            self.target
        );
        Ok(())
    }

    fn owners(&self, found: Option<&Status>, context: &Context<'_>) -> Result<Access> {
        let mut owners = access(&self.user, &self.group, None, context)?;
        if let Some(link) =
            found.filter(|it| self.inherit_user_and_group && it.kind == Kind::Symlink)
        {
            owners.user.get_or_insert_with(|| Owner::of_uid(link.uid));
            owners.group.get_or_insert_with(|| Owner::of_gid(link.gid));
        }
        Ok(owners.or_ours())
    }
}

/// For a link that has the right target.
fn own(
    link: &Place,
    status: &Status,
    owners: &Access,
    subject: &str,
    context: &Context<'_>,
) -> Result<Outcome> {
    if owners.changes(status).is_empty() {
        return Ok(in_order(subject));
    }
    if !context.test {
        owners.impose(link)?;
    }
    let names = [&owners.user, &owners.group].map(|it| it.as_ref().map_or("", |owner| &owner.name));
    Ok(report(context, subject, "given a new owner", json!({"ownership": names.join(":")})))
}
