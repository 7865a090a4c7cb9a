//! Finds the names, `type:id`, that several minions claim.
//!
//! Only a type that several minions have can hold one. For a few docs, each id is looked up in
//! each segment. Otherwise one pass over the ids finds all such names, and the snapshot keeps them.

use std::collections::{HashMap, HashSet};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use brine_wire::{ResourceType, Scope};
use roaring::RoaringBitmap;

use super::snapshot::{Selection, Snapshot};

/// One look-up of an id in a segment costs about as much as passing this many docs.
const LOOKUP_COST: u64 = 4;

pub(super) struct Claims {
    /// The docs of the types that several minions have.
    contestable: Selection,
    contested: OnceLock<Selection>,
    /// What look-ups have cost so far. Once that is more than the pass would, the pass is made.
    spent: AtomicU64,
}

impl Snapshot {
    /// Every doc whose name another doc has too.
    pub(crate) fn contested(&self) -> &Selection {
        let claims = self.claims();
        claims.contested.get_or_init(|| {
            let mut contested = self.nothing();
            let shared = self.in_id_order(&claims.contestable).shared_names();
            shared.flatten().for_each(|hit| contested.insert(&hit));
            contested
        })
    }

    /// Docs among which are all claimants of each contested name in `selection`.
    pub(crate) fn claims_on(&self, selection: &Selection) -> Selection {
        let claims = self.claims();
        let known = claims.contested.get();
        let pool = known.unwrap_or(&claims.contestable);
        let asked = selection & pool;
        let mut cost = asked.len() * self.parts.len() as u64 * LOOKUP_COST;
        if known.is_none() && cost > 0 {
            cost += claims.spent.fetch_add(cost, Ordering::Relaxed);
        }
        if cost > pool.len() {
            return self.contested().clone();
        }
        let (mut order, mut group, mut found) =
            (self.in_id_order(&asked), Vec::new(), self.nothing());
        while order.next_id(&mut group) {
            let id = group[0].id();
            group.clear();
            group.extend(self.with_id(id));
            if group.len() > 1 {
                group.iter().for_each(|hit| found.insert(hit));
            }
        }
        found
    }

    fn claims(&self) -> &Claims {
        self.claims.get_or_init(|| {
            let shared = shared_types(self.scopes());
            let contestable = self.parts.iter().map(|part| {
                let types =
                    part.segment.by_type().iter().filter(|(rtype, _)| shared.contains(rtype));
                types.fold(RoaringBitmap::new(), |all, (_, docs)| all | docs) & &part.live
            });
            let contestable = Selection(contestable.collect());
            Claims { contestable, contested: OnceLock::new(), spent: AtomicU64::new(0) }
        })
    }
}

/// The types that several minions have. A minion's id is its own alone.
pub(crate) fn shared_types<'a>(
    scopes: impl Iterator<Item = &'a Scope>,
) -> HashSet<&'a ResourceType> {
    let (mut first_minion, mut shared) = (HashMap::new(), HashSet::new());
    for scope in scopes.filter(|scope| !scope.rtype.is_minion()) {
        if *first_minion.entry(&scope.rtype).or_insert(&scope.minion) != &scope.minion {
            shared.insert(&scope.rtype);
        }
    }
    shared
}
