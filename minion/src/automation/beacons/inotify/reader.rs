//! Reads inotify events, updates the watches to match, and adds the changes to a batch.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use brine_runtime::config::Paths;
use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags as Mask, InitFlags, Inotify, InotifyEvent, WatchDescriptor};

use super::batch::{Batch, CAPACITY, RootChange};
use super::files::{Files, Root};
use super::watches::{ENTRY_ADDED, ENTRY_REMOVED, Role, Watches};
use crate::states::{self, RunMarker};

/// Events from a directory's own watch that duplicate those from its parent's watch.
const SELF_REMOVED: Mask = Mask::IN_DELETE_SELF.union(Mask::IN_MOVE_SELF);

/// Events that show a state run has ended: it deletes its marker file, or is killed and the kernel
/// closes the file.
const MARKER_RELEASED: Mask = Mask::IN_DELETE.union(Mask::IN_CLOSE_WRITE);

/// The state of one `inotify` beacon. Its methods do blocking disk I/O.
pub(super) struct Reader {
    files: Arc<Files>,
    pub(super) watches: Watches,
    /// The device and inode number of each root when it was last resolved.
    inodes: Vec<Option<(u64, u64)>>,
    state_runs: Option<StateRuns>,
    pub(super) batch: Batch,
}

/// Tracks the state runs in progress. Their marker files are watched on the same inotify queue as
/// the roots, so the event order shows exactly which changes happened during a run, however late
/// they are read.
struct StateRuns {
    paths: Paths,
    watch: WatchDescriptor,
    markers: HashSet<OsString>,
    /// A run is in progress whose start was not observed.
    has_untracked_run: bool,
}

impl Reader {
    /// Starts watching. If `paths` is given, changes made during a state run are not reported.
    pub(super) fn open(files: Arc<Files>, paths: Option<Paths>) -> Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)
            .context("cannot use inotify; see fs.inotify.max_user_instances")?;
        let state_runs = paths.map(|paths| StateRuns::watch(paths, &inotify)).transpose()?;
        let (watches, inodes) = (Watches::new(inotify), vec![None; files.roots.len()]);
        let mut reader = Self { files, watches, inodes, state_runs, batch: Batch::default() };
        reader.rewatch_all();
        Ok(reader)
    }

    pub(super) fn is_muted(&self) -> bool {
        self.state_runs
            .as_ref()
            .is_some_and(|runs| runs.has_untracked_run || !runs.markers.is_empty())
    }

    /// Reads up to about one batch of events. Returns whether the queue is drained.
    pub(super) fn read(&mut self) -> Result<bool> {
        let mut count = 0;
        while count < CAPACITY {
            let events = match self.watches.inotify.read_events() {
                Err(Errno::EAGAIN) => return Ok(true),
                events => events.context("cannot read from inotify")?,
            };
            count += events.len();
            events.into_iter().try_for_each(|event| self.handle(event))?;
        }
        Ok(false)
    }

    /// Unmutes the beacon if no state run is in progress, in case the end of one was missed.
    pub(super) fn check_state_runs(&mut self) -> Result<()> {
        let Some(runs) = &self.state_runs else { return Ok(()) };
        let known = runs.markers.clone();
        if !states::activity(&runs.paths)?.is_running
            && self.read()?
            && let Some(runs) = &mut self.state_runs
        {
            runs.markers.retain(|marker| !known.contains(marker));
            runs.has_untracked_run = false;
        }
        Ok(())
    }

    fn handle(&mut self, event: InotifyEvent) -> Result<()> {
        if event.mask.contains(Mask::IN_Q_OVERFLOW) {
            self.batch.has_overflowed = true;
            self.rewatch_all();
            return self.state_runs.as_mut().map_or(Ok(()), StateRuns::resync);
        }
        if let Some(runs) = self.state_runs.as_mut().filter(|runs| runs.watch == event.wd) {
            runs.handle(&event);
        }
        let files = self.files.clone();
        for (root_index, role) in self.watches.roles(event.wd) {
            self.handle_as(root_index, &files.roots[root_index], role, &event);
        }
        if event.mask.contains(Mask::IN_IGNORED) {
            self.watches.forget(event.wd);
        }
        Ok(())
    }

    fn handle_as(&mut self, root_index: usize, root: &Root, role: Role, event: &InotifyEvent) {
        let (mask, name) = (event.mask, event.name.as_ref());
        let (is_entry_change, is_dir) =
            (mask.intersects(ENTRY_ADDED | ENTRY_REMOVED), mask.contains(Mask::IN_ISDIR));
        match role {
            _ if mask.contains(Mask::IN_UNMOUNT) => self.handle_ancestor_change(root_index, root),
            Role::Ancestor(step) | Role::Parent(step) if name != Some(&step) => {}
            Role::Ancestor(_) if is_entry_change => self.handle_ancestor_change(root_index, root),
            Role::Parent(_) if is_entry_change => {
                self.rewatch(root_index, root);
                let root_change = match mask.difference(Mask::IN_ISDIR) {
                    Mask::IN_CREATE => RootChange::Created,
                    Mask::IN_MOVED_TO => RootChange::Replaced,
                    Mask::IN_DELETE => RootChange::Deleted,
                    _ => RootChange::MovedAway,
                };
                self.record(|batch| batch.add_root_change(root, root_change, is_dir));
            }
            Role::Parent(_) | Role::Mounted if !is_dir => {
                self.record(|batch| batch.add(root, &root.path, &root.path, mask));
            }
            Role::Dir(dir) if dir != root.path || !mask.intersects(SELF_REMOVED) => {
                let path = name.map_or_else(|| dir.clone(), |name| dir.join(name));
                self.record(|batch| batch.add(root, &dir, &path, mask));
                if is_dir && is_entry_change {
                    self.handle_subdir_change(root_index, root, &path, mask);
                }
            }
            _ => {}
        }
    }

    /// Updates the watches after a directory below a root was added or removed.
    fn handle_subdir_change(&mut self, root_index: usize, root: &Root, path: &Path, mask: Mask) {
        let is_new = mask.contains(Mask::IN_CREATE);
        if mask.contains(Mask::IN_MOVED_FROM) {
            self.watches.remove_dirs(root_index, path);
        } else if mask.intersects(ENTRY_ADDED)
            && (root.auto_add || root.recurse && !is_new)
            && !root.excludes(path)
        {
            // Entries created in a new directory before it was watched produced no events, so
            // synthesize them.
            let found = self.watches.add_dirs(root_index, root, path.into(), true);
            for (inner, is_dir) in found.into_iter().filter(|_| is_new) {
                let mask = if is_dir { Mask::IN_CREATE | Mask::IN_ISDIR } else { Mask::IN_CREATE };
                self.record(|batch| batch.add(root, inner.parent().unwrap_or(path), &inner, mask));
            }
        }
    }

    /// Handles a change to a directory or symlink on the path to a root.
    fn handle_ancestor_change(&mut self, root_index: usize, root: &Root) {
        let root_change = match (self.rewatch(root_index, root), self.inodes[root_index]) {
            (before, now) if before == now => return,
            (None, _) => RootChange::Created,
            (_, None) => RootChange::Deleted,
            _ => RootChange::Replaced,
        };
        self.record(|batch| batch.add_root_change(root, root_change, root.path.is_dir()));
    }

    /// Resolves and watches the root again. Returns its previous device and inode number.
    fn rewatch(&mut self, root_index: usize, root: &Root) -> Option<(u64, u64)> {
        self.watches.watch_root(root_index, root);
        let inode = root.path.metadata().ok().map(|found| (found.dev(), found.ino()));
        std::mem::replace(&mut self.inodes[root_index], inode)
    }

    fn rewatch_all(&mut self) {
        for (root_index, root) in self.files.clone().roots.iter().enumerate() {
            self.rewatch(root_index, root);
        }
    }

    fn record(&mut self, add: impl FnOnce(&mut Batch)) {
        if !self.is_muted() {
            add(&mut self.batch);
        }
    }
}

impl StateRuns {
    fn watch(paths: Paths, inotify: &Inotify) -> Result<Self> {
        let dir = RunMarker::directory(&paths)?;
        let watch = inotify.add_watch(&dir, Mask::IN_CREATE | MARKER_RELEASED);
        let watch = watch.with_context(|| format!("cannot watch {}", dir.display()))?;
        let mut runs = Self { paths, watch, markers: HashSet::new(), has_untracked_run: false };
        runs.resync().map(|()| runs)
    }

    fn resync(&mut self) -> Result<()> {
        self.markers.clear();
        self.has_untracked_run = states::activity(&self.paths)?.is_running;
        Ok(())
    }

    fn handle(&mut self, InotifyEvent { mask, name, .. }: &InotifyEvent) {
        let Some(name) = name else { return };
        if mask.contains(Mask::IN_CREATE) {
            self.markers.insert(name.clone());
        } else if mask.intersects(MARKER_RELEASED) {
            self.markers.remove(name);
            self.has_untracked_run = false;
        }
    }
}
