//! Selects changes of the inventory by a target.

use anyhow::{Result, bail};
use brine_history::Change;
use brine_matchers::{Entity, Nodegroups, Target, TargetSpec};
use brine_runtime::cli::UsageError;
use brine_wire::Scope;

#[derive(Clone)]
pub(crate) struct ChangeFilter(Target);

impl ChangeFilter {
    pub(crate) fn new(spec: &TargetSpec, nodegroups: &Nodegroups) -> Result<Self> {
        let target =
            Target::parse(spec, nodegroups).map_err(|error| UsageError(error.to_string()))?;
        if target.needs_pillar() {
            bail!(UsageError(
                "a target of changes cannot match pillar, which has no history".into()
            ));
        }
        Ok(Self(target))
    }

    pub(crate) fn may_match(&self, scope: &Scope) -> bool {
        self.0.matches_scope(scope) != Some(false)
    }

    /// Whether the target selects the record before the change, or after it.
    pub(crate) fn matches(&self, scope: &Scope, change: Change<'_>) -> Result<bool> {
        for record in change.before.into_iter().chain(change.after) {
            let grains = record.grains(&scope.rtype);
            let entity = Entity::new(record.id, &scope.rtype, &scope.minion, Some(&grains));
            if self.0.matches(&entity)? == Some(true) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
