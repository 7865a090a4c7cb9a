//! Finds the names (`type:id`) that more than one minion claims.
//!
//! This can happen only in a type that several minions have. For a few docs, each id is looked up
//! in each segment. Otherwise a single scan of the ids finds all such names, and the snapshot
//! caches the result.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering;

use brine_runtime::locked::Locked;
use brine_wire::{ResourceType, Scope};

use super::error::Result;
use super::selection::Selection;
use super::snapshot::{ClaimCache, Snapshot};

/// One id lookup in a segment costs about as much as scanning this many docs.
const LOOKUP_COST: u64 = 16;

impl Snapshot {
    /// Returns every doc that shares its name with another doc.
    fn contested(&self) -> Result<&Selection> {
        let claims = self.claims();
        if let Some(contested) = claims.contested.get() {
            return Ok(contested);
        }
        let _guard = claims.scan_lock.locked();
        let mut contested = self.select_none();
        if claims.contested.get().is_none() {
            for hits in self.in_id_order(&claims.shared_type_docs)?.duplicate_names() {
                hits?.iter().for_each(|hit| contested.insert(hit.doc()));
            }
        }
        Ok(claims.contested.get_or_init(|| contested))
    }

    /// Returns docs that include every claim on each contested name in `selection`.
    pub fn claims_on(&self, selection: &Selection) -> Result<Selection> {
        let claims = self.claims();
        let cached = claims.contested.get();
        let pool = cached.unwrap_or(&claims.shared_type_docs);
        let wanted = selection & pool;
        let mut cost = wanted.len() * self.views.len() as u64 * LOOKUP_COST;
        if cached.is_none() && cost > 0 {
            cost += claims.lookup_cost.fetch_add(cost, Ordering::Relaxed);
        }
        if cost > pool.len() {
            return self.contested().cloned();
        }
        let (mut order, mut lookup) = (self.in_id_order(&wanted)?, self.lookup(pool));
        let (mut group, mut found) = (Vec::new(), self.select_none());
        while order.next_id(&mut group)? {
            let hits = lookup.with_id(&group[0].id)?;
            if hits.len() > 1 {
                hits.iter().for_each(|hit| found.insert(hit.doc()));
            }
        }
        Ok(found)
    }

    fn claims(&self) -> &ClaimCache {
        self.claims.get_or_init(|| {
            let shared = shared_types(self.scopes());
            let shared_type_docs = self.of_types(|rtype| shared.contains(rtype));
            let (contested, scan_lock, lookup_cost) = Default::default();
            ClaimCache { shared_type_docs, contested, scan_lock, lookup_cost }
        })
    }
}

/// Returns the types that several minions have, except `minion`, whose ids cannot clash.
pub fn shared_types<'a>(scopes: impl Iterator<Item = &'a Scope>) -> HashSet<&'a ResourceType> {
    let (mut first_minion, mut shared) = (HashMap::new(), HashSet::new());
    for scope in scopes.filter(|scope| !scope.rtype.is_minion()) {
        if *first_minion.entry(&scope.rtype).or_insert(&scope.minion) != &scope.minion {
            shared.insert(&scope.rtype);
        }
    }
    shared
}
