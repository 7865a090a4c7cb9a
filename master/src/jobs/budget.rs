//! Limits the job cache space that open jobs use for large returns. An open job cannot be evicted,
//! so the limit is enforced as returns arrive.

use std::collections::HashMap;

use brine_wire::MinionId;

use crate::cluster::banks::size_on_disk;

/// A return up to this size is stored however full the job cache is.
pub(super) const SMALL_RETURN_BYTES: usize = 1 << 10;

/// The disk space used by one job's large returns.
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

    /// Reserves space for a return, and returns whether it fits. Open jobs together may use three
    /// quarters of the cache's `limit`, and each job half of what the others leave of that. Each
    /// minion may use half of what the other minions leave of the job's space, or all of it if it
    /// is the only target.
    pub(super) fn reserve(
        &mut self,
        (minion, is_only_target): (&MinionId, bool),
        json: &[u8],
        (limit, other_jobs): (u64, u64),
    ) -> bool {
        if json.len() <= SMALL_RETURN_BYTES {
            return true;
        }
        let minion_bytes = self.by_minion.entry(minion.clone()).or_default();
        let for_job = (limit / 4 * 3).saturating_sub(other_jobs) / 2;
        let room =
            for_job.saturating_sub(self.bytes - *minion_bytes) / if is_only_target { 1 } else { 2 };
        let bytes = size_on_disk(json.len());
        let fits = *minion_bytes + bytes <= room;
        if fits {
            *minion_bytes += bytes;
            self.bytes += bytes;
        }
        fits
    }

    pub(super) fn release(&mut self, minion: &MinionId, bytes: u64) {
        if let Some(minion_bytes) = self.by_minion.get_mut(minion) {
            let released = bytes.min(*minion_bytes);
            *minion_bytes -= released;
            self.bytes -= released;
        }
    }
}

/// The retcode and JSON that replace a return that does not fit.
pub(super) fn cache_full_return(limit: u64) -> (i32, Vec<u8>) {
    let why = format!(
        "ERROR: the function ran, but the job cache of {limit} bytes has no room for its return; \
         see job_cache_max_bytes and the master's disk"
    );
    (1, brine_wire::value::Value::from(why).to_string().into_bytes())
}
