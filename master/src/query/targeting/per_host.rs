//! Excludes from a job the per-host resources that its target does not explicitly select.

use std::collections::HashMap;

use brine_index::{Selection, Snapshot};
use brine_matchers::Target;
use brine_wire::Scope;

use crate::inventory::shards::QueryResult;

/// Returns whether a scope is registered as per-host, or `None` if its minion is too old to say.
pub(crate) type PerHostFlag<'a> = &'a dyn Fn(&Scope) -> Option<bool>;

pub(super) fn exclude(
    snapshot: &Snapshot,
    target: &Target,
    per_host_flag: PerHostFlag<'_>,
    selection: &mut Selection,
) -> QueryResult<()> {
    let mut types = HashMap::new();
    let (mut excluded, mut by_id) = (snapshot.select_none(), snapshot.select_none());
    for run in snapshot.runs(selection).filter(|run| !run.scope().rtype.is_minion()) {
        let rtype = &run.scope().rtype;
        let is_requested = *types.entry(rtype).or_insert_with(|| target.asks_for_type(rtype));
        match (is_requested, per_host_flag(run.scope())) {
            (Some(true), _) | (_, Some(false)) => {}
            (Some(false), Some(true)) => run.add_to(&mut excluded),
            _ => run.add_to(&mut by_id),
        }
    }
    *selection -= &excluded;
    *selection -= &snapshot.filter(&by_id, |scope, id| {
        let suffix = id.strip_prefix(scope.minion.as_str());
        Ok(suffix.is_some_and(|suffix| suffix.starts_with('/'))
            && !target.asks_for(id, &scope.rtype)?)
    })?;
    Ok(())
}

/// Whether the whole scope would be excluded, so that its owners need not be queried.
pub(super) fn is_excluded(target: &Target, per_host_flag: PerHostFlag<'_>, scope: &Scope) -> bool {
    per_host_flag(scope) == Some(true) && target.asks_for_type(&scope.rtype) == Some(false)
}
