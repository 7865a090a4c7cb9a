//! Decides which resources get a call that must name them: of `state.*`, of their pillar, or of an
//! agent's function.

use std::collections::BTreeSet;

use anyhow::Result;
use brine_index::Selection;
use brine_matchers::{Entity, Nodegroups};
use brine_runtime::reloadable::Reloadable;
use brine_sls::top_resources::TopTargets;
use brine_wire::minion::resource_states::{HAS_AGENT, HAS_STATES, StateCall, is_in_agent_module};
use brine_wire::{Call, Scope};

use crate::cluster::membership::SyncDigest;
use crate::content::files::Files;
use crate::query::targeting::{Resolved, SelectedEntity};

/// Where the top files of states come from.
#[derive(Clone)]
pub(crate) struct TopFiles {
    pub(crate) files: Files,
    pub(crate) nodegroups: Reloadable<Nodegroups>,
}

/// The rule for one job. It is empty for any other call.
#[derive(Default)]
pub(super) struct StateRule {
    /// The selected scopes whose minions run the call for their resources.
    scopes: BTreeSet<Scope>,
    top: TopTargets,
    /// What the top files' targets match, if the index has told.
    matching: Option<Selection>,
}

impl StateRule {
    pub(super) async fn new(
        call: &Call,
        resolved: &Resolved,
        sync_digest: &SyncDigest,
        TopFiles { files, nodegroups }: &TopFiles,
    ) -> Result<Self> {
        let kind = StateCall::of(call);
        let marker = match kind {
            Some(_) => HAS_STATES,
            None if is_in_agent_module(&call.function) => HAS_AGENT,
            None => return Ok(Self::default()),
        };
        let lists = |scope: &Scope, name: &str| sync_digest.has_function(scope, name) == Some(true);
        // A function that is listed by its own name, as `cmd.run` is, reaches every resource.
        let is_covered = |scope: &&Scope| {
            !scope.rtype.is_minion()
                && lists(scope, marker)
                && (kind.is_some() || !lists(scope, &call.function))
        };
        let scopes = BTreeSet::from_iter(resolved.scopes().into_iter().filter(is_covered).cloned());
        let top = match kind == Some(StateCall::FromTop) && !scopes.is_empty() {
            true => files.top_targets(nodegroups.get()).await?,
            false => TopTargets::default(),
        };
        Ok(Self { scopes, top, matching: None })
    }

    /// Also rules resources out by their grains. Blocks on the disk.
    pub(super) fn with_grains(self, resolved: &Resolved) -> Self {
        let union = self.top.union().filter(|it| !it.terms().is_empty());
        Self { matching: union.and_then(|union| resolved.matching(&union)), ..self }
    }

    /// Whether the entity gets the call, or `None` if only its minion can tell. `otherwise` is the
    /// answer for one that this rule does not cover.
    pub(super) fn has_function(
        &self,
        entity: &SelectedEntity<'_>,
        otherwise: Option<bool>,
    ) -> Option<bool> {
        let Scope { minion, rtype } = entity.scope;
        let is_ruled_out =
            || self.matching.as_ref().zip(entity.doc).is_some_and(|(all, doc)| !all.has(doc));
        match self.scopes.contains(entity.scope) {
            false => otherwise,
            true if entity.named => Some(true),
            true if is_ruled_out() => Some(false),
            true if self.top.may_select(&Entity::new(&entity.id, rtype, minion, None)) => None,
            true => Some(false),
        }
    }
}
