//! How far the reactor has come in the event log, on disk.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::Result;
use brine_common::locked::Locked;
use brine_common::stored::Format;
use serde::{Deserialize, Serialize};

const FORMAT: Format = Format::REACTOR;

/// The `seq` of the last event that is dealt with. Chores can be behind, since they need a quorum.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Place {
    pub(super) jobs: u64,
    pub(super) chores: u64,
}

impl Place {
    pub(super) fn at(seq: u64) -> Self {
        Self { jobs: seq, chores: seq }
    }

    /// A log that was restored by itself may end before the place.
    pub(super) fn within(self, end: u64) -> Self {
        Self { jobs: self.jobs.min(end), chores: self.chores.min(end) }
    }
}

pub(super) struct Bookmark {
    path: PathBuf,
    /// Held while the file is written.
    writing: Mutex<()>,
    saved: Mutex<Option<Place>>,
}

impl Bookmark {
    pub(super) fn open(data: &Path) -> Result<(Self, Option<Place>)> {
        let path = data.join("reactor");
        let saved = FORMAT.load(&path)?.flatten();
        Ok((Self { path, writing: Mutex::default(), saved: saved.into() }, saved))
    }

    pub(super) fn saved(&self) -> Option<Place> {
        *self.saved.locked()
    }

    /// The place is asked for last, so that an earlier one never replaces a later.
    pub(super) fn save(&self, place: impl FnOnce() -> Option<Place>) -> Result<()> {
        let (_writing, place) = (self.writing.locked(), place());
        if place != self.saved() {
            FORMAT.save(&self.path, &place)?;
            *self.saved.locked() = place;
        }
        Ok(())
    }
}
