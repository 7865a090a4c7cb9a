//! Reports what each term of a target selects on its own, to show why the whole target selects
//! nothing.

use std::time::{Duration, Instant};

use brine_index::{QueryCost, Snapshot};
use brine_matchers::Target;

use super::{ResolveContext, UnindexedMinions, conflicts, with_minion_ids};
use crate::inventory::shards::QueryResult;

/// The result of one term, evaluated alone over the whole fleet.
#[derive(Debug, Clone)]
pub(crate) struct TermReport {
    pub(crate) text: String,
    /// A resource in conflict counts once for each minion that claims it.
    pub(crate) count: u64,
    /// Shown as `probe`, `range`, `scan of N values` or `checked N candidates`.
    pub(crate) cost: QueryCost,
    pub(crate) time: Duration,
}

/// Reports on the terms from left to right, with nodegroups expanded.
pub(crate) fn explain(
    snapshot: &Snapshot,
    ResolveContext { accepted, collector_status, .. }: ResolveContext<'_>,
    target: &Target,
) -> QueryResult<Vec<TermReport>> {
    let target = with_minion_ids(target, snapshot.minions(), accepted);
    let reports = target.terms().into_iter().map(|term| {
        let (single_term, mut cost, start) =
            (Target::Term(term.clone()), QueryCost::default(), Instant::now());
        let mut selection = snapshot.select(&single_term, &mut cost)?;
        let mut count = selection.len()
            + UnindexedMinions::evaluate(snapshot.minions(), accepted, &single_term)?.selected.len()
                as u64;
        if !collector_status.is_empty() {
            count -= conflicts::resolve_claims(
                snapshot,
                &single_term,
                collector_status,
                &mut selection,
            )?
            .standby;
        }
        Ok(TermReport { text: term.text.clone(), count, cost, time: start.elapsed() })
    });
    reports.collect()
}
