//! The `clean` argument of `file.directory` and `file.recurse`.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use brine_system::filesystem::{AbsolutePath, Kind, PathAt, Patterns};

use super::recurse;
use crate::states::table::Context;

/// Removes unmanaged entries from a directory. It follows no symlinks.
pub(super) struct Cleaner<'a> {
    name: &'a Path,
    /// Paths to keep, with everything below them.
    kept: HashSet<PathBuf>,
    /// The ancestors of the kept paths, which may be symlinks to directories.
    ancestors: HashSet<PathBuf>,
    excluded: &'a Patterns,
    context: &'a Context<'a>,
}

impl<'a> Cleaner<'a> {
    /// Keeps the paths in `kept`, and those managed by the `file` states that this state requires.
    pub(super) fn new(
        name: &'a Path,
        mut kept: HashSet<PathBuf>,
        excluded: &'a Patterns,
        context: &'a Context<'a>,
    ) -> Result<Self> {
        for &chunk in context.required.iter().filter(|chunk| chunk.module == "file") {
            if chunk.function == "recurse" {
                kept.extend(recurse::paths(&context.with_chunk(chunk))?);
            } else if let Ok(path) = AbsolutePath::try_from(chunk.name.clone()) {
                // A name with `..` is also kept in its normalized form.
                let parts = path.components().scan(PathBuf::new(), |normalized, part| {
                    if part == Component::ParentDir {
                        _ = normalized.pop()
                    } else {
                        normalized.push(part)
                    }
                    Some(normalized.clone())
                });
                let names = parts.last().into_iter().chain([path.to_path_buf()]);
                // Among the states for this directory itself, only `file.copy` manages its
                // contents.
                kept.extend(names.filter(|path| path != name || chunk.function == "copy"));
            }
        }
        let ancestors = kept.iter().flat_map(|path| path.ancestors()).map(Path::to_owned).collect();
        Ok(Self { name, kept, ancestors, excluded, context })
    }

    /// Keeps a directory even if it is empty, without keeping what is in it.
    pub(super) fn keep_directory(&mut self, path: &Path) {
        self.ancestors.extend(path.ancestors().map(Path::to_owned));
    }

    /// Returns the paths that were removed, or in test mode would be.
    pub(super) fn clean(&self, directory: &PathAt) -> Result<Vec<String>> {
        let mut removed = Vec::new();
        if !self.kept.contains(self.name) {
            self.clean_directory(directory, Path::new(""), &mut removed)?;
        }
        Ok(removed)
    }

    /// Returns whether the directory is empty afterwards.
    fn clean_directory(
        &self,
        directory: &PathAt,
        within: &Path,
        removed: &mut Vec<String>,
    ) -> Result<bool> {
        let mut is_empty = true;
        for child in directory.children()? {
            self.context.host.cancellation.check()?;
            let relative = within.join(child.path().file_name().unwrap_or_default());
            let (path, before) = (self.name.join(&relative), removed.len());
            let stays = self.kept.contains(&path)
                || self.excluded.matches(&relative.to_string_lossy())?
                || child.kind()? == Some(Kind::Directory)
                    && !self.clean_directory(&child, &relative, removed)?
                || self.ancestors.contains(&path);
            if stays {
                is_empty = false;
                continue;
            }
            if !self.context.test {
                child.remove()?;
            }
            removed.truncate(before);
            removed.push(path.to_string_lossy().into_owned());
        }
        Ok(is_empty)
    }
}
