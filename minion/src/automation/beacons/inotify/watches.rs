//! Manages the inotify watches. Watches are on inodes, but a beacon names paths. So every ancestor
//! directory of a path is watched for the next component, and the path is resolved again when that
//! entry changes.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags as Mask, Inotify, WatchDescriptor};

use super::files::Root;

/// Events that add an entry to a directory, and (below) events that remove one.
pub(super) const ENTRY_ADDED: Mask = Mask::IN_CREATE.union(Mask::IN_MOVED_TO);
pub(super) const ENTRY_REMOVED: Mask = Mask::IN_DELETE.union(Mask::IN_MOVED_FROM);
const ENTRY_CHANGED: Mask = ENTRY_ADDED.union(ENTRY_REMOVED);

/// Extends a watch's mask instead of replacing it, since one directory may have several roles.
const MASK_ADD: Mask = Mask::from_bits_retain(nix::libc::IN_MASK_ADD);

/// The kernel's limit on symlinks followed in one path.
const MAX_SYMLINKS: usize = 40;

/// Why an inode is watched.
#[derive(Clone, PartialEq)]
pub(super) enum Role {
    /// An ancestor directory of the root. Holds the next path component.
    Ancestor(OsString),
    /// The root's parent directory. Holds the root's file name, which need not exist.
    Parent(OsString),
    /// The root itself, when it is a bind-mounted file. Its parent gets no events for such a file.
    Mounted,
    /// The root directory or a directory below it, with its path.
    Dir(PathBuf),
}

pub(super) struct Watches {
    pub(super) inotify: Inotify,
    /// The roles of each watch, each with the index of its root.
    roles: HashMap<WatchDescriptor, Vec<(usize, Role)>>,
    /// The last failure to add a watch, by root index.
    warnings: HashMap<usize, String>,
}

impl Watches {
    pub(super) fn new(inotify: Inotify) -> Self {
        Self { inotify, roles: HashMap::new(), warnings: HashMap::new() }
    }

    pub(super) fn roles(&self, watch: WatchDescriptor) -> Vec<(usize, Role)> {
        self.roles.get(&watch).cloned().unwrap_or_default()
    }

    pub(super) fn warning(&self) -> Option<String> {
        self.warnings.values().min().cloned()
    }

    /// Resolves a root and updates its watches. A watch that is still needed stays active
    /// throughout.
    pub(super) fn watch_root(&mut self, root_index: usize, root: &Root) {
        self.roles.values_mut().for_each(|roles| roles.retain(|(owner, _)| *owner != root_index));
        self.warnings.remove(&root_index);
        if self.watch_ancestors(root_index, root) {
            self.add_dirs(root_index, root, root.path.clone(), root.recurse);
        }
        self.remove_unused();
    }

    /// Watches a directory and, if `recursive`, its subdirectories. Returns each entry found, and
    /// whether it is a directory.
    pub(super) fn add_dirs(
        &mut self,
        root_index: usize,
        root: &Root,
        top: PathBuf,
        recursive: bool,
    ) -> Vec<(PathBuf, bool)> {
        let (mut dirs, mut found) = (vec![top], Vec::new());
        while let Some(dir) = dirs.pop() {
            let mut mask = root.mask | ENTRY_CHANGED | Mask::IN_CLOSE_WRITE | Mask::IN_ONLYDIR;
            mask.set(Mask::IN_DONT_FOLLOW, dir != root.path);
            if !self.add(&dir, mask, (root_index, Role::Dir(dir.clone()))) || !recursive {
                continue;
            }
            for entry in fs::read_dir(&dir).into_iter().flatten().flatten() {
                let (path, is_dir) = (entry.path(), entry.file_type().is_ok_and(|it| it.is_dir()));
                if !root.excludes(&path) {
                    dirs.extend(is_dir.then(|| path.clone()));
                    found.push((path, is_dir));
                }
            }
        }
        found
    }

    /// Stops watching a directory that was moved away, and its subdirectories.
    pub(super) fn remove_dirs(&mut self, root_index: usize, top: &Path) {
        let is_below = |role: &Role| matches!(role, Role::Dir(path) if path.starts_with(top));
        for roles in self.roles.values_mut() {
            roles.retain(|(owner, role)| *owner != root_index || !is_below(role));
        }
        self.remove_unused();
    }

    /// Forgets a watch that the kernel has removed.
    pub(super) fn forget(&mut self, watch: WatchDescriptor) {
        self.roles.remove(&watch);
    }

    /// Watches each existing ancestor of a root. Returns whether the root is a directory.
    fn watch_ancestors(&mut self, root_index: usize, root: &Root) -> bool {
        let (mut dir, mut rest, mut links) =
            (PathBuf::from("/"), reversed_components(&root.path), 0);
        while let Some(name) = rest.pop() {
            if name == ".." {
                dir.pop();
                continue;
            }
            // Watch each directory before reading it, so that no change is missed.
            let path = dir.join(&name);
            self.add(&dir, ENTRY_CHANGED, (root_index, Role::Ancestor(name.clone())));
            if let Ok(target) = fs::read_link(&path) {
                links += 1;
                if links > MAX_SYMLINKS {
                    return false;
                }
                if target.is_absolute() {
                    dir = "/".into();
                }
                rest.extend(reversed_components(&target));
            } else if rest.is_empty() {
                return self.watch_parent(root_index, root, &dir, &name);
            } else if path.is_dir() {
                dir = path;
            } else {
                return false;
            }
        }
        true
    }

    fn watch_parent(
        &mut self,
        root_index: usize,
        root: &Root,
        parent: &Path,
        name: &OsStr,
    ) -> bool {
        let (path, content) = (parent.join(name), root.mask | Mask::IN_CLOSE_WRITE);
        let step = (root_index, Role::Ancestor(name.into()));
        if let Ok(watch) = self.inotify.add_watch(parent, ENTRY_CHANGED | MASK_ADD) {
            self.roles.entry(watch).or_default().retain(|role| *role != step);
        }
        self.add(parent, ENTRY_CHANGED | content, (root_index, Role::Parent(name.into())));
        let Ok(found) = path.metadata() else { return false };
        if !found.is_dir() && parent.metadata().is_ok_and(|parent| parent.dev() != found.dev()) {
            self.add(&path, content, (root_index, Role::Mounted));
        }
        found.is_dir()
    }

    fn add(&mut self, path: &Path, mask: Mask, role: (usize, Role)) -> bool {
        let why = match self.inotify.add_watch(path, mask | MASK_ADD) {
            Ok(watch) => {
                let roles = self.roles.entry(watch).or_default();
                roles.extend(Some(role).filter(|role| !roles.contains(role)));
                return true;
            }
            // The path was just removed. An event for that will follow.
            Err(Errno::ENOENT | Errno::ENOTDIR) => return false,
            // An ancestor may be searchable without being readable.
            Err(Errno::EACCES) if matches!(role.1, Role::Ancestor(_)) => return false,
            Err(Errno::ENOSPC) => "there are too many watches; raise fs.inotify.max_user_watches",
            Err(other) => other.desc(),
        };
        self.warnings.insert(role.0, format!("cannot watch {}: {why}", path.display()));
        false
    }

    fn remove_unused(&mut self) {
        for (watch, _) in self.roles.extract_if(|_, roles| roles.is_empty()) {
            let _ = self.inotify.rm_watch(watch);
        }
    }
}

fn reversed_components(path: &Path) -> Vec<OsString> {
    let is_step = |part: &Component| matches!(part, Component::Normal(_) | Component::ParentDir);
    path.components().filter(is_step).rev().map(|part| part.as_os_str().to_owned()).collect()
}
