//! Lists what a `file.recurse` state copies.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use brine_runtime::arguments;
use brine_sls::tree::FileEntry;
use brine_states::{Chunk, State};
use brine_system::filesystem::{Mode, normalized};

use super::{FileMode, Recurse, Source};
use crate::states::table::Context;

/// Limits the search for existing files, because the directory may be `/`.
const MAX_ENTRIES: usize = 10_000;

pub(super) enum Item {
    File(Source, Option<Mode>),
    /// Listed only with `include_empty`.
    Directory,
    /// Listed only with `keep_symlinks`.
    Symlink(String),
}

/// What to put at each destination path.
type Items = BTreeMap<PathBuf, Item>;

/// The paths managed by the `file.recurse` state in `context`.
pub(in super::super) fn paths(context: &Context<'_>) -> Result<Vec<PathBuf>> {
    Ok(Recurse::from_chunk(context.chunk)?.items(context)?.into_keys().collect())
}

/// Lists the files already in the directory of a `file.recurse`, shallowest first, each with a URL
/// that it may come from.
pub(in super::super) fn existing_files(chunk: &Chunk) -> Result<Vec<(PathBuf, String)>> {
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
        source.address.split_at(source.address.rfind("?saltenv=").unwrap_or(source.address.len()));
    let directory = directory.trim_start_matches("salt://").trim_end_matches('/');
    let path = PathBuf::from_iter([Path::new(directory)].into_iter().chain(relative));
    format!("salt://{}{query}", path.display())
}

/// Whether an item that is already listed is at or below `path`, or is a file or a link above it.
fn is_shadowed(path: &Path, items: &Items) -> bool {
    is_listed(path, items) || is_below_file(path, items)
}

/// Whether an item is at or below `path`.
fn is_listed(path: &Path, items: &Items) -> bool {
    items.range(path.to_owned()..).next().is_some_and(|(next, _)| next.starts_with(path))
}

/// The target of the link at `relative`, relative to the same directory.
fn link_target(relative: &str, link: &str) -> String {
    normalized(&Path::new(relative).with_file_name(link).to_string_lossy())
}

fn is_below_file(path: &Path, items: &Items) -> bool {
    path.ancestors().filter_map(|above| items.get(above)).any(|it| !matches!(it, Item::Directory))
}

impl Recurse {
    fn from_chunk(chunk: &Chunk) -> Result<Self> {
        let mut known = chunk.arguments.clone();
        known.retain(|name, _| arguments::names::<Self>().contains(&name.as_str()));
        Ok(arguments::bind_named(Self::NAME, &known)?)
    }

    pub(super) fn items(&self, context: &Context<'_>) -> Result<Items> {
        let (mut items, mut was_found) = (Items::new(), false);
        let needs_entries =
            self.include_empty || self.keep_symlinks || self.file_mode == Some(FileMode::Keep);
        for source in &self.source.0 {
            let url = url_below(source, None);
            let files = context.files_under(&url)?;
            let entries = match needs_entries {
                true => context.entries_under(&url)?,
                // An older master cannot tell an empty directory from a missing one.
                false if files.is_empty() => context.entries_under(&url).unwrap_or_default(),
                false => BTreeMap::new(),
            };
            was_found |= !files.is_empty() || entries.get("").is_some_and(|it| it.is_directory);
            self.add_items(source, &files, &entries, &mut items)?;
            if was_found && !self.merge {
                break;
            }
        }
        let tried = || Vec::from_iter(self.source.0.iter().map(Source::redacted)).join(" or ");
        ensure!(was_found, "there are no files in {}", tried());
        Ok(items)
    }

    fn add_items(
        &self,
        source: &Source,
        files: &[String],
        entries: &BTreeMap<String, FileEntry>,
        items: &mut Items,
    ) -> Result<()> {
        let link_at =
            |relative: &str| entries.get(relative)?.link.clone().filter(|_| self.keep_symlinks);
        let links = entries.keys().filter_map(|it| Some((it, Item::Symlink(link_at(it)?))));
        let has_file = |relative: &String| files.contains(relative);
        let files = files.iter().map(|relative| {
            let mode = match self.file_mode {
                Some(FileMode::Keep) => entries.get(relative).map(|it| FileMode::kept(it.mode)),
                other => other.and_then(FileMode::given),
            };
            let address = url_below(source, Some(Path::new(relative)));
            (relative, Item::File(Source { address, ..source.clone() }, mode))
        });
        let directories = entries.iter().filter(|it| self.include_empty && it.1.is_directory);
        let directories = directories.map(|(relative, _)| (relative, Item::Directory));
        for (relative, item) in links.chain(files).chain(directories) {
            let mut parents = relative.match_indices('/').map(|(at, _)| &relative[..at]);
            let path = self.name.join(relative);
            let is_taken = match &item {
                // As in Salt, a link is dropped if an earlier source changes its target's type.
                Item::Symlink(link) => {
                    let target = self.name.join(link_target(relative, link));
                    let is_file = match items.get(&target) {
                        Some(Item::Symlink(_)) => None,
                        Some(Item::File(..)) => Some(true),
                        _ => is_listed(&target, items).then_some(false),
                    };
                    is_shadowed(&path, items)
                        || match entries[relative].is_directory {
                            true => is_file == Some(true),
                            false => is_file == Some(false) && has_file(relative),
                        }
                }
                _ if link_at(relative).is_some() => true,
                Item::Directory => is_below_file(&path, items),
                _ => is_shadowed(&path, items),
            };
            if !relative.is_empty()
                && !is_taken
                && parents.all(|parent| link_at(parent).is_none())
                && self.includes(relative)?
            {
                items.insert(path, item);
            }
        }
        self.drop_dangling_links(entries, items);
        Ok(())
    }

    /// Drops the links to directories of the source that are not copied, such as empty ones.
    fn drop_dangling_links(&self, entries: &BTreeMap<String, FileEntry>, items: &mut Items) {
        loop {
            let dangling = entries.iter().find_map(|(relative, entry)| {
                let target = link_target(relative, entry.link.as_ref()?);
                let path = self.name.join(relative);
                let is_kept = matches!(items.get(&path)?, Item::Symlink(it) if entry.link.as_ref() == Some(it));
                let is_lost = entries.get(&target)?.is_directory
                    && !is_shadowed(&self.name.join(target), items);
                (is_kept && is_lost).then_some(path)
            });
            let Some(path) = dangling else { return };
            items.remove(&path);
        }
    }

    fn includes(&self, relative: &str) -> Result<bool> {
        Ok(self.maxdepth.is_none_or(|max| relative.matches('/').count() <= max)
            && self.include_pat.selects(&self.exclude_pat, relative)?)
    }
}
