//! Selects changes of the inventory by a target.

use anyhow::{Result, bail};
use brine_history::Change;
use brine_matchers::{Entity, Nodegroups, Target, TargetSpec};
use brine_runtime::cli::UsageError;
use brine_wire::{Record, Scope};

use super::fleet::Share;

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

/// What a user sees of a change. A record that enters or leaves their share of the scope appears to
/// be added or removed.
pub(crate) fn visible<'a>(change: Change<'a>, scope: &Scope, share: &Share) -> Option<Change<'a>> {
    let is_shown = |record: &Record<'_>| {
        let grains = matches!(share, Share::Matching(_)).then(|| record.grains(&scope.rtype));
        share.has(&Entity::new(record.id, &scope.rtype, &scope.minion, grains.as_ref()))
            == Some(true)
    };
    let (before, after) = (change.before.filter(is_shown), change.after.filter(is_shown));
    (before.is_some() || after.is_some()).then_some(Change { before, after, ..change })
}
