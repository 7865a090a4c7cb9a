//! Picks the random targets for `--subset`, and spares to replace any that turn out not to have the
//! function.

use std::collections::{BTreeMap, VecDeque};

use brine_wire::ResourceType;

use super::report::PlannedPart;

/// How many targets of one type are kept as spares, beyond the size of the subset.
const EXTRA_SPARES: u64 = 1000;

/// A subset is drawn from the pools in this order, each used only when the earlier ones are
/// exhausted.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pool {
    Connected,
    Disconnected,
    /// Targets that are expected to fail without running the function.
    Failing,
}

/// Samples an exact number of targets from a stream, in one pass.
pub(super) struct Draw {
    remaining: [u64; 3],
    wanted: [u64; 3],
}

impl Draw {
    /// `pools` holds the size of each [`Pool`].
    pub(super) fn new(mut size: u64, pools: [u64; 3]) -> Self {
        let wanted = pools.map(|pool| {
            let taken = pool.min(size);
            size -= taken;
            taken
        });
        Self { remaining: pools, wanted }
    }

    pub(super) fn takes(&mut self, pool: Pool) -> bool {
        let (remaining, wanted) =
            (&mut self.remaining[pool as usize], &mut self.wanted[pool as usize]);
        let is_taken = wanted == remaining || fastrand::u64(..*remaining) < *wanted;
        (*remaining, *wanted) = (*remaining - 1, *wanted - u64::from(is_taken));
        is_taken
    }
}

/// A random sample, per type, of the targets that were not drawn.
#[derive(Default)]
pub(super) struct Sample(BTreeMap<ResourceType, BTreeMap<u64, PlannedPart>>);

impl Sample {
    /// Considers a target for the sample. `part` is called only if it is kept.
    pub(super) fn offer(
        &mut self,
        subset: u64,
        rtype: &ResourceType,
        part: impl FnOnce() -> PlannedPart,
    ) {
        let (kept, rank) = (self.0.entry(rtype.clone()).or_default(), fastrand::u64(..));
        let is_full = kept.len() as u64 >= subset.saturating_add(EXTRA_SPARES);
        if is_full && kept.last_key_value().is_some_and(|(last, _)| *last < rank) {
            return;
        }
        kept.insert(rank, part());
        if is_full {
            kept.pop_last();
        }
    }

    pub(super) fn into_spares(self) -> Spares {
        let ranked = BTreeMap::from_iter(self.0.into_values().flatten());
        Spares(ranked.into_values().collect())
    }
}

/// Single-target parts, in random order.
#[derive(Clone, Default)]
pub(super) struct Spares(VecDeque<PlannedPart>);

impl Spares {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes replacements for targets of a type that does not have the function, preferring other
    /// types.
    pub(super) fn take(&mut self, count: usize, unsupported: &ResourceType) -> Vec<PlannedPart> {
        self.0.make_contiguous().sort_by_key(|spare| spare.part.rtype == *unsupported);
        self.0.drain(..count.min(self.0.len())).collect()
    }
}
