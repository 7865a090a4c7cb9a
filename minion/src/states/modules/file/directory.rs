//! `file.directory`

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use super::clean::{Cleaner, Patterns};
use super::{access, in_order, new_place, report, set_aside};
use crate::filesystem::{Absolute, Access, Expanded, Kind, Link, Mode, Place};
use crate::states::{Context, Outcome, State};

/// How many paths `recurse` names among its changes. The others are counted.
const NAMED: usize = 1000;

#[derive(Deserialize)]
pub(super) struct Directory {
    name: Absolute,
    user: Option<String>,
    group: Option<String>,
    mode: Option<Mode>,
    dir_mode: Option<Mode>,
    file_mode: Option<Mode>,
    #[serde(default)]
    recurse: Vec<Recursion>,
    max_depth: Option<usize>,
    #[serde(default)]
    makedirs: bool,
    #[serde(default)]
    clean: bool,
    #[serde(default)]
    exclude_pat: Patterns,
    #[serde(default)]
    follow_symlinks: bool,
    #[serde(default)]
    force: bool,
    backupname: Option<Expanded>,
    allow_symlink: Option<bool>,
    #[serde(default)]
    children_only: bool,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Recursion {
    User,
    Group,
    Mode,
    IgnoreFiles,
    IgnoreDirs,
    Silent,
}

type Changes = Map;

impl State for Directory {
    const NAME: &str = "file.directory";
    const HELP: &str = "Makes a folder, sets the owners and modes in it, and clears it of strays.";

    fn check(&self) -> Result<()> {
        ensure!(!self.clean || self.max_depth.is_none(), "`clean` cannot be used with `max_depth`");
        ensure!(
            !(self.recurses(Recursion::IgnoreFiles) && self.recurses(Recursion::IgnoreDirs)),
            "`recurse` cannot have both `ignore_files` and `ignore_dirs`"
        );
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let access = access(&self.user, &self.group, self.dir_mode.or(self.mode), context)?;
        let mut changes = Changes::new();
        match self.find_or_make_room(&mut changes, context)? {
            Some((named, folder)) => {
                self.update(&named, &folder, &access, &mut changes, context)?
            }
            None => {
                if !context.test {
                    let folders = self.makedirs.then(|| access.clone());
                    new_place(&self.name, Link::Followed, folders)?.make_folder(&access)?;
                }
                changes.insert(self.name.to_string(), json!({"directory": "new"}));
            }
        }
        let subject = format!("Directory {}", self.name);
        let mut outcome = match changes.is_empty() {
            true => in_order(&subject),
            false => report(context, &subject, "updated", changes),
        };
        let owners =
            [("user", Recursion::User, &access.user), ("group", Recursion::Group, &access.group)];
        for (name, ..) in owners.iter().filter(|it| self.recurses(it.1) && it.2.is_none()) {
            outcome.warnings.push(format!("`recurse` has `{name}`, and no `{name}` is given"));
        }
        Ok(outcome)
    }
}

impl Directory {
    fn recurses(&self, what: Recursion) -> bool {
        self.recurse.contains(&what)
    }

    /// What has the name, and the folder that it is or leads to. `None` if that is to be made.
    fn find_or_make_room(
        &self,
        changes: &mut Changes,
        context: &Context<'_>,
    ) -> Result<Option<(Place, Place)>> {
        let Some((place, status)) = Place::existing(&self.name, Link::Itself)? else {
            return Ok(None);
        };
        let is_link = status.kind == Kind::Symlink;
        if !(is_link && (self.force || self.allow_symlink == Some(false)))
            && let Some(folder) = place.clone().followed()?
            && folder.kind()? == Some(Kind::Directory)
        {
            return Ok(Some((place, folder)));
        }
        let what = if is_link { "link" } else { "file" };
        match &self.backupname {
            Some(backupname) => {
                set_aside(&place, backupname, self.force, context)?;
                changes.insert("backup", json!(backupname.to_string_lossy()));
            }
            None if self.force => {
                (!context.test).then(|| place.remove()).transpose()?;
                changes.insert("forced", format!("Replace a {what}").into());
            }
            None => bail!("{} is a {what}; set `force` or `backupname` to replace it", self.name),
        }
        Ok(None)
    }

    fn update(
        &self,
        named: &Place,
        folder: &Place,
        access: &Access,
        changes: &mut Changes,
        context: &Context<'_>,
    ) -> Result<()> {
        if !self.children_only {
            let own = enforce(access, if self.follow_symlinks { folder } else { named }, context)?;
            changes.extend(own.map(|own| (self.name.to_string(), own)));
        }
        if !self.recurse.is_empty() {
            let folders = Access {
                user: access.user.clone().filter(|_| self.recurses(Recursion::User)),
                group: access.group.clone().filter(|_| self.recurses(Recursion::Group)),
                mode: access.mode.filter(|_| self.recurses(Recursion::Mode)),
            };
            let file_mode = self.file_mode.or(access.mode);
            let files = folders.with_mode(file_mode.filter(|_| self.recurses(Recursion::Mode)));
            let mut descent =
                Descent { state: self, folders, files, named: Changes::new(), count: 0, context };
            descent.descend(folder, &self.name, 0)?;
            changes.extend(descent.changes());
        }
        if self.clean {
            let cleaner = Cleaner::new(&self.name, HashSet::new(), &self.exclude_pat, context)?;
            let removed = cleaner.clean(folder)?;
            let why = json!({"removed": "Removed due to clean"});
            changes.extend(removed.iter().map(|path| (path.clone(), why.clone())));
            if !removed.is_empty() && !context.test {
                changes.insert("removed", removed.into());
            }
        }
        Ok(())
    }
}

/// What it changes, or in test mode would.
pub(super) fn enforce(
    access: &Access,
    place: &Place,
    context: &Context<'_>,
) -> Result<Option<Value>> {
    let changes = place.status()?.map(|status| access.changes(&status));
    let changes = changes.filter(|changes| !changes.is_empty());
    if changes.is_some() && !context.test {
        access.impose(place)?;
    }
    Ok(changes.map(Value::from))
}

struct Descent<'a> {
    state: &'a Directory,
    folders: Access,
    files: Access,
    named: Changes,
    count: usize,
    context: &'a Context<'a>,
}

impl Descent<'_> {
    /// It goes down no link, even one whose target gets the owner and mode.
    fn descend(&mut self, folder: &Place, path: &Path, depth: usize) -> Result<()> {
        if self.state.max_depth.is_some_and(|most| depth >= most) {
            return Ok(());
        }
        for child in folder.children()? {
            self.context.work.waiter.go_on()?;
            let path = path.join(child.path().file_name().unwrap_or_default());
            let subject = match self.state.follow_symlinks {
                true => child.clone().followed()?,
                false => Some(child.clone()),
            };
            if let Some(subject) = subject {
                self.visit(&subject, &path)?;
            }
            if child.kind()? == Some(Kind::Directory) {
                self.descend(&child, &path, depth + 1)?;
            }
        }
        Ok(())
    }

    fn visit(&mut self, place: &Place, path: &Path) -> Result<()> {
        let (access, unless) = match place.kind()? {
            Some(Kind::Directory) => (&self.folders, Recursion::IgnoreDirs),
            _ => (&self.files, Recursion::IgnoreFiles),
        };
        if !self.state.recurses(unless)
            && let Some(changes) = enforce(access, place, self.context)?
        {
            self.count += 1;
            if self.count <= NAMED {
                self.named.insert(path.to_string_lossy().into_owned(), changes);
            }
        }
        Ok(())
    }

    fn changes(mut self) -> Changes {
        if self.count > 0 && self.state.recurses(Recursion::Silent) {
            return Changes::from_iter([("recursion", "Changes silenced".into())]);
        }
        if self.count > NAMED {
            self.named.insert("recursion", format!("{} more", self.count - NAMED).into());
        }
        self.named
    }
}
