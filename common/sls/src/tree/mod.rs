//! Immutable file trees, which are all that a template or a pillar can read.

mod content;
mod directory;
mod ignored;
mod layers;
mod roots;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
pub use brine_wire::minion::files::FileEntry;
pub use content::Content;
pub use directory::Directory;
pub use layers::Layers;
pub use roots::EnvironmentRoots;
use serde::{Deserialize, Serialize};

/// The size limit for a file in a tree, a rendered template or a pillar.
pub const MAX_BYTES: usize = 64 << 20;

pub type Entries = BTreeMap<TreePath, FileEntry>;

/// Regular files by path. Results must not change during the tree's lifetime, since callers cache
/// what they derive from them.
pub trait Tree: Send + Sync {
    /// `None` means that there is no such file. A file that cannot be read is an error.
    fn read(&self, path: &TreePath) -> Result<Option<Arc<[u8]>>>;

    /// Like [`read`](Self::read), for a file of any size. It is not cached, so it may differ
    /// between calls.
    fn content(&self, path: &TreePath) -> Result<Option<Content>> {
        Ok(self.read(path)?.map(Content::Bytes))
    }

    /// Like [`read`](Self::read), by the file's path on this host. `None` if that is outside the
    /// tree.
    fn read_absolute(&self, _path: &Path) -> Result<Option<Arc<[u8]>>> {
        Ok(None)
    }

    /// Every file, in order.
    fn list(&self) -> Result<Arc<[TreePath]>>;

    /// Describes `path` and everything below it. A symlink in `path` itself is followed, and is not
    /// described as one. The result is not cached.
    fn entries(&self, path: &TreePath) -> Result<Entries>;
}

/// The files below these directories, in order.
pub fn files_below(tree: &dyn Tree, directories: &[TreePath]) -> Result<Vec<TreePath>> {
    let mut all = Entries::new();
    for directory in directories {
        all.extend(tree.entries(directory)?);
    }
    Ok(all.into_iter().filter(|(_, entry)| !entry.is_directory).map(|(path, _)| path).collect())
}

/// A path that stays inside its tree: it is relative, and has no `.` or `..`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct TreePath(String);

impl TryFrom<String> for TreePath {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        Self::new(&text)
    }
}

impl TreePath {
    pub fn new(text: &str) -> Result<Self> {
        ensure!(!text.contains('\0'), "a path cannot contain a NUL");
        let mut parts = Vec::new();
        for part in text.split('/') {
            match part {
                "" | "." => {}
                ".." => ensure!(parts.pop().is_some(), "the path `{text}` leads out of the root"),
                _ => parts.push(part),
            }
        }
        Ok(Self(parts.join("/")))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The rest of this path, if it is `directory` or is below it.
    pub fn relative_to(&self, directory: &Self) -> Option<&str> {
        match self.0.strip_prefix(directory.as_str())? {
            rest if rest.is_empty() || directory.0.is_empty() => Some(rest),
            rest => rest.strip_prefix('/'),
        }
    }

    /// The text that the paths below this directory begin with.
    pub fn as_prefix(&self) -> String {
        if self.0.is_empty() { String::new() } else { format!("{self}/") }
    }

    /// The parent directory, which is empty at the root.
    pub fn dir(&self) -> &str {
        self.0.rsplit_once('/').map_or("", |(dir, _)| dir)
    }
}

impl fmt::Display for TreePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A tree in memory.
impl Tree for BTreeMap<TreePath, Arc<[u8]>> {
    fn read(&self, path: &TreePath) -> Result<Option<Arc<[u8]>>> {
        Ok(self.get(path).cloned())
    }

    fn list(&self) -> Result<Arc<[TreePath]>> {
        Ok(self.keys().cloned().collect())
    }

    /// Describes only the files, since the map has no directories.
    fn entries(&self, path: &TreePath) -> Result<Entries> {
        let entry = FileEntry { is_directory: false, mode: 0o644, link: None };
        let files = self.keys().filter(|file| file.relative_to(path).is_some());
        Ok(files.map(|file| (file.clone(), entry.clone())).collect())
    }
}

#[cfg(test)]
pub(crate) fn of(files: &[(&str, &str)]) -> Arc<dyn Tree> {
    let file =
        |&(path, text): &(&str, &str)| (TreePath::new(path).unwrap(), text.as_bytes().into());
    Arc::new(files.iter().map(file).collect::<BTreeMap<_, Arc<[u8]>>>())
}
