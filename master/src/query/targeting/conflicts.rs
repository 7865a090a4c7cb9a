//! Handles resources that several minions claim. No claimant wins: the target must pick one with
//! `M@`. Claims by the declared collectors of one inventory do not conflict, and one of those
//! collectors serves the resource.

use std::collections::BTreeMap;

use brine_index::{Hit, IdOrder, Selection, Snapshot};
use brine_matchers::{Entity, Target};
use brine_wire::{MinionId, ResourceType};

use super::{CollectorStatus, Resolved, flatten_result};
use crate::inventory::shards::QueryResult;

/// A `type:id` and all minions that claim it, ordered by id.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Conflict<'a> {
    pub(crate) rtype: &'a ResourceType,
    pub(crate) id: String,
    pub(crate) claimants: Vec<&'a MinionId>,
}

impl Resolved {
    /// Returns the selected resources that another minion also claims, whatever its grains for
    /// them, unless the target's `M@` terms rule out all claimants but one. Ordered by id, then
    /// type.
    pub(crate) fn conflicts(&self) -> impl Iterator<Item = QueryResult<Conflict<'_>>> {
        let names =
            self.snapshot.in_id_order(&self.resolution.conflicted).map(IdOrder::duplicate_names);
        flatten_result(names).map(|claims| {
            let mut claims = claims?;
            let claimants = claims.iter().map(|claim| &claim.scope().minion).collect();
            let first = claims.swap_remove(0);
            Ok(Conflict { rtype: &first.scope().rtype, id: first.id, claimants })
        })
    }

    /// The matching records that were dropped as duplicates of a selected resource.
    pub(crate) fn duplicates(&self) -> &Selection {
        &self.resolution.duplicates
    }

    /// Counts, by type, the matching records that were dropped as duplicates of a selected
    /// resource.
    pub(crate) fn duplicates_by_type(&self) -> BTreeMap<ResourceType, u64> {
        self.snapshot.count_by_type(&self.resolution.duplicates)
    }
}

/// The outcome for the selected names that have several claims.
pub(super) struct ClaimResolution {
    /// Every claim on each name that is in conflict.
    pub(super) conflicted: Selection,
    /// The docs that were removed from the selection.
    duplicates: Selection,
    /// How many of the removed docs are from standby collectors.
    pub(super) standby: u64,
}

/// Reduces `selection` to at most one doc per name.
pub(super) fn resolve_claims(
    snapshot: &Snapshot,
    target: &Target,
    collector_status: &CollectorStatus,
    selection: &mut Selection,
) -> QueryResult<ClaimResolution> {
    let (mut conflicted, mut duplicates, mut standby) =
        (snapshot.select_none(), snapshot.select_none(), 0);
    for claims in snapshot.in_id_order(&snapshot.claims_on(selection)?)?.duplicate_names() {
        let claims = claims?;
        let selected = || claims.iter().filter(|claim| selection.has(claim.doc()));
        if selected().next().is_none() {
            continue;
        }
        let mut contenders = contenders(target, &claims)?;
        if contenders.len() < 2 {
            continue;
        }
        if collector_status.sort_by_priority(&mut contenders, |(claim, _)| claim.scope()) {
            // Only the first collector's grains count, since the others' may be stale.
            let is_first_selected = selection.has(contenders[0].0.doc());
            let kept =
                contenders.iter().position(|&(_, is_definite)| is_first_selected || is_definite);
            for (index, (claim, _)) in contenders.iter().enumerate() {
                if Some(index) != kept && selection.has(claim.doc()) {
                    duplicates.insert(claim.doc());
                    standby += 1;
                }
            }
        } else {
            claims.iter().for_each(|claim| conflicted.insert(claim.doc()));
            selected().skip(1).for_each(|claim| duplicates.insert(claim.doc()));
        }
    }
    *selection -= &duplicates;
    Ok(ClaimResolution { conflicted, duplicates, standby })
}

/// Returns the claims that the target could select, each with whether it does so regardless of
/// grains. They share an id and a type, so only `M@` distinguishes them.
fn contenders<'h, 'a>(
    target: &Target,
    claims: &'h [Hit<'a>],
) -> QueryResult<Vec<(&'h Hit<'a>, bool)>> {
    let mut contenders = Vec::new();
    for claim in claims {
        let scope = claim.scope();
        let is_match =
            target.matches(&Entity::new(&claim.id, &scope.rtype, &scope.minion, None))?;
        contenders.extend((is_match != Some(false)).then_some((claim, is_match.is_some())));
    }
    Ok(contenders)
}
