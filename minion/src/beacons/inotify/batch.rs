//! The changes that have been heard of and not yet told.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use brine_wire::value::json;
use nix::sys::inotify::AddWatchFlags as Mask;

use super::files::{CHANGES, Root};
use crate::beacons::Finding;

/// The most changes in a batch. More are an overflow.
pub(super) const CAPACITY: usize = 16_384;

/// What has happened to the name of a root.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Fate {
    Made,
    Replaced,
    Deleted,
    MovedAway,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Change {
    /// The watched file, or the folder in which it happened.
    watched: PathBuf,
    path: PathBuf,
    mask: Mask,
}

#[derive(Default)]
pub(super) struct Batch {
    /// Each with the fate that it stands for.
    changes: Vec<(Change, Option<Fate>)>,
    /// The paths that somebody seems to be in the middle of saving.
    unfinished: HashSet<PathBuf>,
    pub(super) has_overflowed: bool,
}

impl Batch {
    pub(super) fn is_empty(&self) -> bool {
        self.changes.is_empty() && !self.has_overflowed
    }

    pub(super) fn is_settled(&self) -> bool {
        self.unfinished.is_empty()
    }

    /// Takes one of the kernel's events about a path.
    pub(super) fn add(&mut self, root: &Root, watched: &Path, path: &Path, mask: Mask) {
        if mask.contains(Mask::IN_CLOSE_WRITE) {
            self.unfinished.remove(path);
        }
        if !root.mask.intersects(mask) || root.excludes(path) {
            return;
        }
        let change = Change { watched: watched.into(), path: path.into(), mask };
        if mask == Mask::IN_MODIFY {
            self.expect_more(path);
            // Filling a file is a part of making it.
            if matches!(self.last_of(path), Some((_, Some(Fate::Made)))) {
                return;
            }
        }
        self.push(change, None);
    }

    /// Tells a fate as the nearest change that the root's mask names.
    pub(super) fn add_fate(&mut self, root: &Root, mut fate: Fate, is_folder: bool) {
        let path = &*root.path;
        if fate == Fate::Replaced {
            self.unfinished.remove(path);
        } else {
            self.expect_more(path);
        }
        // Some editors save by moving the old file away and making a new one.
        if let (Fate::Made | Fate::Replaced, Some((at, Some(Fate::Deleted | Fate::MovedAway)))) =
            (fate, self.last_of(path))
        {
            self.changes.remove(at);
            fate = Fate::Replaced;
        }
        let (made, written) = (Mask::IN_CREATE, [Mask::IN_MODIFY, Mask::IN_CLOSE_WRITE]);
        let choices: &[Mask] = match fate {
            Fate::Made => &[made, Mask::IN_MODIFY],
            Fate::Replaced => &[
                written[0],
                written[1],
                Mask::IN_MOVED_TO,
                made,
                Mask::IN_DELETE_SELF,
                Mask::IN_ATTRIB,
            ],
            Fate::Deleted => &[Mask::IN_DELETE_SELF, Mask::IN_DELETE],
            Fate::MovedAway => &[Mask::IN_MOVE_SELF, Mask::IN_MOVED_FROM, Mask::IN_DELETE],
        };
        let chosen = choices.iter().copied().find(|&choice| root.mask.contains(choice));
        // As in Salt, the loss of a watched file is told whatever the mask.
        let lost = (fate != Fate::Made).then_some(Mask::IN_IGNORED);
        if let Some(mut mask) = chosen.or(lost).filter(|_| !root.excludes(path)) {
            mask.set(Mask::IN_ISDIR, is_folder);
            self.push(Change { watched: path.into(), path: path.into(), mask }, Some(fate));
        }
    }

    /// After an overflow anything may have happened to any root, and each gets an event that says so.
    pub(super) fn into_findings(self, roots: &[Root], coalesce: bool) -> Vec<Finding> {
        let overflows =
            roots.iter().filter(|_| self.has_overflowed).map(|Root { path, .. }| Change {
                watched: path.clone(),
                path: path.clone(),
                mask: Mask::IN_Q_OVERFLOW,
            });
        let mut seen = HashSet::new();
        let changes = self.changes.into_iter().map(|(change, _)| change);
        let changes = changes.filter(|change| !coalesce || seen.insert(change.clone()));
        changes.chain(overflows).map(Change::into_finding).collect()
    }

    /// A change that repeats the one before is merged with it, as the kernel does for a slow reader.
    fn push(&mut self, change: Change, fate: Option<Fate>) {
        if self.changes.last().is_some_and(|(last, _)| *last == change) {
            return;
        }
        match self.changes.len() {
            ..CAPACITY => self.changes.push((change, fate)),
            _ => self.has_overflowed = true,
        }
    }

    fn expect_more(&mut self, path: &Path) {
        if self.unfinished.len() < CAPACITY {
            self.unfinished.insert(path.into());
        }
    }

    /// The place and fate of the last change to a path, if it is among the latest.
    fn last_of(&self, path: &Path) -> Option<(usize, Option<Fate>)> {
        let mut latest = self.changes.iter().enumerate().rev().take(16);
        latest.find(|(_, (change, _))| change.path == path).map(|(at, (_, fate))| (at, *fate))
    }
}

impl Change {
    fn into_finding(self) -> Finding {
        let others = [
            ("ignored", Mask::IN_IGNORED),
            ("q_overflow", Mask::IN_Q_OVERFLOW),
            ("isdir", Mask::IN_ISDIR),
        ];
        let names = CHANGES.into_iter().chain(others).filter(|(_, mask)| self.mask.contains(*mask));
        let change = Vec::from_iter(names.map(|(name, _)| format!("IN_{}", name.to_uppercase())));
        Finding {
            subject: self.watched.to_string_lossy().into_owned(),
            body: json!({"path": self.path.to_string_lossy(), "change": change.join("|")}),
        }
    }
}
