//! The kernel's watches. They are on inodes, whereas a beacon is about paths, so each folder on the
//! way to a path is watched for the next name, and the path is looked up again when that changes.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags as Mask, Inotify, WatchDescriptor};

use super::files::Root;

/// The events that add a name to a folder, and those that take one away.
pub(super) const COMING: Mask = Mask::IN_CREATE.union(Mask::IN_MOVED_TO);
pub(super) const GOING: Mask = Mask::IN_DELETE.union(Mask::IN_MOVED_FROM);
const NAMING: Mask = COMING.union(GOING);

/// Adds to a watch's mask, since one folder may have several roles.
const ADD: Mask = Mask::from_bits_retain(nix::libc::IN_MASK_ADD);

/// As many symbolic links as the kernel follows.
const LINKS: usize = 40;

/// Why an inode is watched.
#[derive(Clone, PartialEq)]
pub(super) enum Role {
    /// It is a folder on the way to the root, which goes on by this name.
    Step(OsString),
    /// It is the folder that has the root, or would have it, by this name.
    Parent(OsString),
    /// It is the root, and a file that is mounted there, of which its parent hears nothing.
    Mounted,
    /// It is the root or a folder below it, at this path.
    Folder(PathBuf),
}

pub(super) struct Watches {
    pub(super) inotify: Inotify,
    /// Each with the number of its root.
    roles: HashMap<WatchDescriptor, Vec<(usize, Role)>>,
    /// For each root, the last thing that could not be watched.
    troubles: HashMap<usize, String>,
}

impl Watches {
    pub(super) fn new(inotify: Inotify) -> Self {
        Self { inotify, roles: HashMap::new(), troubles: HashMap::new() }
    }

    pub(super) fn roles(&self, watch: WatchDescriptor) -> Vec<(usize, Role)> {
        self.roles.get(&watch).cloned().unwrap_or_default()
    }

    pub(super) fn trouble(&self) -> Option<String> {
        self.troubles.values().min().cloned()
    }

    /// Watches a root as it is now. A watch that is still needed is never taken off in between.
    pub(super) fn set(&mut self, at: usize, root: &Root) {
        self.roles.values_mut().for_each(|roles| roles.retain(|(of, _)| *of != at));
        self.troubles.remove(&at);
        if self.follow(at, root) {
            self.add_folders(at, root, root.path.clone(), root.recurse);
        }
        self.sweep();
    }

    /// Watches a folder, and with `deep` those below it. Returns all that it found in them.
    pub(super) fn add_folders(
        &mut self,
        at: usize,
        root: &Root,
        top: PathBuf,
        deep: bool,
    ) -> Vec<(PathBuf, bool)> {
        let (mut folders, mut found) = (vec![top], Vec::new());
        while let Some(folder) = folders.pop() {
            let mut mask = root.mask | NAMING | Mask::IN_CLOSE_WRITE | Mask::IN_ONLYDIR;
            mask.set(Mask::IN_DONT_FOLLOW, folder != root.path);
            if !self.add(&folder, mask, (at, Role::Folder(folder.clone()))) || !deep {
                continue;
            }
            for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
                let (path, is_folder) =
                    (entry.path(), entry.file_type().is_ok_and(|it| it.is_dir()));
                if !root.excludes(&path) {
                    folders.extend(is_folder.then(|| path.clone()));
                    found.push((path, is_folder));
                }
            }
        }
        found
    }

    /// Stops watching a folder that was moved away, and those below it.
    pub(super) fn remove_folders(&mut self, at: usize, top: &Path) {
        let is_below = |role: &Role| matches!(role, Role::Folder(path) if path.starts_with(top));
        for roles in self.roles.values_mut() {
            roles.retain(|(of, role)| *of != at || !is_below(role));
        }
        self.sweep();
    }

    /// The kernel has ended a watch.
    pub(super) fn forget(&mut self, watch: WatchDescriptor) {
        self.roles.remove(&watch);
    }

    /// Watches the way to a root, as far as it exists. Returns whether it leads to a folder.
    fn follow(&mut self, at: usize, root: &Root) -> bool {
        let (mut folder, mut rest, mut links) = (PathBuf::from("/"), steps(&root.path), 0);
        while let Some(name) = rest.pop() {
            if name == ".." {
                folder.pop();
                continue;
            }
            // Each folder is watched before it is looked into, so that no change is missed.
            let path = folder.join(&name);
            self.add(&folder, NAMING, (at, Role::Step(name.clone())));
            if let Ok(target) = fs::read_link(&path) {
                links += 1;
                if links > LINKS {
                    return false;
                }
                if target.is_absolute() {
                    folder = "/".into();
                }
                rest.extend(steps(&target));
            } else if rest.is_empty() {
                return self.arrive(at, root, &folder, &name);
            } else if path.is_dir() {
                folder = path;
            } else {
                return false;
            }
        }
        true
    }

    fn arrive(&mut self, at: usize, root: &Root, parent: &Path, name: &OsStr) -> bool {
        let (path, content) = (parent.join(name), root.mask | Mask::IN_CLOSE_WRITE);
        let step = (at, Role::Step(name.into()));
        if let Ok(watch) = self.inotify.add_watch(parent, NAMING | ADD) {
            self.roles.entry(watch).or_default().retain(|role| *role != step);
        }
        self.add(parent, NAMING | content, (at, Role::Parent(name.into())));
        let Ok(found) = path.metadata() else { return false };
        if !found.is_dir() && parent.metadata().is_ok_and(|parent| parent.dev() != found.dev()) {
            self.add(&path, content, (at, Role::Mounted));
        }
        found.is_dir()
    }

    fn add(&mut self, path: &Path, mask: Mask, role: (usize, Role)) -> bool {
        let why = match self.inotify.add_watch(path, mask | ADD) {
            Ok(watch) => {
                let roles = self.roles.entry(watch).or_default();
                roles.extend(Some(role).filter(|role| !roles.contains(role)));
                return true;
            }
            // It has just gone, of which an event is on its way.
            Err(Errno::ENOENT | Errno::ENOTDIR) => return false,
            // A folder may be passed through by those who may not read it.
            Err(Errno::EACCES) if matches!(role.1, Role::Step(_)) => return false,
            Err(Errno::ENOSPC) => "there are too many watches; raise fs.inotify.max_user_watches",
            Err(other) => other.desc(),
        };
        self.troubles.insert(role.0, format!("cannot watch {}: {why}", path.display()));
        false
    }

    fn sweep(&mut self) {
        for (watch, _) in self.roles.extract_if(|_, roles| roles.is_empty()) {
            let _ = self.inotify.rm_watch(watch);
        }
    }
}

/// The names of a path, last first.
fn steps(path: &Path) -> Vec<OsString> {
    let is_step = |part: &Component| matches!(part, Component::Normal(_) | Component::ParentDir);
    path.components().filter(is_step).rev().map(|part| part.as_os_str().to_owned()).collect()
}
