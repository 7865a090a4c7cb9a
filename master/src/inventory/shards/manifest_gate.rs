//! Decides when a peer's newer manifest may replace the local one.
//!
//! A new chunk starts out only on the master that received it. If the others switched to the new
//! manifest then, losing that master would fail every query. So each keeps the old manifest until
//! it has its own share, and every chunk is on an owner other than the announcing peer.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use brine_wire::{Manifest, Scope, StoreId};

use super::ChunkLocations;
use crate::inventory::placement::{Placement, Shard};

/// The longest that an owner which is reachable but makes no progress can delay a manifest.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Tracks the manifests from one peer that are being delayed.
#[derive(Default)]
pub(crate) struct ManifestGate {
    /// For each scope, the lowest count of outstanding chunks so far, and when it was reached.
    waiting: HashMap<Scope, (usize, Instant)>,
}

impl ManifestGate {
    pub(crate) fn is_ready(
        &mut self,
        (scope, manifest): (&Scope, &Manifest),
        peer: StoreId,
        placement: &Placement,
        locations: &ChunkLocations,
    ) -> bool {
        let shards = manifest.0.iter().map(|&chunk| Shard { scope, chunk });
        let outstanding = shards.filter(|&shard| is_outstanding(shard, peer, placement, locations));
        self.record_progress(scope, outstanding.count(), Instant::now())
    }

    /// Forgets the scopes that are no longer queued, since another link may finish what this one
    /// began.
    pub(crate) fn retain(&mut self, is_wanted: impl Fn(&Scope) -> bool) {
        self.waiting.retain(|scope, _| is_wanted(scope));
    }

    fn record_progress(&mut self, scope: &Scope, outstanding: usize, now: Instant) -> bool {
        let (fewest, since) = self.waiting.remove(scope).unwrap_or((usize::MAX, now));
        let (fewest, since) =
            if outstanding < fewest { (outstanding, now) } else { (fewest, since) };
        let is_ready = outstanding == 0 || now >= since + STALL_TIMEOUT;
        if !is_ready {
            self.waiting.insert(scope.clone(), (fewest, since));
        }
        is_ready
    }
}

/// Whether to wait for this chunk. One that no member has is not waited for: queries must fail on
/// it, not silently skip it.
fn is_outstanding(
    shard: Shard<'_>,
    peer: StoreId,
    placement: &Placement,
    locations: &ChunkLocations,
) -> bool {
    let (hash, local) = (shard.chunk.hash, placement.local_store());
    let mut owners = placement.owning_stores(shard);
    owners.retain(|&owner| owner != peer && locations.chunk_state(owner, hash).is_some());
    let is_awaited_here = owners.contains(&local) && !locations.has(local, hash);
    let is_unreplicated =
        !owners.is_empty() && owners.iter().all(|&owner| !locations.has(owner, hash));
    (is_awaited_here || is_unreplicated) && locations.holders(hash).next().is_some()
}

#[cfg(test)]
mod tests {
    use brine_index::fixture::scope;

    use super::*;

    #[test]
    fn a_manifest_waits_for_as_long_as_its_chunks_keep_arriving() {
        let (mut gate, start) = (ManifestGate::default(), Instant::now());
        let mut after = |steps, outstanding| {
            gate.record_progress(
                &scope("edge", "vm"),
                outstanding,
                start + steps * STALL_TIMEOUT / 2,
            )
        };
        let slow = [after(0, 3), after(2, 2), after(4, 1), after(5, 1), after(5, 0)];
        assert_eq!(slow, [false, false, false, false, true]);
        assert_eq!([after(9, 5), after(10, 5), after(11, 5)], [false, false, true]);
    }
}
