//! When a peer's manifest may replace this master's.
//!
//! At first a new chunk is only on the master that took it. If the others went over to the new
//! manifest then, that one master's death would fail every query. So they keep to the old one until
//! they have their own share, and each chunk is on an owner other than the peer that has the news.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use brine_wire::{Manifest, Scope, StoreId};

use super::{Census, Placement, Shard};

/// An owner that answers and yet fetches nothing holds a manifest back for no longer than this.
const STALL: Duration = Duration::from_secs(10);

/// The manifests of one peer that are being held back.
#[derive(Default)]
pub(crate) struct Handover {
    /// The fewest chunks that each has been waiting for, and since when.
    waiting: HashMap<Scope, (usize, Instant)>,
}

impl Handover {
    pub(crate) fn is_ready(
        &mut self,
        (scope, manifest): (&Scope, &Manifest),
        peer: StoreId,
        placement: &Placement,
        census: &Census,
    ) -> bool {
        let shards = manifest.0.iter().map(|&chunk| Shard { scope, chunk });
        let under_way = shards.filter(|&shard| is_under_way(shard, peer, placement, census));
        self.note(scope, under_way.count(), Instant::now())
    }

    /// Forgets the scopes that are no longer wanted: another link may finish what this one began.
    pub(crate) fn retain(&mut self, is_wanted: impl Fn(&Scope) -> bool) {
        self.waiting.retain(|scope, _| is_wanted(scope));
    }

    fn note(&mut self, scope: &Scope, under_way: usize, now: Instant) -> bool {
        let (fewest, since) = self.waiting.remove(scope).unwrap_or((usize::MAX, now));
        let (fewest, since) = if under_way < fewest { (under_way, now) } else { (fewest, since) };
        let is_ready = under_way == 0 || now >= since + STALL;
        if !is_ready {
            self.waiting.insert(scope.clone(), (fewest, since));
        }
        is_ready
    }
}

/// A chunk that nobody has is not waited for: a query must fail on it, and not pass it over.
fn is_under_way(shard: Shard<'_>, peer: StoreId, placement: &Placement, census: &Census) -> bool {
    let (hash, own) = (shard.chunk.hash, placement.own_store());
    let mut owners = placement.owning_stores(shard);
    owners.retain(|&owner| owner != peer && census.custody(owner, hash).is_some());
    let is_awaited_here = owners.contains(&own) && !census.has(own, hash);
    let is_exposed = !owners.is_empty() && owners.iter().all(|&owner| !census.has(owner, hash));
    (is_awaited_here || is_exposed) && census.holders(hash).next().is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::index::fixture::scope;

    #[test]
    fn a_manifest_waits_for_as_long_as_its_chunks_keep_arriving() {
        let (mut handover, start) = (Handover::default(), Instant::now());
        let mut after = |steps, under_way| {
            handover.note(&scope("edge", "vm"), under_way, start + steps * STALL / 2)
        };
        let slow = [after(0, 3), after(2, 2), after(4, 1), after(5, 1), after(5, 0)];
        assert_eq!(slow, [false, false, false, false, true]);
        assert_eq!([after(9, 5), after(10, 5), after(11, 5)], [false, false, true]);
    }
}
