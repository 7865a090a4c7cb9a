//! The keys of batches and steps that the [reaction store](super::reaction_store) could not write.
//! Such a job may be what frees the disk, so it runs, and its key stays in memory.

use std::collections::BTreeMap;
use std::time::Duration;

use brine_wire::minion::reactions::ReactionKey;

use super::reaction_store::{ReactionStatus, RunOutcome};

const MAX_KEYS: usize = 100_000;
const MAX_RETURN_BYTES: usize = 8 << 20;

/// A retcode, and the return as JSON unless there was no room for it.
type Returned = (i32, Option<Vec<u8>>);

pub(super) struct UnwrittenKeys {
    keys: BTreeMap<ReactionKey, Option<Returned>>,
    return_bytes: usize,
    /// No later key is in the store, which cannot be read while it fails.
    last_written: ReactionKey,
    last_evicted: ReactionKey,
}

impl UnwrittenKeys {
    /// `started_at` is when this process started, since the Unix epoch.
    pub(super) fn new(started_at: Duration) -> Self {
        Self {
            keys: BTreeMap::new(),
            return_bytes: 0,
            last_written: ReactionKey::first_at(started_at),
            last_evicted: ReactionKey::first_at(Duration::ZERO),
        }
    }

    /// The key's status, given the store's answer. `None` means that the store has failed.
    pub(super) fn begin(
        &mut self,
        key: ReactionKey,
        stored: Option<ReactionStatus>,
    ) -> ReactionStatus {
        if stored.is_some() {
            self.last_written = self.last_written.max(key);
        }
        match (self.keys.get(&key).cloned(), stored) {
            (Some(Some((retcode, json))), _) => ReactionStatus::Returned(retcode, json),
            (Some(None), _) => ReactionStatus::Interrupted,
            (None, None | Some(ReactionStatus::New)) if key <= self.last_evicted => {
                ReactionStatus::TooOld
            }
            (None, Some(status)) => status,
            (None, None) if key <= self.last_written => ReactionStatus::TooOld,
            (None, None) => {
                self.insert(key);
                ReactionStatus::New
            }
        }
    }

    /// Does nothing for a key that was written.
    pub(super) fn end(&mut self, key: ReactionKey, outcome: &RunOutcome) {
        match (self.keys.get_mut(&key), outcome) {
            (None, _) => {}
            (Some(_), RunOutcome::NotRun) => _ = self.keys.remove(&key),
            (Some(returned), RunOutcome::Returned(retcode, json)) => {
                let room = MAX_RETURN_BYTES - self.return_bytes;
                let json = json.as_ref().filter(|json| json.len() <= room).cloned();
                self.return_bytes += json.as_ref().map_or(0, Vec::len);
                *returned = Some((*retcode, json));
            }
        }
    }

    fn insert(&mut self, key: ReactionKey) {
        self.keys.insert(key, None);
        if self.keys.len() > MAX_KEYS
            && let Some((oldest, returned)) = self.keys.pop_first()
        {
            self.last_evicted = oldest;
            self.return_bytes -= returned.and_then(|(_, json)| json).map_or(0, |json| json.len());
        }
    }
}
