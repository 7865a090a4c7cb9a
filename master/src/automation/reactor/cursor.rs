//! The reactor's persistent cursor in the event log.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::Result;
use brine_runtime::locked::Locked;
use brine_runtime::storage::Format;
use serde::{Deserialize, Serialize};

const FORMAT: Format = Format::REACTOR;

/// The `seq` of the last processed event, for jobs and for runner reactions. The latter can lag
/// because they need a quorum.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Position {
    pub(super) jobs: u64,
    #[serde(rename = "chores")]
    pub(super) runners: u64,
}

impl Position {
    fn at_least(self, seq: u64) -> Self {
        Self { jobs: self.jobs.max(seq), runners: self.runners.max(seq) }
    }
}

/// A position per sender. With a single position, a restart during one minion's backlog would
/// replay the reactions of all the others.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Cursor {
    #[serde(flatten)]
    rest: Position,
    #[serde(default)]
    behind: BTreeMap<String, Position>,
}

impl Cursor {
    pub(super) fn at(seq: u64) -> Self {
        Self { rest: Position { jobs: seq, runners: seq }, behind: BTreeMap::new() }
    }

    /// Limits the cursor to `end`, since a log that was restored on its own may end before it.
    pub(super) fn clamped_to(mut self, end: u64) -> Self {
        for position in self.behind.values_mut().chain([&mut self.rest]) {
            *position =
                Position { jobs: position.jobs.min(end), runners: position.runners.min(end) };
        }
        self
    }

    pub(super) fn of(&self, sender: &str) -> Position {
        self.behind.get(sender).copied().unwrap_or(self.rest)
    }

    /// The `seq` up to which the events of every sender have been processed.
    pub(super) fn start(&self) -> u64 {
        self.behind.values().map(|position| position.runners).fold(self.rest.runners, u64::min)
    }

    /// The cursor after the log has been read up to `read`. `waiting` gives the first unprocessed
    /// `seq` of each sender that has one.
    pub(super) fn advanced<'a>(
        &self,
        read: u64,
        waiting: impl Iterator<Item = (&'a str, u64)>,
    ) -> Self {
        let mut behind = self.behind.clone();
        behind.values_mut().for_each(|position| *position = position.at_least(read));
        for (sender, first) in waiting {
            behind.insert(sender.to_owned(), self.of(sender).at_least(first - 1));
        }
        let rest = self.rest.at_least(read);
        behind.retain(|_, position| *position != rest);
        Self { rest, behind }
    }

    /// Records that a runner reaction to the sender's event `seq` has not started.
    pub(super) fn hold_back_runners(&mut self, sender: &str, seq: u64) {
        let position = self.behind.entry(sender.to_owned()).or_insert(self.rest);
        position.runners = position.runners.min(seq - 1);
    }
}

pub(super) struct CursorFile {
    path: PathBuf,
    /// Held while the file is written.
    writing: Mutex<()>,
    saved: Mutex<Option<Cursor>>,
}

impl CursorFile {
    pub(super) fn open(data: &Path) -> Result<(Self, Option<Cursor>)> {
        let path = data.join("reactor");
        let saved: Option<Cursor> = FORMAT.load(&path)?.flatten();
        Ok((Self { path, writing: Mutex::default(), saved: saved.clone().into() }, saved))
    }

    /// Even a master without rules writes the file, so it is missing only if it was lost or the
    /// data is new.
    pub(super) fn is_missing(&self) -> bool {
        !self.path.exists()
    }

    pub(super) fn saved(&self) -> Option<Cursor> {
        self.saved.locked().clone()
    }

    /// Saves the cursor. It is read under the lock, so that an older cursor never overwrites a
    /// newer one.
    pub(super) fn save(&self, cursor: impl FnOnce() -> Option<Cursor>) -> Result<()> {
        let (_writing, cursor) = (self.writing.locked(), cursor());
        if cursor != self.saved() || self.is_missing() {
            FORMAT.save(&self.path, &cursor)?;
            *self.saved.locked() = cursor;
        }
        Ok(())
    }
}
