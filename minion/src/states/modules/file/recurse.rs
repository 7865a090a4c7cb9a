//! `file.recurse`

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use brine_common::arguments;
use brine_common::config::OneOrMany;
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use super::clean::{Cleaner, Patterns};
use super::directory::enforce;
use super::managed::with_own;
use super::put::{Keep, Put, Target};
use super::source::{Fetch, Scheme, Source, Template, Variables};
use super::{access, in_order, new_place, report};
use crate::filesystem::{Absolute, Access, Kind, Link, Mode, Place};
use crate::states::compile::Chunk;
use crate::states::{Context, Outcome, State};

/// Where the search for existing files stops, since the directory may be `/`.
const MOST_ENTRIES: usize = 10_000;

#[derive(Deserialize)]
pub(super) struct Recurse {
    name: Absolute,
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
    backup: Keep,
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
    /// Folders are always made.
    #[serde(rename = "makedirs")]
    _makedirs: Option<bool>,
    /// No file is kept apart from the cache that all states share.
    #[serde(rename = "keep_source")]
    _keep_source: Option<bool>,
}

impl State for Recurse {
    const NAME: &str = "file.recurse";
    const HELP: &str = "Copies a folder of the file server, each file in one step. \
        include_empty and keep_symlinks cannot be true.";

    fn check(&self) -> Result<()> {
        let is_served = self.source.0.iter().all(|source| source.scheme == Scheme::Salt);
        ensure!(is_served, "`source` must begin with salt://");
        ensure!(!self.include_empty, "`include_empty` is not supported: only files are served");
        ensure!(!self.keep_symlinks, "`keep_symlinks` is not supported: only files are served");
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let folders = access(&self.user, &self.group, self.dir_mode, context)?;
        let files = self.files(context)?;
        let (mut changes, mut failures) = (Map::new(), Vec::new());
        let mut note = |path: &Path, outcome: Result<Option<Value>>| match outcome {
            Ok(change) => changes.extend(change.map(|it| (path.display().to_string(), it))),
            Err(error) => failures.push(format!("{}: {error:#}", path.display())),
        };

        match Place::existing(&self.name, Link::Followed)? {
            Some((_, status)) if status.kind == Kind::Directory => {}
            Some(_) => bail!("{} is not a folder", self.name),
            None => note(&self.name, Ok(self.folder(&self.name, &folders, context)?)),
        }
        for folder in BTreeSet::from_iter(files.keys().filter_map(|path| path.parent())) {
            note(folder, self.folder(folder, &folders, context));
        }
        let put = Put {
            access: folders.with_mode(self.file_mode),
            backup: self.backup,
            hides_changes: [self.show_changes, self.show_diff].contains(&Some(false)),
            ..Put::default()
        };
        for (path, source) in &files {
            context.work.waiter.go_on()?;
            note(path, self.file(path, source, &put, context));
        }

        let mut removed = Vec::new();
        if self.clean
            && let Some((folder, _)) = Place::existing(&self.name, Link::Followed)?
        {
            let kept = files.into_keys().collect();
            removed = Cleaner::new(&self.name, kept, &self.exclude_pat, context)?.clean(&folder)?;
        }
        Ok(self.outcome(changes, removed, &failures, context))
    }
}

/// The files that the `file.recurse` of a context looks after.
pub(super) fn paths(context: &Context<'_>) -> Result<Vec<PathBuf>> {
    Ok(Recurse::of(context.chunk)?.files(context)?.into_keys().collect())
}

/// Files that are in the directory of a `file.recurse` already, each with a URL that it may come from.
/// Those nearest to the top come first.
pub(super) fn existing_files(chunk: &Chunk) -> Result<Vec<(PathBuf, String)>> {
    let (state, mut files) = (Recurse::of(chunk)?, Vec::new());
    let (mut queue, mut seen) = (VecDeque::from([PathBuf::new()]), 0);
    while let Some(directory) = queue.pop_front() {
        let entries = state.name.join(&directory).read_dir().into_iter().flatten().flatten();
        for entry in entries.take(MOST_ENTRIES - seen) {
            seen += 1;
            let relative = directory.join(entry.file_name());
            if entry.path().is_dir() {
                queue.push_back(relative);
            } else if state.takes(&relative.to_string_lossy())? {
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
fn is_hidden(path: &Path, files: &BTreeMap<PathBuf, Source>) -> bool {
    let next = files.range(path.to_owned()..).next();
    next.is_some_and(|(next, _)| next.starts_with(path))
        || path.ancestors().any(|above| files.contains_key(above))
}

impl Recurse {
    fn of(chunk: &Chunk) -> Result<Self> {
        let mut own = chunk.arguments.clone();
        own.retain(|name, _| arguments::names::<Self>().contains(&name.as_str()));
        Ok(arguments::bind_named(Self::NAME, &own)?)
    }

    /// By the path that each is to have.
    fn files(&self, context: &Context<'_>) -> Result<BTreeMap<PathBuf, Source>> {
        let (mut files, mut was_found) = (BTreeMap::new(), false);
        for source in &self.source.0 {
            let below = context.files_under(&url_below(source, None))?;
            was_found |= !below.is_empty();
            for relative in below {
                let path = self.name.join(&relative);
                if self.takes(&relative)? && !is_hidden(&path, &files) {
                    let address = url_below(source, Some(Path::new(&relative)));
                    files.insert(path, Source { address, ..source.clone() });
                }
            }
            if was_found && !self.merge {
                break;
            }
        }
        let tried = || Vec::from_iter(self.source.0.iter().map(Source::shown)).join(" or ");
        ensure!(was_found, "there are no files in {}", tried());
        Ok(files)
    }

    fn takes(&self, relative: &str) -> Result<bool> {
        Ok(self.maxdepth.is_none_or(|most| relative.matches('/').count() <= most)
            && (self.include_pat.is_empty() || self.include_pat.matches(relative)?)
            && !self.exclude_pat.matches(relative)?)
    }

    fn folder(&self, path: &Path, access: &Access, context: &Context<'_>) -> Result<Option<Value>> {
        match Place::existing(path, Link::Followed)? {
            Some((_, status)) if status.kind == Kind::Directory => {
                return enforce(access, &Place::of(path, Link::Itself)?, context);
            }
            Some(_) if !self.clean => bail!("it is not a folder"),
            _ if context.test => {}
            in_the_way => {
                if in_the_way.is_some() {
                    Place::of(path, Link::Itself)?.remove()?;
                }
                new_place(path, Link::Followed, Some(access.clone()))?.make_folder(access)?;
            }
        }
        Ok(Some(json!({"directory": "new"})))
    }

    fn file(
        &self,
        path: &Path,
        source: &Source,
        put: &Put<'_>,
        context: &Context<'_>,
    ) -> Result<Option<Value>> {
        let variables = self.template.variables(&self.defaults, &self.context);
        let variables = variables.map(|given| with_own(given, path, &put.access));
        let fetch = Fetch { variables, ..Fetch::default() };
        let (_, content) =
            fetch.first(std::slice::from_ref(source), path, |_| Ok(true), context)?;
        let _lock = context.lock(path, Link::Followed)?;
        let replaces = self.replace != Some(false);
        if self.clean
            && replaces
            && let Some((place, status)) = Place::existing(path, Link::Itself)?
            && status.kind == Kind::Directory
        {
            if context.test {
                return Ok(Some(json!({"diff": "Replace a folder with a file"})));
            }
            place.remove()?;
        }
        let target = Target::new(path, Link::Followed)?;
        let wanted = content.filter(|_| replaces || !target.exists());
        let changes = put.apply(&target, wanted.as_ref(), context)?.changes;
        Ok((!changes.is_empty()).then(|| changes.into()))
    }

    fn outcome(
        &self,
        mut changes: Map,
        removed: Vec<String>,
        failures: &[String],
        context: &Context<'_>,
    ) -> Outcome {
        let subject = format!("Directory {}", self.name);
        if changes.is_empty() && removed.is_empty() && failures.is_empty() {
            return in_order(&subject);
        }
        let mut deed = "updated".to_owned();
        match removed.is_empty() {
            true => {}
            false if context.test => deed += &format!(", and lose:\n{}", removed.join("\n")),
            false => drop(changes.insert("removed", removed.into())),
        }
        match failures {
            [] => report(context, &subject, &deed, changes),
            _ => Outcome::failed(failures.join("\n")).with(changes),
        }
    }
}
