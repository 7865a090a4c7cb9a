//! The `file.recurse` state.

mod listing;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use brine_runtime::config::OneOrMany;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::filesystem::{
    AbsolutePath, Access, Kind, Mode, PathAt, PathLock, Patterns, SymlinkMode,
};
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use self::listing::Item;
use super::clean::Cleaner;
use super::directory::enforce_access;
use super::managed::{FileMode, with_file_variables};
use super::source::{Fetch, Scheme, Source, Template, Variables};
use super::symlink::Symlink;
use super::writer::{BackupMode, CheckCmd, FileWriter, Target};
use super::{access, already_correct, prepare_path, report, user_or_owner};
use crate::exec::BlockingContext;
use crate::states::table::Context;

pub(super) use listing::{existing_files, paths};

/// The arguments that Salt applies to each file and Brine lacks here. Salt also rejects `mode`.
const UNSUPPORTED: &[&str] = &[
    "beacon",
    "ignore_comment_characters",
    "ignore_ordering",
    "ignore_whitespace",
    "mode",
    "selinux",
    "signature",
    "signed_by_all",
    "signed_by_any",
];

#[derive(Deserialize)]
pub(super) struct Recurse {
    name: AbsolutePath,
    source: OneOrMany<Source>,
    #[serde(default)]
    merge: bool,
    #[serde(default)]
    clean: bool,
    user: Option<String>,
    owner: Option<String>,
    group: Option<String>,
    dir_mode: Option<Mode>,
    file_mode: Option<FileMode>,
    /// The mode of the directories that are created only to hold a symlink.
    sym_mode: Option<Mode>,
    #[serde(default)]
    template: Template,
    #[serde(default)]
    context: Variables,
    #[serde(default)]
    defaults: Variables,
    replace: Option<bool>,
    #[serde(default)]
    backup: BackupMode,
    #[serde(default)]
    include_pat: Patterns,
    #[serde(default)]
    exclude_pat: Patterns,
    maxdepth: Option<usize>,
    show_changes: Option<bool>,
    show_diff: Option<bool>,
    #[serde(default)]
    include_empty: bool,
    #[serde(default)]
    keep_symlinks: bool,
    #[serde(default)]
    force_symlinks: bool,
    follow_symlinks: Option<bool>,
    create: Option<bool>,
    #[serde(default)]
    new_file_diff: bool,
    check_cmd: Option<OneOrMany<String>>,
    tmp_dir: Option<AbsolutePath>,
    #[serde(default)]
    tmp_ext: String,
    /// Ignored: directories are always created.
    #[serde(rename = "makedirs")]
    _makedirs: Option<bool>,
    /// Ignored: files are kept only in the cache that all states share.
    #[serde(rename = "keep_source")]
    _keep_source: Option<bool>,
}

impl State<BlockingContext> for Recurse {
    const NAME: &str = "file.recurse";
    const HELP: &str = "Copies a directory from the file server, each file atomically. \
        Its templates get any other arguments as variables.";
    const EXTRA: ExtraArguments = ExtraArguments::PassedExcept(UNSUPPORTED);

    fn check(&self) -> Result<()> {
        let is_served = self.source.0.iter().all(|source| source.scheme == Scheme::Salt);
        ensure!(is_served, "`source` must begin with salt://");
        self.check_cmd().programs().map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let user = user_or_owner(&self.user, &self.owner);
        let directories = access(user, &self.group, self.dir_mode, context)?;
        let items = self.items(context)?;
        let (mut changes, mut failures) = (Map::new(), Vec::new());
        let mut record = |path: &Path, outcome: Result<Option<Value>>| match outcome {
            Ok(change) => changes.extend(change.map(|it| (path.display().to_string(), it))),
            Err(error) => failures.push(format!("{}: {error:#}", path.display())),
        };

        match PathAt::existing(&self.name, SymlinkMode::Follow)? {
            Some((_, status)) if status.kind == Kind::Directory => {}
            Some(_) => bail!("{} is not a directory", self.name),
            None => {
                record(&self.name, Ok(self.ensure_directory(&self.name, &directories, context)?))
            }
        }
        let managed = BTreeSet::from_iter(items.iter().filter_map(|(path, item)| match item {
            Item::File(..) => path.parent(),
            Item::Directory => Some(path.as_path()),
            Item::Symlink(_) => None,
        }));
        for directory in &managed {
            record(directory, self.ensure_directory(directory, &directories, context));
        }
        for (path, item) in &items {
            context.host.cancellation.check()?;
            let outcome = match item {
                Item::File(source, mode) => {
                    self.ensure_file(path, source, directories.with_mode(*mode), context)
                }
                Item::Symlink(target) => self.ensure_symlink(path, target, &directories, context),
                Item::Directory => continue,
            };
            record(path, outcome);
        }

        let mut removed = Vec::new();
        if self.clean
            && let Some((directory, _)) = PathAt::existing(&self.name, SymlinkMode::Follow)?
        {
            let kept = items.iter().filter(|it| !matches!(it.1, Item::Directory));
            let kept = kept.map(|(path, _)| path.clone()).collect();
            let mut cleaner = Cleaner::new(&self.name, kept, &self.exclude_pat, context)?;
            managed.iter().for_each(|path| cleaner.keep_directory(path));
            removed = cleaner.clean(&directory)?;
        }
        let mut outcome = self.outcome(changes, removed, &failures, context);
        outcome.warnings.extend(self.backup.warning());
        Ok(outcome)
    }
}

impl Recurse {
    fn check_cmd(&self) -> CheckCmd<'_> {
        CheckCmd::new(&self.check_cmd, &self.tmp_dir, &self.tmp_ext)
    }

    fn ensure_symlink(
        &self,
        path: &Path,
        target: &str,
        directories: &Access,
        context: &Context<'_>,
    ) -> Result<Option<Value>> {
        let (name, parents) = (path.display().to_string(), directories.with_mode(self.sym_mode));
        let link = Symlink::below_directory(
            name.clone().try_into()?,
            target,
            self.force_symlinks,
            &parents,
        );
        let outcome = link.apply(context)?;
        Ok(match outcome.has_changes() {
            true => Some(outcome.changes.into()),
            false => outcome.result.is_none().then(|| json!({"new": name})),
        })
    }

    fn ensure_directory(
        &self,
        path: &Path,
        access: &Access,
        context: &Context<'_>,
    ) -> Result<Option<Value>> {
        match PathAt::existing(path, SymlinkMode::Follow)? {
            Some((_, status)) if status.kind == Kind::Directory => {
                return enforce_access(
                    access,
                    &PathAt::resolve(path, SymlinkMode::NoFollow)?,
                    context,
                );
            }
            Some(_) if !self.clean => bail!("it is not a directory"),
            _ if context.test => {}
            in_the_way => {
                if in_the_way.is_some() {
                    PathAt::resolve(path, SymlinkMode::NoFollow)?.remove()?;
                }
                prepare_path(path, SymlinkMode::Follow, Some(access.clone()))?
                    .create_directory(access)?;
            }
        }
        Ok(Some(json!({"directory": "new"})))
    }

    fn ensure_file(
        &self,
        path: &Path,
        source: &Source,
        access: Access,
        context: &Context<'_>,
    ) -> Result<Option<Value>> {
        let follows = self.follow_symlinks != Some(false);
        let variables = self.template.variables(&self.defaults, &self.context);
        let variables =
            variables.map(|given| with_file_variables(given, path, &access, None, context));
        let fetch = Fetch { variables, replaces_link: !follows, ..Fetch::default() };
        let (_, content) =
            fetch.first_existing(std::slice::from_ref(source), path, |_| Ok(true), context)?;
        let link = if follows { SymlinkMode::Follow } else { SymlinkMode::NoFollow };
        let _lock = PathLock::acquire(context.host, path, link)?;
        let replaces = self.replace != Some(false);
        if self.clean
            && replaces
            && let Some((path_at, status)) = PathAt::existing(path, SymlinkMode::NoFollow)?
            && status.kind == Kind::Directory
        {
            if context.test {
                return Ok(Some(json!({"diff": "Replace a directory with a file"})));
            }
            path_at.remove()?;
        }
        let target = Target::new(path, link)?;
        if !target.exists() && self.create == Some(false) {
            return Ok(None);
        }
        let writer = FileWriter {
            is_copy: true,
            access,
            backup: self.backup,
            hides_changes: [self.show_changes, self.show_diff].contains(&Some(false)),
            new_file_diff: self.new_file_diff,
            check: self.check_cmd(),
            ..FileWriter::default()
        };
        let wanted = content.filter(|_| replaces || !target.exists());
        let changes = writer.apply(&target, wanted.as_ref(), context)?.changes;
        Ok((!changes.is_empty()).then(|| changes.into()))
    }

    fn outcome(
        &self,
        mut changes: Map,
        removed: Vec<String>,
        failures: &[String],
        context: &Context<'_>,
    ) -> Outcome {
        let label = format!("Directory {}", self.name);
        if changes.is_empty() && removed.is_empty() && failures.is_empty() {
            return already_correct(&label);
        }
        let mut action = "updated".to_owned();
        match removed.is_empty() {
            true => {}
            false if context.test => action += &format!(", and lose:\n{}", removed.join("\n")),
            false => drop(changes.insert("removed", removed.into())),
        }
        match failures {
            [] => report(context, &label, &action, changes),
            _ => Outcome::failed(failures.join("\n")).with_changes(changes),
        }
    }
}
