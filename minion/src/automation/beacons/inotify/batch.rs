//! Collects file changes until they are sent as beacon events.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use brine_wire::value::json;
use nix::sys::inotify::AddWatchFlags as Mask;

use super::files::{MASK_NAMES, Root};
use crate::automation::beacons::BeaconEvent;

/// The maximum number of changes in a batch. Any more count as an overflow.
pub(super) const CAPACITY: usize = 16_384;

/// What happened to the directory entry of a watched root.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum RootChange {
    Created,
    Replaced,
    Deleted,
    MovedAway,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Change {
    /// The watched file, or the directory in which the change happened.
    watched: PathBuf,
    path: PathBuf,
    mask: Mask,
}

#[derive(Default)]
pub(super) struct Batch {
    /// Each change, with the [`RootChange`] that it represents, if any.
    changes: Vec<(Change, Option<RootChange>)>,
    /// Paths that a program appears to be still saving.
    pending_writes: HashSet<PathBuf>,
    pub(super) has_overflowed: bool,
}

impl Batch {
    pub(super) fn is_empty(&self) -> bool {
        self.changes.is_empty() && !self.has_overflowed
    }

    pub(super) fn is_settled(&self) -> bool {
        self.pending_writes.is_empty()
    }

    /// Adds one inotify event for `path`.
    pub(super) fn add(&mut self, root: &Root, watched: &Path, path: &Path, mask: Mask) {
        if mask.contains(Mask::IN_CLOSE_WRITE) {
            self.pending_writes.remove(path);
        }
        if !root.mask.intersects(mask) || root.excludes(path) {
            return;
        }
        let change = Change { watched: watched.into(), path: path.into(), mask };
        if mask == Mask::IN_MODIFY {
            self.mark_pending_write(path);
            // The writes that fill a new file are reported as part of its creation.
            if matches!(self.last_change_to(path), Some((_, Some(RootChange::Created)))) {
                return;
            }
        }
        self.push(change, None);
    }

    /// Adds a change to the root itself, as the closest event type that the root's mask allows.
    pub(super) fn add_root_change(
        &mut self,
        root: &Root,
        mut root_change: RootChange,
        is_dir: bool,
    ) {
        let path = &*root.path;
        if root_change == RootChange::Replaced {
            self.pending_writes.remove(path);
        } else {
            self.mark_pending_write(path);
        }
        // Some editors save by moving the old file away and making a new one.
        if let (
            RootChange::Created | RootChange::Replaced,
            Some((index, Some(RootChange::Deleted | RootChange::MovedAway))),
        ) = (root_change, self.last_change_to(path))
        {
            self.changes.remove(index);
            root_change = RootChange::Replaced;
        }
        let (created, written) = (Mask::IN_CREATE, [Mask::IN_MODIFY, Mask::IN_CLOSE_WRITE]);
        let choices: &[Mask] = match root_change {
            RootChange::Created => &[created, Mask::IN_MODIFY],
            RootChange::Replaced => &[
                written[0],
                written[1],
                Mask::IN_MOVED_TO,
                created,
                Mask::IN_DELETE_SELF,
                Mask::IN_ATTRIB,
            ],
            RootChange::Deleted => &[Mask::IN_DELETE_SELF, Mask::IN_DELETE],
            RootChange::MovedAway => &[Mask::IN_MOVE_SELF, Mask::IN_MOVED_FROM, Mask::IN_DELETE],
        };
        let chosen = choices.iter().copied().find(|&choice| root.mask.contains(choice));
        // As in Salt, the loss of a watched file is reported regardless of the mask.
        let lost = (root_change != RootChange::Created).then_some(Mask::IN_IGNORED);
        if let Some(mut mask) = chosen.or(lost).filter(|_| !root.excludes(path)) {
            mask.set(Mask::IN_ISDIR, is_dir);
            self.push(Change { watched: path.into(), path: path.into(), mask }, Some(root_change));
        }
    }

    /// Converts the batch to events. After an overflow any root may have changed, so each gets an
    /// overflow event.
    pub(super) fn into_events(self, roots: &[Root], coalesce: bool) -> Vec<BeaconEvent> {
        let overflows =
            roots.iter().filter(|_| self.has_overflowed).map(|Root { path, .. }| Change {
                watched: path.clone(),
                path: path.clone(),
                mask: Mask::IN_Q_OVERFLOW,
            });
        let mut seen = HashSet::new();
        let changes = self.changes.into_iter().map(|(change, _)| change);
        let changes = changes.filter(|change| !coalesce || seen.insert(change.clone()));
        changes.chain(overflows).map(Change::into_event).collect()
    }

    /// Appends a change, unless it equals the previous one. The kernel merges such events too.
    fn push(&mut self, change: Change, root_change: Option<RootChange>) {
        if self.changes.last().is_some_and(|(last, _)| *last == change) {
            return;
        }
        match self.changes.len() {
            ..CAPACITY => self.changes.push((change, root_change)),
            _ => self.has_overflowed = true,
        }
    }

    fn mark_pending_write(&mut self, path: &Path) {
        if self.pending_writes.len() < CAPACITY {
            self.pending_writes.insert(path.into());
        }
    }

    /// The index and [`RootChange`] of the last change to `path`, among the latest 16 changes.
    fn last_change_to(&self, path: &Path) -> Option<(usize, Option<RootChange>)> {
        let mut latest = self.changes.iter().enumerate().rev().take(16);
        latest
            .find(|(_, (change, _))| change.path == path)
            .map(|(index, (_, root_change))| (index, *root_change))
    }
}

impl Change {
    fn into_event(self) -> BeaconEvent {
        let others = [
            ("ignored", Mask::IN_IGNORED),
            ("q_overflow", Mask::IN_Q_OVERFLOW),
            ("isdir", Mask::IN_ISDIR),
        ];
        let names =
            MASK_NAMES.into_iter().chain(others).filter(|(_, mask)| self.mask.contains(*mask));
        let change = Vec::from_iter(names.map(|(name, _)| format!("IN_{}", name.to_uppercase())));
        BeaconEvent {
            tag_suffix: self.watched.to_string_lossy().into_owned(),
            body: json!({"path": self.path.to_string_lossy(), "change": change.join("|")}),
        }
    }
}
