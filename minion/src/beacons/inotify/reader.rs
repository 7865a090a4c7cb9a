//! Reads the kernel's events: keeps the watches in step with them, and notes what is to be told.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags as Mask, InitFlags, Inotify, InotifyEvent, WatchDescriptor};

use super::batch::{Batch, CAPACITY, Fate};
use super::files::{Files, Root};
use super::watches::{COMING, GOING, Role, Watches};
use crate::config::Config;
use crate::states::{self, RunMark};

/// A folder's own events that repeat what its parent has told.
const DEPARTURE: Mask = Mask::IN_DELETE_SELF.union(Mask::IN_MOVE_SELF);

/// A run removes its mark. If it is killed, the kernel closes it.
const MARK_ENDS: Mask = Mask::IN_DELETE.union(Mask::IN_CLOSE_WRITE);

/// All of its methods use the disk.
pub(super) struct Reader {
    files: Arc<Files>,
    pub(super) watches: Watches,
    /// The device and inode at each root, when it was last looked up.
    identities: Vec<Option<(u64, u64)>>,
    runs: Option<Runs>,
    pub(super) batch: Batch,
}

/// The state runs that are under way. Their marks are watched through the same queue as the files,
/// so the order of the events says exactly which changes were made during a run, however late they
/// are read.
struct Runs {
    config: Arc<Config>,
    watch: WatchDescriptor,
    marks: HashSet<OsString>,
    /// One is under way whose beginning was not seen.
    has_unseen: bool,
}

impl Reader {
    /// With a `config`, what happens during a state run is not told.
    pub(super) fn open(files: Arc<Files>, config: Option<Arc<Config>>) -> Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)
            .context("cannot use inotify; see fs.inotify.max_user_instances")?;
        let runs = config.map(|config| Runs::watch(config, &inotify)).transpose()?;
        let (watches, identities) = (Watches::new(inotify), vec![None; files.roots.len()]);
        let mut reader = Self { files, watches, identities, runs, batch: Batch::default() };
        reader.look_up_all();
        Ok(reader)
    }

    pub(super) fn is_muted(&self) -> bool {
        self.runs.as_ref().is_some_and(|runs| runs.has_unseen || !runs.marks.is_empty())
    }

    /// Reads a batch's worth at most, and returns whether that was all.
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

    /// Ends the muting if no run is under way, in case an end was not seen.
    pub(super) fn check_runs(&mut self) -> Result<()> {
        let Some(runs) = &self.runs else { return Ok(()) };
        let known = runs.marks.clone();
        if !states::activity(&runs.config)?.is_running
            && self.read()?
            && let Some(runs) = &mut self.runs
        {
            runs.marks.retain(|mark| !known.contains(mark));
            runs.has_unseen = false;
        }
        Ok(())
    }

    fn handle(&mut self, event: InotifyEvent) -> Result<()> {
        if event.mask.contains(Mask::IN_Q_OVERFLOW) {
            self.batch.has_overflowed = true;
            self.look_up_all();
            return self.runs.as_mut().map_or(Ok(()), Runs::start_over);
        }
        if let Some(runs) = self.runs.as_mut().filter(|runs| runs.watch == event.wd) {
            runs.handle(&event);
        }
        let files = self.files.clone();
        for (at, role) in self.watches.roles(event.wd) {
            self.handle_as(at, &files.roots[at], role, &event);
        }
        if event.mask.contains(Mask::IN_IGNORED) {
            self.watches.forget(event.wd);
        }
        Ok(())
    }

    fn handle_as(&mut self, at: usize, root: &Root, role: Role, event: &InotifyEvent) {
        let (mask, name) = (event.mask, event.name.as_ref());
        let (is_naming, is_folder) =
            (mask.intersects(COMING | GOING), mask.contains(Mask::IN_ISDIR));
        match role {
            _ if mask.contains(Mask::IN_UNMOUNT) => self.follow_way(at, root),
            Role::Step(step) | Role::Parent(step) if name != Some(&step) => {}
            Role::Step(_) if is_naming => self.follow_way(at, root),
            Role::Parent(_) if is_naming => {
                self.look_up(at, root);
                let fate = match mask.difference(Mask::IN_ISDIR) {
                    Mask::IN_CREATE => Fate::Made,
                    Mask::IN_MOVED_TO => Fate::Replaced,
                    Mask::IN_DELETE => Fate::Deleted,
                    _ => Fate::MovedAway,
                };
                self.note(|batch| batch.add_fate(root, fate, is_folder));
            }
            Role::Parent(_) | Role::Mounted if !is_folder => {
                self.note(|batch| batch.add(root, &root.path, &root.path, mask));
            }
            Role::Folder(folder) if folder != root.path || !mask.intersects(DEPARTURE) => {
                let path = name.map_or_else(|| folder.clone(), |name| folder.join(name));
                self.note(|batch| batch.add(root, &folder, &path, mask));
                if is_folder && is_naming {
                    self.follow_folder(at, root, &path, mask);
                }
            }
            _ => {}
        }
    }

    /// A folder below a root has come or gone.
    fn follow_folder(&mut self, at: usize, root: &Root, path: &Path, mask: Mask) {
        let is_new = mask.contains(Mask::IN_CREATE);
        if mask.contains(Mask::IN_MOVED_FROM) {
            self.watches.remove_folders(at, path);
        } else if mask.intersects(COMING)
            && (root.auto_add || root.recurse && !is_new)
            && !root.excludes(path)
        {
            // What was put in a new folder before it was watched has caused no event.
            let found = self.watches.add_folders(at, root, path.into(), true);
            for (inner, is_folder) in found.into_iter().filter(|_| is_new) {
                let mask =
                    if is_folder { Mask::IN_CREATE | Mask::IN_ISDIR } else { Mask::IN_CREATE };
                self.note(|batch| batch.add(root, inner.parent().unwrap_or(path), &inner, mask));
            }
        }
    }

    /// A folder or a link on the way to a root has changed.
    fn follow_way(&mut self, at: usize, root: &Root) {
        let fate = match (self.look_up(at, root), self.identities[at]) {
            (before, now) if before == now => return,
            (None, _) => Fate::Made,
            (_, None) => Fate::Deleted,
            _ => Fate::Replaced,
        };
        self.note(|batch| batch.add_fate(root, fate, root.path.is_dir()));
    }

    /// Returns what was there before.
    fn look_up(&mut self, at: usize, root: &Root) -> Option<(u64, u64)> {
        self.watches.set(at, root);
        let identity = root.path.metadata().ok().map(|found| (found.dev(), found.ino()));
        std::mem::replace(&mut self.identities[at], identity)
    }

    fn look_up_all(&mut self) {
        for (at, root) in self.files.clone().roots.iter().enumerate() {
            self.look_up(at, root);
        }
    }

    fn note(&mut self, add: impl FnOnce(&mut Batch)) {
        if !self.is_muted() {
            add(&mut self.batch);
        }
    }
}

impl Runs {
    fn watch(config: Arc<Config>, inotify: &Inotify) -> Result<Self> {
        let folder = RunMark::folder(&config)?;
        let watch = inotify.add_watch(&folder, Mask::IN_CREATE | MARK_ENDS);
        let watch = watch.with_context(|| format!("cannot watch {}", folder.display()))?;
        let mut runs = Self { config, watch, marks: HashSet::new(), has_unseen: false };
        runs.start_over().map(|()| runs)
    }

    fn start_over(&mut self) -> Result<()> {
        self.marks.clear();
        self.has_unseen = states::activity(&self.config)?.is_running;
        Ok(())
    }

    fn handle(&mut self, InotifyEvent { mask, name, .. }: &InotifyEvent) {
        let Some(name) = name else { return };
        if mask.contains(Mask::IN_CREATE) {
            self.marks.insert(name.clone());
        } else if mask.intersects(MARK_ENDS) {
            self.marks.remove(name);
            self.has_unseen = false;
        }
    }
}
