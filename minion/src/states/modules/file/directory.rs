//! The `file.directory` state.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::filesystem::{
    AbsolutePath, Access, ExpandedPath, Kind, Mode, PathAt, Patterns, SymlinkMode,
};
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use super::clean::Cleaner;
use super::{access, already_correct, move_to_backup, prepare_path, report, user_or_owner};
use crate::exec::BlockingContext;
use crate::states::table::Context;

/// The maximum number of paths that `recurse` lists in its changes. The rest are only counted.
const MAX_REPORTED_PATHS: usize = 1000;

#[derive(Deserialize)]
pub(super) struct Directory {
    name: AbsolutePath,
    user: Option<String>,
    owner: Option<String>,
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
    backupname: Option<ExpandedPath>,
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

impl State<BlockingContext> for Directory {
    const NAME: &str = "file.directory";
    const HELP: &str =
        "Creates a directory, sets the owners and modes in it, and can remove unmanaged files.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&["beacon"]);

    fn check(&self) -> Result<()> {
        ensure!(!self.clean || self.max_depth.is_none(), "`clean` cannot be used with `max_depth`");
        ensure!(
            !(self.recurses(Recursion::IgnoreFiles) && self.recurses(Recursion::IgnoreDirs)),
            "`recurse` cannot have both `ignore_files` and `ignore_dirs`"
        );
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let user = user_or_owner(&self.user, &self.owner);
        let access = access(user, &self.group, self.dir_mode.or(self.mode), context)?;
        let mut changes = Changes::new();
        match self.find_or_clear_path(&mut changes, context)? {
            Some((entry, directory)) => {
                self.update(&entry, &directory, &access, &mut changes, context)?
            }
            None => {
                if !context.test {
                    let directories = self.makedirs.then(|| access.clone());
                    prepare_path(&self.name, SymlinkMode::Follow, directories)?
                        .create_directory(&access)?;
                }
                changes.insert(self.name.to_string(), json!({"directory": "new"}));
            }
        }
        let label = format!("Directory {}", self.name);
        let mut outcome = match changes.is_empty() {
            true => already_correct(&label),
            false => report(context, &label, "updated", changes),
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

    /// Returns the entry at `name`, and the directory that it is or links to. Returns `None` if the
    /// directory must be created, after clearing anything in the way.
    fn find_or_clear_path(
        &self,
        changes: &mut Changes,
        context: &Context<'_>,
    ) -> Result<Option<(PathAt, PathAt)>> {
        let Some((path_at, status)) = PathAt::existing(&self.name, SymlinkMode::NoFollow)? else {
            return Ok(None);
        };
        let is_link = status.kind == Kind::Symlink;
        if !(is_link && (self.force || self.allow_symlink == Some(false)))
            && let Some(directory) = path_at.clone().follow_symlink()?
            && directory.kind()? == Some(Kind::Directory)
        {
            return Ok(Some((path_at, directory)));
        }
        let what = if is_link { "link" } else { "file" };
        match &self.backupname {
            Some(backupname) => {
                let backup = path_at.path().with_file_name(backupname.as_os_str());
                let replaces_backup = backup.symlink_metadata().is_ok();
                move_to_backup(&path_at, backupname, self.force, false, context)?;
                if replaces_backup {
                    changes.insert(
                        "forced",
                        format!("Replace the backup {}", backup.display()).into(),
                    );
                }
                changes.insert("backup", json!(backupname.to_string_lossy()));
            }
            None if self.force => {
                (!context.test).then(|| path_at.remove()).transpose()?;
                changes.insert("forced", format!("Replace a {what}").into());
            }
            None => bail!("{} is a {what}; set `force` or `backupname` to replace it", self.name),
        }
        Ok(None)
    }

    fn update(
        &self,
        entry: &PathAt,
        directory: &PathAt,
        access: &Access,
        changes: &mut Changes,
        context: &Context<'_>,
    ) -> Result<()> {
        if !self.children_only {
            let changed = enforce_access(
                access,
                if self.follow_symlinks { directory } else { entry },
                context,
            )?;
            changes.extend(changed.map(|changed| (self.name.to_string(), changed)));
        }
        if !self.recurse.is_empty() {
            let directories = Access {
                user: access.user.clone().filter(|_| self.recurses(Recursion::User)),
                group: access.group.clone().filter(|_| self.recurses(Recursion::Group)),
                mode: access.mode.filter(|_| self.recurses(Recursion::Mode)),
            };
            let file_mode = self.file_mode.or(access.mode);
            let files = directories.with_mode(file_mode.filter(|_| self.recurses(Recursion::Mode)));
            let mut walker = Walker {
                state: self,
                directories,
                files,
                reported: Changes::new(),
                count: 0,
                context,
            };
            walker.walk(directory, &self.name, 0)?;
            changes.extend(walker.changes());
        }
        if self.clean {
            let cleaner = Cleaner::new(&self.name, HashSet::new(), &self.exclude_pat, context)?;
            let removed = cleaner.clean(directory)?;
            let why = json!({"removed": "Removed due to clean"});
            changes.extend(removed.iter().map(|path| (path.clone(), why.clone())));
            if !removed.is_empty() && !context.test {
                changes.insert("removed", removed.into());
            }
        }
        Ok(())
    }
}

/// Applies `access`, and returns the changes that were made, or in test mode would be.
pub(super) fn enforce_access(
    access: &Access,
    path_at: &PathAt,
    context: &Context<'_>,
) -> Result<Option<Value>> {
    let changes = path_at.status()?.map(|status| access.changes(&status));
    let changes = changes.filter(|changes| !changes.is_empty());
    if changes.is_some() && !context.test {
        access.apply(path_at)?;
    }
    Ok(changes.map(Value::from))
}

struct Walker<'a> {
    state: &'a Directory,
    directories: Access,
    files: Access,
    reported: Changes,
    count: usize,
    context: &'a Context<'a>,
}

impl Walker<'_> {
    /// Never descends through a symlink, even one whose target gets the owner and mode.
    fn walk(&mut self, directory: &PathAt, path: &Path, depth: usize) -> Result<()> {
        if self.state.max_depth.is_some_and(|max| depth >= max) {
            return Ok(());
        }
        for child in directory.children()? {
            self.context.host.cancellation.check()?;
            let path = path.join(child.path().file_name().unwrap_or_default());
            let target = match self.state.follow_symlinks {
                true => child.clone().follow_symlink()?,
                false => Some(child.clone()),
            };
            if let Some(target) = target {
                self.visit(&target, &path)?;
            }
            if child.kind()? == Some(Kind::Directory) {
                self.walk(&child, &path, depth + 1)?;
            }
        }
        Ok(())
    }

    fn visit(&mut self, path_at: &PathAt, path: &Path) -> Result<()> {
        let (access, unless) = match path_at.kind()? {
            Some(Kind::Directory) => (&self.directories, Recursion::IgnoreDirs),
            _ => (&self.files, Recursion::IgnoreFiles),
        };
        if !self.state.recurses(unless)
            && let Some(changes) = enforce_access(access, path_at, self.context)?
        {
            self.count += 1;
            if self.count <= MAX_REPORTED_PATHS {
                self.reported.insert(path.to_string_lossy().into_owned(), changes);
            }
        }
        Ok(())
    }

    fn changes(mut self) -> Changes {
        if self.count > 0 && self.state.recurses(Recursion::Silent) {
            return Changes::from_iter([("recursion", "Changes silenced".into())]);
        }
        if self.count > MAX_REPORTED_PATHS {
            self.reported
                .insert("recursion", format!("{} more", self.count - MAX_REPORTED_PATHS).into());
        }
        self.reported
    }
}
