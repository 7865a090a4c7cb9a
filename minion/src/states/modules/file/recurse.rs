//! The `file.recurse` state.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use brine_runtime::arguments;
use brine_runtime::config::OneOrMany;
use brine_states::{Chunk, Outcome, State};
use brine_system::filesystem::{AbsolutePath, Access, Kind, Mode, PathAt, PathLock, SymlinkMode};
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use super::clean::{Cleaner, Patterns};
use super::directory::enforce_access;
use super::managed::with_file_variables;
use super::source::{Fetch, Scheme, Source, Template, Variables};
use super::writer::{BackupMode, FileWriter, Target};
use super::{access, already_correct, prepare_path, report};
use crate::exec::BlockingContext;
use crate::states::table::Context;

/// Limits the search for existing files, because the directory may be `/`.
const MAX_ENTRIES: usize = 10_000;

#[derive(Deserialize)]
pub(super) struct Recurse {
    name: AbsolutePath,
    source: OneOrMany<Source>,
    #[serde(default)]
    merge: bool,
    #[serde(default)]
    clean: bool,
    user: Option<String>,
    group: Option<String>,
    dir_mode: Option<Mode>,
    file_mode: Option<Mode>,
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
        include_empty and keep_symlinks cannot be true.";

    fn check(&self) -> Result<()> {
        let is_served = self.source.0.iter().all(|source| source.scheme == Scheme::Salt);
        ensure!(is_served, "`source` must begin with salt://");
        ensure!(!self.include_empty, "`include_empty` is not supported: only files are served");
        ensure!(!self.keep_symlinks, "`keep_symlinks` is not supported: only files are served");
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let directories = access(&self.user, &self.group, self.dir_mode, context)?;
        let files = self.files(context)?;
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
        for directory in BTreeSet::from_iter(files.keys().filter_map(|path| path.parent())) {
            record(directory, self.ensure_directory(directory, &directories, context));
        }
        let writer = FileWriter {
            access: directories.with_mode(self.file_mode),
            backup: self.backup,
            hides_changes: [self.show_changes, self.show_diff].contains(&Some(false)),
            ..FileWriter::default()
        };
        for (path, source) in &files {
            context.host.cancellation.check()?;
            record(path, self.ensure_file(path, source, &writer, context));
        }

        let mut removed = Vec::new();
        if self.clean
            && let Some((directory, _)) = PathAt::existing(&self.name, SymlinkMode::Follow)?
        {
            let kept = files.into_keys().collect();
            removed =
                Cleaner::new(&self.name, kept, &self.exclude_pat, context)?.clean(&directory)?;
        }
        Ok(self.outcome(changes, removed, &failures, context))
    }
}

/// The files managed by the `file.recurse` state in `context`.
pub(super) fn paths(context: &Context<'_>) -> Result<Vec<PathBuf>> {
    Ok(Recurse::from_chunk(context.chunk)?.files(context)?.into_keys().collect())
}

/// Lists the files already in the directory of a `file.recurse`, shallowest first, each with a URL
/// that it may come from.
pub(super) fn existing_files(chunk: &Chunk) -> Result<Vec<(PathBuf, String)>> {
    let (state, mut files) = (Recurse::from_chunk(chunk)?, Vec::new());
    let (mut queue, mut seen) = (VecDeque::from([PathBuf::new()]), 0);
    while let Some(directory) = queue.pop_front() {
        let entries = state.name.join(&directory).read_dir().into_iter().flatten().flatten();
        for entry in entries.take(MAX_ENTRIES - seen) {
            seen += 1;
            let relative = directory.join(entry.file_name());
            if entry.path().is_dir() {
                queue.push_back(relative);
            } else if state.includes(&relative.to_string_lossy())? {
                let urls = state.source.0.iter().map(|source| url_below(source, Some(&relative)));
                files.extend(urls.map(|url| (entry.path(), url)));
            }
        }
    }
    Ok(files)
}

/// The URL of a file below `source`, or of that directory itself.
fn url_below(source: &Source, relative: Option<&Path>) -> String {
    let (directory, query) =
        source.address.split_at(source.address.find('?').unwrap_or(source.address.len()));
    let directory = directory.trim_start_matches("salt://").trim_end_matches('/');
    let path = PathBuf::from_iter([Path::new(directory)].into_iter().chain(relative));
    format!("salt://{}{query}", path.display())
}

/// Whether an earlier source has a file or a directory at `path`, or a file above it.
fn is_shadowed(path: &Path, files: &BTreeMap<PathBuf, Source>) -> bool {
    let next = files.range(path.to_owned()..).next();
    next.is_some_and(|(next, _)| next.starts_with(path))
        || path.ancestors().any(|above| files.contains_key(above))
}

impl Recurse {
    fn from_chunk(chunk: &Chunk) -> Result<Self> {
        let mut known = chunk.arguments.clone();
        known.retain(|name, _| arguments::names::<Self>().contains(&name.as_str()));
        Ok(arguments::bind_named(Self::NAME, &known)?)
    }

    /// The source of each file, by destination path.
    fn files(&self, context: &Context<'_>) -> Result<BTreeMap<PathBuf, Source>> {
        let (mut files, mut was_found) = (BTreeMap::new(), false);
        for source in &self.source.0 {
            let below = context.files_under(&url_below(source, None))?;
            was_found |= !below.is_empty();
            for relative in below {
                let path = self.name.join(&relative);
                if self.includes(&relative)? && !is_shadowed(&path, &files) {
                    let address = url_below(source, Some(Path::new(&relative)));
                    files.insert(path, Source { address, ..source.clone() });
                }
            }
            if was_found && !self.merge {
                break;
            }
        }
        let tried = || Vec::from_iter(self.source.0.iter().map(Source::redacted)).join(" or ");
        ensure!(was_found, "there are no files in {}", tried());
        Ok(files)
    }

    fn includes(&self, relative: &str) -> Result<bool> {
        Ok(self.maxdepth.is_none_or(|max| relative.matches('/').count() <= max)
            && (self.include_pat.is_empty() || self.include_pat.matches(relative)?)
            && !self.exclude_pat.matches(relative)?)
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
        writer: &FileWriter<'_>,
        context: &Context<'_>,
    ) -> Result<Option<Value>> {
        let variables = self.template.variables(&self.defaults, &self.context);
        let variables = variables.map(|given| with_file_variables(given, path, &writer.access));
        let fetch = Fetch { variables, ..Fetch::default() };
        let (_, content) =
            fetch.first_existing(std::slice::from_ref(source), path, |_| Ok(true), context)?;
        let _lock = PathLock::acquire(context.host, path, SymlinkMode::Follow)?;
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
        let target = Target::new(path, SymlinkMode::Follow)?;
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
