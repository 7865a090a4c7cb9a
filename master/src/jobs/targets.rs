//! Exact lists of targets, which a caller can store and later start jobs on.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use brine_access::{Principal, Rights};
use brine_matchers::TargetSpec;
use brine_runtime::ipc::ReplySink;
use brine_wire::minion::jobs::{JobMeta, Part};
use brine_wire::{Call, Epoch, Scope};
use serde::{Deserialize, Serialize};

use super::Jobs;
use super::plan::{JobRequest, max_part_size};
use super::report::{JobOptions, PartStatus, PlannedPart};
use super::request::{listed_ids, remove_selected, unknown_among};
use crate::query::fleet::{Resolver, TargetQuery};

/// Asks what a job with this target and call would run on.
#[derive(Debug)]
pub(crate) struct TargetsRequest {
    pub(crate) spec: TargetSpec,
    pub(crate) call: Call,
    pub(crate) subset: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ResolvedTargets {
    /// In order of id.
    pub(crate) targets: Vec<JobTarget>,
    /// Ids that the target lists but that match no minion or resource.
    pub(crate) unknown: BTreeSet<String>,
}

/// A minion, or a resource and the minion that runs its jobs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct JobTarget {
    /// The name under which its outcome is reported.
    pub(crate) label: String,
    pub(crate) id: String,
    pub(crate) scope: Scope,
    /// A later holder of the minion's id gets none of its jobs.
    epoch: Epoch,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_named: bool,
    /// Why no job can run on it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    refusal: Option<String>,
}

impl Jobs {
    /// Sends one [`ResolvedTargets`]. It fails where starting the job would.
    pub(crate) async fn resolve_targets(
        &self,
        (principal, rights): (&Principal, &Rights),
        TargetsRequest { spec, call, subset }: TargetsRequest,
        resolver: &Resolver,
        sink: ReplySink,
    ) -> Result<()> {
        let resolver = &resolver.limited_to(rights);
        let query = TargetQuery::evaluate(&spec, resolver).await?.including_hidden();
        let listed = listed_ids(&query.target);
        let resolved = resolver.admit(rights, &call, query.resolve(&sink).await?).await?;
        let (resolved, unselected) = remove_selected(listed, resolved).await?;
        let unknown = unknown_among(unselected, resolver).await?;
        let (meta, options) = (meta_of(&spec, principal), JobOptions::default());
        let request = JobRequest { call, meta, options, batch: None, subset, idempotency: None };
        let mut targets = Vec::new();
        for (planned, status) in self.prepare(principal, request, resolved).await?.parts {
            let refusal =
                if let Some(PartStatus::Refused(why)) = status { Some(why) } else { None };
            targets.extend(planned.part.ids.lines().map(|id| JobTarget {
                label: planned.label(id),
                id: id.to_owned(),
                scope: planned.scope(),
                epoch: planned.epoch,
                is_named: planned.named,
                refusal: refusal.clone(),
            }));
        }
        targets.sort_unstable_by(|a, b| (&a.id, &a.label).cmp(&(&b.id, &b.label)));
        sink.send(ResolvedTargets { targets, unknown }).await
    }
}

pub(super) fn meta_of(spec: &TargetSpec, principal: &Principal) -> JobMeta {
    let (tgt, tgt_type) = (spec.text.clone(), spec.kind.to_string());
    JobMeta { tgt, tgt_type, user: principal.user().into_owned(), dedup: None }
}

/// Splits targets into parts. Every member splits the same list in the same way.
pub(super) fn parts_of(
    targets: &[JobTarget],
    batch: Option<u64>,
) -> Vec<(PlannedPart, Option<PartStatus>)> {
    let (mut parts, mut open) = (Vec::<(PlannedPart, _)>::new(), HashMap::<_, usize>::new());
    for JobTarget { label, id, scope, epoch, is_named, refusal } in targets {
        let qualified = label != id;
        let key = (scope, qualified, *is_named, refusal);
        let has_room = |at: &usize| u64::from(parts[*at].0.size) < max_part_size(batch);
        let at = open.get(&key).copied().filter(has_room).unwrap_or(parts.len());
        if at == parts.len() {
            let part = Part {
                number: at as u32,
                rtype: scope.rtype.clone(),
                chunk: None,
                chunks: Vec::new(),
                ids: String::new(),
                is_named: *is_named && !scope.rtype.is_minion(),
            };
            let planned = PlannedPart {
                minion: scope.minion.clone(),
                epoch: *epoch,
                size: 0,
                named: *is_named,
                qualified,
                is_uncertain: false,
                part,
            };
            parts.push((planned, refusal.clone().map(PartStatus::Refused)));
            open.insert(key, at);
        }
        parts[at].0.part.ids.extend([id.as_str(), "\n"]);
        parts[at].0.size += 1;
    }
    parts
}
