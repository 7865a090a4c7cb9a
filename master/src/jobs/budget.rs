//! The room that open jobs have for large returns. An open job cannot be evicted, so it is limited
//! as its returns come.

use std::collections::HashMap;

use brine_wire::MinionId;

use crate::banks::size_on_disk;

/// A return up to this size is stored however full the job cache is.
pub(super) const SMALL_RETURN_BYTES: usize = 1 << 10;

/// What one job's large returns take on disk.
#[derive(Default)]
pub(super) struct Budget {
    bytes: u64,
    by_minion: HashMap<MinionId, u64>,
}

impl Budget {
    pub(super) fn with_bytes(bytes: u64) -> Self {
        Self { bytes, by_minion: HashMap::new() }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Returns whether there is room. Open jobs may have three quarters of the cache's `limit`, and
    /// each half of what the other jobs leave of that. Unless a minion is the job's only target, it may
    /// have half of what the other minions leave of the job's room.
    pub(super) fn reserve(
        &mut self,
        (minion, is_only_target): (&MinionId, bool),
        json: &[u8],
        (limit, other_jobs): (u64, u64),
    ) -> bool {
        if json.len() <= SMALL_RETURN_BYTES {
            return true;
        }
        let own = self.by_minion.entry(minion.clone()).or_default();
        let for_job = (limit / 4 * 3).saturating_sub(other_jobs) / 2;
        let room = for_job.saturating_sub(self.bytes - *own) / if is_only_target { 1 } else { 2 };
        let bytes = size_on_disk(json.len());
        let fits = *own + bytes <= room;
        if fits {
            *own += bytes;
            self.bytes += bytes;
        }
        fits
    }

    pub(super) fn release(&mut self, minion: &MinionId, bytes: u64) {
        if let Some(own) = self.by_minion.get_mut(minion) {
            let released = bytes.min(*own);
            *own -= released;
            self.bytes -= released;
        }
    }
}

/// The retcode and the JSON that take the place of a return for which there is no room.
pub(super) fn no_room(limit: u64) -> (i32, Vec<u8>) {
    let why = format!(
        "ERROR: the function ran, but the job cache of {limit} bytes has no room for its return; \
         see job_cache_max_bytes and the master's disk"
    );
    (1, brine_wire::value::Value::from(why).to_string().into_bytes())
}
