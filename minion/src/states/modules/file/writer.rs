//! Writes one file with a given content, owner and mode.

use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use brine_runtime::config::OneOrMany;
use brine_runtime::{python, storage};
use brine_sls::tree::Content;
use brine_states::Outcome;
use brine_system::Exec;
use brine_system::command::{SystemCommand, split_words};
use brine_system::filesystem::{
    AbsolutePath, Access, Attributes, FileStatus, Kind, Mode, PathAt, SymlinkMode, TempFile,
    copy_content, describe_diff, same_content, temporary_file,
};
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use super::{HIDDEN, already_correct, prepare_path, report};
use crate::states::table::Context;

#[derive(Default)]
pub(super) struct FileWriter<'a> {
    pub(super) access: Access,
    pub(super) attributes: Option<Attributes>,
    pub(super) makedirs: bool,
    pub(super) dir_mode: Option<Mode>,
    pub(super) backup: BackupMode,
    pub(super) hides_changes: bool,
    pub(super) new_file_diff: bool,
    /// The content comes from a source file.
    pub(super) is_copy: bool,
    pub(super) check: CheckCmd<'a>,
}

/// The target file as it is before any change.
pub(super) struct Target<'a> {
    path: &'a Path,
    link: SymlinkMode,
    found: Option<(PathAt, FileStatus)>,
}

impl<'a> Target<'a> {
    pub(super) fn new(path: &'a Path, link: SymlinkMode) -> Result<Self> {
        let found = PathAt::existing(path, link)?;
        match found.as_ref().map(|(_, status)| status.kind) {
            None | Some(Kind::RegularFile | Kind::Symlink) => Ok(Self { path, link, found }),
            Some(Kind::Directory) => bail!("{} is a directory", path.display()),
            Some(_) => bail!("{} is not a regular file", path.display()),
        }
    }

    pub(super) fn exists(&self) -> bool {
        self.found.is_some()
    }

    pub(super) fn content(&self) -> Result<Option<Content>> {
        let file = self.found.as_ref().filter(|(_, status)| status.kind == Kind::RegularFile);
        file.map(|(path_at, _)| path_at.open().map(Content::File)).transpose()
    }

    /// The outcome for `create: False`.
    pub(super) fn not_created(&self) -> Outcome {
        Outcome::unchanged(format!(
            "File {} is not present, and is not to be created",
            self.path.display()
        ))
    }
}

impl FileWriter<'_> {
    /// If `wanted` is `None`, an existing file keeps its content and a new file is empty.
    pub(super) fn apply(
        &self,
        target: &Target<'_>,
        wanted: Option<&Content>,
        context: &Context<'_>,
    ) -> Result<Outcome> {
        let changes = match &target.found {
            Some((path_at, status)) => self.update(path_at, status, wanted, context)?,
            None => self.create(target, wanted, context)?,
        };
        let label = format!("File {}", target.path.display());
        let mut outcome = match changes.is_empty() {
            true => already_correct(&label),
            false => report(context, &label, "updated", changes),
        };
        outcome.warnings.extend(self.backup.warning());
        Ok(outcome)
    }

    fn update(
        &self,
        path_at: &PathAt,
        status: &FileStatus,
        wanted: Option<&Content>,
        context: &Context<'_>,
    ) -> Result<Map> {
        let diff = match wanted {
            None => None,
            Some(_) if status.kind == Kind::Symlink => {
                Some("Replace symbolic link with regular file".into())
            }
            Some(wanted) => {
                let old = Content::File(path_at.open()?);
                (!same_content(&old, wanted)?).then(|| self.diff(&old, wanted)).transpose()?
            }
        };
        let access_changes = self.access.changes(status);
        let new_content = wanted.filter(|_| diff.is_some());
        let diff = diff.map(|diff| ("diff".into(), diff.into()));
        let mut changes: Map = diff.into_iter().chain(access_changes).collect();
        let has_attributes = self.attributes.is_some() && status.kind == Kind::RegularFile;
        let old = has_attributes.then(|| path_at.attributes()).transpose()?;
        changes.extend(self.attribute_change(old));
        if context.test || changes.is_empty() {
            return Ok(changes);
        }
        old.map(|old| path_at.set_attributes(old.writable())).transpose()?;
        let changed = match new_content {
            Some(content) => self.write(path_at, content, context),
            None => self.access.apply(path_at),
        };
        let is_file = old.is_some() || new_content.is_some();
        let attributes = if changed.is_ok() { self.attributes.filter(|_| is_file) } else { old };
        let set = attributes.map(|it| path_at.set_attributes(it)).transpose();
        changed.and(set).map(|_| changes)
    }

    fn attribute_change(&self, old: Option<Attributes>) -> Option<(&'static str, Value)> {
        let (old, new) = old.zip(self.attributes)?;
        let change = json!({"old": old.to_string(), "new": new.to_string()});
        (old.replaced_by(new) != old).then_some(("attrs", change))
    }

    fn create(
        &self,
        target: &Target<'_>,
        wanted: Option<&Content>,
        context: &Context<'_>,
    ) -> Result<Map> {
        let (empty, name) = (Content::Bytes([].into()), target.path.display());
        let (key, what) = match wanted {
            Some(wanted) if self.new_file_diff && !same_content(&empty, wanted)? => {
                ("diff", self.diff(&empty, wanted)?)
            }
            _ if context.test => ("newfile", name.to_string()),
            Some(_) => ("diff", "New file".into()),
            None => ("new", format!("file {name} created")),
        };
        let mut changes = Map::from_iter([(key.to_owned(), what.into())]);
        if !context.test {
            let dir_mode = self.dir_mode.or(self.access.mode.map(Mode::for_parent_directory));
            let directories = self.makedirs.then(|| self.access.with_mode(dir_mode));
            let path_at = prepare_path(target.path, target.link, directories)?;
            self.write(&path_at, wanted.unwrap_or(&empty), context)?;
            for (key, owner) in [("user", &self.access.user), ("group", &self.access.group)] {
                changes.extend(owner.as_ref().map(|owner| (key.to_owned(), json!(owner.name))));
            }
            let mode = self.access.mode.unwrap_or_else(Mode::for_new_file);
            // Salt reports the mode if it differs from the one that it creates the file with.
            let is_default = self.access.mode.is_none() && !self.is_copy;
            if !is_default && mode != Mode(0o600) {
                changes.insert("mode", mode.to_string().into());
            }
            if let Some(attributes) = self.attributes {
                changes.extend(self.attribute_change(Some(path_at.attributes()?)));
                path_at.set_attributes(attributes)?;
            }
        }
        Ok(changes)
    }

    fn diff(&self, old: &Content, new: &Content) -> Result<String> {
        if self.hides_changes { Ok(HIDDEN.into()) } else { describe_diff(old, new) }
    }

    fn write(&self, path_at: &PathAt, content: &Content, context: &Context<'_>) -> Result<()> {
        let temp_file = TempFile::new(path_at, content)?;
        self.check.run(&temp_file, content, context)?;
        if self.backup == BackupMode::OnMinion && path_at.kind()? == Some(Kind::RegularFile) {
            back_up(path_at, context).context("cannot keep a backup")?;
        }
        temp_file.install(&self.access)
    }
}

/// The `backup` argument of a state that writes a whole file.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(from = "Value")]
pub(super) enum BackupMode {
    #[default]
    Nowhere,
    OnMinion,
    /// A value such as `True` or `.bak`, for which Salt keeps no backup either.
    Ignored,
}

impl From<Value> for BackupMode {
    fn from(value: Value) -> Self {
        match python::is_true(&value) {
            true if value == "minion" || value == "both" => Self::OnMinion,
            true => Self::Ignored,
            false => Self::Nowhere,
        }
    }
}

impl BackupMode {
    pub(super) fn warning(self) -> Option<String> {
        let warning = "The argument `backup` was ignored; only `backup: minion` keeps backups.";
        (self == Self::Ignored).then(|| warning.into())
    }
}

fn back_up(path_at: &PathAt, context: &Context<'_>) -> Result<()> {
    let data = context.host.data_dir();
    let directory = data.join("file_backup");
    storage::private_dir(data).and_then(|()| storage::private_dir(&directory))?;
    let mut path = directory.into_os_string();
    path.push(path_at.path());
    path.push(jiff::Timestamp::now().strftime("_%Y-%m-%dT%H:%M:%S%.6fZ").to_string());
    let backup = prepare_path(path.as_ref(), SymlinkMode::NoFollow, Some(Access::default()))?;
    path_at.copy_into(&backup, &Access::default())
}

/// The `check_cmd`, `tmp_dir` and `tmp_ext` arguments.
#[derive(Default)]
pub(super) struct CheckCmd<'a> {
    commands: &'a [String],
    directory: Option<&'a Path>,
    extension: &'a str,
}

impl<'a> CheckCmd<'a> {
    pub(super) fn new(
        commands: &'a Option<OneOrMany<String>>,
        directory: &'a Option<AbsolutePath>,
        extension: &'a str,
    ) -> Self {
        let commands = commands.as_ref().map_or(&[][..], |commands| &commands.0);
        Self { commands, directory: directory.as_deref(), extension }
    }

    pub(super) fn programs(&self) -> Result<Vec<SystemCommand>> {
        let mut programs = Vec::new();
        for command in self.commands {
            let mut words = split_words(command).context("argument `check_cmd`")?.into_iter();
            programs.extend(words.next().map(|program| SystemCommand::new(&program).args(words)));
        }
        Ok(programs)
    }

    fn run(
        &self,
        temp_file: &TempFile<'_>,
        content: &Content,
        context: &Context<'_>,
    ) -> Result<()> {
        let programs = self.programs()?;
        let wants_copy = self.directory.is_some() || !self.extension.is_empty();
        // A temporary file next to the target with the user's extension could be read as
        // configuration, so check a separate copy.
        let copy = (wants_copy && !programs.is_empty()).then(|| self.copy(content)).transpose()?;
        let path = copy.as_ref().map_or(temp_file.path(), |copy| copy.path());
        for program in programs {
            let output = context.host.run(program.arg(path.to_string_lossy()));
            let output = output.context("check_cmd execution failed")?;
            let printed =
                [&*output.stdout, &output.stderr].into_iter().filter(|text| !text.is_empty());
            let printed = String::from_iter(printed.flat_map(|text| ["\n", text]));
            ensure!(output.succeeded(), "check_cmd execution failed{printed}");
        }
        Ok(())
    }

    fn copy(&self, content: &Content) -> Result<tempfile::NamedTempFile> {
        let directory = self.directory.map_or_else(std::env::temp_dir, Path::to_owned);
        let mut copy = temporary_file(&directory, self.extension)?;
        copy_content(content, &mut copy).map(|()| copy)
    }
}
