//! Splits a resolved target into the parts of a job.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::str::FromStr;

use anyhow::Result;
use brine_access::Principal;
use brine_runtime::spelling::counted;
use brine_wire::minion::jobs::{JobMeta, Part};
use brine_wire::{Call, ChunkHash, Epoch, MinionId, ResourceType, Scope};
use serde::{Deserialize, Serialize};

use super::cancel::Ticket;
use super::chunk_groups::ChunkGroups;
use super::idempotency::IdempotencyKey;
use super::report::{JobHeader, JobOptions, PartStatus, PercentBatch, PlannedPart};
use super::resource_states::StateRule;
use super::subset::{Draw, Pool, Sample, Spares};
use crate::audit;
use crate::query::targeting::{Conflict, Resolved, SelectedEntity};

/// The maximum number of targets in a part. It is large enough not to split a chunk of the usual
/// size.
const MAX_PART_TARGETS: u64 = 10_000;

/// A batch is split into about this many parts, so that its window advances smoothly.
const PARTS_PER_BATCH: u64 = 16;

/// The minion's built-in execution modules, one per line. The master does not link the minion's code,
/// so `BRINE_REWRITE=1 tests/run reference` generates the file from the minion's functions.
const MINION_MODULES: &str = include_str!("minion_modules.txt");

/// A client's request to run a job.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct JobRequest {
    pub(crate) call: Call,
    #[serde(rename = "about")]
    pub(crate) meta: JobMeta,
    #[serde(rename = "pace")]
    pub(crate) options: JobOptions,
    pub(crate) batch: Option<BatchSize>,
    /// Run on only this many of the targets, chosen at random.
    pub(crate) subset: Option<u64>,
    #[serde(skip)]
    pub(crate) idempotency: Option<IdempotencyKey>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum BatchSize {
    Targets(u64),
    Percent(f64),
}

impl BatchSize {
    pub(crate) fn is_valid(self) -> bool {
        match self {
            Self::Targets(targets) => targets > 0,
            Self::Percent(percent) => percent > 0.0 && percent <= 100.0,
        }
    }
}

impl FromStr for BatchSize {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let size = match text.strip_suffix('%') {
            Some(percent) => percent.parse().ok().map(Self::Percent),
            None => text.parse().ok().map(Self::Targets),
        };
        let size = size.filter(|size| size.is_valid());
        size.ok_or("write a number of targets, such as 10, or a share of them, such as 25%")
    }
}

#[derive(Clone)]
pub(crate) struct Plan {
    pub(super) header: JobHeader,
    /// The parts in number order. A part that will not be sent comes with the reason.
    pub(super) parts: Vec<(PlannedPart, Option<PartStatus>)>,
    pub(super) spares: Spares,
    pub(super) ticket: Option<Ticket>,
    pub(super) idempotency: Option<IdempotencyKey>,
    /// The audit log's entry, still without the jid.
    pub(super) entry: Option<audit::Entry>,
    /// This member's term as the job's owner, if another member may take the job over.
    pub(super) term: Option<u32>,
}

impl Plan {
    pub(super) fn new(header: JobHeader, parts: Vec<(PlannedPart, Option<PartStatus>)>) -> Self {
        let (spares, ticket, idempotency, entry, term) = Default::default();
        Self { header, parts, spares, ticket, idempotency, entry, term }
    }

    /// Makes the job the principal's, and gives it its entry in the audit log.
    pub(super) fn attribute_to(&mut self, principal: &Principal) {
        let JobHeader { call, meta, targets, .. } = &self.header;
        let entry = audit::Entry::of_call(principal.into(), audit::Kind::Job, call);
        let detail = format!("{}: {}", meta.tgt_type, counted(*targets, "target"));
        self.entry = Some(entry.target(&meta.tgt).detail(detail));
        self.header.account = Some(principal.account());
        self.header.reaction_depth = principal.reaction_depth;
    }
}

/// The most targets in a part of a job with this batch size.
pub(super) fn max_part_size(batch: Option<u64>) -> u64 {
    batch.map_or(MAX_PART_TARGETS, |batch| (batch / PARTS_PER_BATCH).clamp(1, MAX_PART_TARGETS))
}

/// Targets with equal keys can share a part.
#[derive(PartialEq, Eq, Hash)]
struct PartKey<'a> {
    scope: &'a Scope,
    /// The first chunk of their [group](ChunkGroups).
    chunk: Option<ChunkHash>,
    named: bool,
    qualified: bool,
    is_uncertain: bool,
    claimants: Vec<&'a MinionId>,
}

/// What is known about a scope before the job starts.
#[derive(Clone, Copy)]
struct ScopeInfo {
    /// `None` if the scope's driver has not listed its functions.
    has_function: Option<bool>,
    is_connected: bool,
    /// The scope is a minion, and the function's module is not a built-in one. It may be a
    /// driver's, or Python that only some minions have.
    is_unknown_module: bool,
}

impl ScopeInfo {
    fn skips(self, entity: &SelectedEntity<'_>) -> bool {
        !entity.named && self.has_function == Some(false)
    }

    fn pool(self, entity: &SelectedEntity<'_>) -> Pool {
        match self.is_connected {
            _ if entity.in_conflict || self.has_function == Some(false) => Pool::Failing,
            _ if self.is_unknown_module => Pool::Failing,
            true => Pool::Connected,
            false => Pool::Disconnected,
        }
    }

    fn is_certain(self, entity: &SelectedEntity<'_>) -> bool {
        self.has_function.is_some() && self.pool(entity) == Pool::Connected
    }
}

/// Builds a job's plan. `has_function` says whether a scope's type has the function, or `None` if
/// unknown.
pub(super) fn plan(
    request: JobRequest,
    resolved: &Resolved,
    states: &StateRule,
    has_function: impl Fn(&Scope) -> Option<bool>,
    epoch: impl Fn(&MinionId) -> Option<Epoch>,
    is_connected: impl Fn(&MinionId) -> bool,
) -> Result<Plan> {
    let is_built_in = request.call.function.starts_with("grains.");
    let module = request.call.function.split('.').next().unwrap_or_default();
    // Without resources among the targets, an unknown module is a minion's Python, and no driver's.
    let is_minion_module = MINION_MODULES.lines().any(|known| known == module)
        || resolved.scopes().into_iter().all(|scope| scope.rtype.is_minion());
    let scope_infos = resolved.scopes().into_iter().map(|scope| {
        let has_function =
            has_function(scope).or((is_built_in || scope.rtype.is_minion()).then_some(true));
        let is_unknown_module = scope.rtype.is_minion() && !is_minion_module;
        (
            scope,
            ScopeInfo {
                has_function,
                is_connected: is_connected(&scope.minion),
                is_unknown_module,
            },
        )
    });
    let scope_infos: foldhash::HashMap<_, _> = scope_infos.collect();
    // `scope_infos` omits a scope whose selected resources are all in conflict.
    let info_of = |entity: &SelectedEntity<'_>| {
        let unknown =
            ScopeInfo { has_function: None, is_connected: false, is_unknown_module: false };
        let info = scope_infos.get(entity.scope).copied().unwrap_or(unknown);
        ScopeInfo { has_function: states.has_function(entity, info.has_function), ..info }
    };
    let percent = match request.batch {
        Some(BatchSize::Percent(percent)) => Some(percent),
        _ => None,
    };
    let (mut pools, mut certain) = ([0; 3], 0);
    if request.subset.is_some() || percent.is_some() {
        for entity in resolved.iter() {
            let entity = entity?;
            let info = info_of(&entity);
            pools[info.pool(&entity) as usize] += u64::from(!info.skips(&entity));
            certain += u64::from(info.is_certain(&entity));
        }
    }
    let mut draw = request.subset.map(|size| Draw::new(size, pools));
    let spares_for = request.subset.filter(|_| certain < pools[Pool::Connected as usize]);
    // It is not yet known how many certain targets the subset will include, so assume none.
    let counted =
        if spares_for.is_some() { 0 } else { certain.min(request.subset.unwrap_or(certain)) };
    let part_size = |uncertain_before: u64| {
        max_part_size(request.batch.map(|batch| match batch {
            BatchSize::Targets(targets) => targets,
            BatchSize::Percent(percent) => PercentBatch { percent, counted }.size(uncertain_before),
        }))
    };

    let (mut parts, mut skipped) =
        (Vec::<(PlannedPart, _)>::new(), BTreeMap::<ResourceType, u64>::new());
    let (mut open_parts, mut conflicts) =
        (foldhash::HashMap::<_, usize>::default(), resolved.conflicts());
    let (mut sample, mut uncertain) = (Sample::default(), foldhash::HashMap::<_, u64>::default());
    // The parts of a batch or a subset are small whatever their chunks.
    let is_whole = request.batch.is_none() && request.subset.is_none();
    let groups = if is_whole { ChunkGroups::of(resolved) } else { ChunkGroups::default() };
    for entity in resolved.iter() {
        let entity = entity?;
        let info = info_of(&entity);
        if info.skips(&entity) {
            *skipped.entry(entity.scope.rtype.clone()).or_default() += 1;
            continue;
        }
        let mut key = PartKey {
            scope: entity.scope,
            chunk: entity
                .chunk
                .filter(|_| !entity.scope.rtype.is_minion())
                .map(|it| groups.first(it)),
            named: entity.named,
            qualified: entity.label().len() != entity.id.len(),
            is_uncertain: !info.is_certain(&entity),
            claimants: Vec::new(),
        };
        let pool = info.pool(&entity);
        if draw.as_mut().is_some_and(|draw| !draw.takes(pool)) {
            if let Some(subset) = spares_for.filter(|_| pool == Pool::Connected) {
                sample.offer(subset, &entity.scope.rtype, || {
                    let (mut spare, _) =
                        PartKey { is_uncertain: true, ..key }.new_part(0, false, &epoch);
                    add_target(&mut spare, &entity);
                    spare
                });
            }
            continue;
        }
        let is_same_resource = |conflict: &Result<Conflict<'_>, _>| match conflict {
            Ok(conflict) => conflict.id == entity.id && *conflict.rtype == entity.scope.rtype,
            Err(_) => true,
        };
        let conflict =
            entity.in_conflict.then(|| conflicts.find(is_same_resource)).flatten().transpose()?;
        key.claimants = conflict.map(|conflict| conflict.claimants).unwrap_or_default();
        // A percentage batch grows as uncertain targets return, so their later parts can be larger.
        let mut largest = part_size(0);
        if key.is_uncertain && percent.is_some() {
            let before = uncertain.entry(entity.scope).or_default();
            largest = part_size(*before);
            *before += 1;
        }
        let at = match open_parts.entry(key) {
            Entry::Occupied(open) if u64::from(parts[*open.get()].0.size) < largest => *open.get(),
            entry => {
                let unsupported = info.has_function == Some(false);
                parts.push(entry.key().new_part(parts.len() as u32, unsupported, &epoch));
                *entry.insert_entry(parts.len() - 1).get()
            }
        };
        add_target(&mut parts[at].0, &entity);
    }
    for (planned, _) in &mut parts {
        planned
            .part
            .chunks
            .extend(planned.part.chunk.iter().flat_map(|first| groups.members(first)));
    }
    let count = |counts: fn(&PlannedPart) -> bool| {
        parts.iter().filter(|(part, _)| counts(part)).map(|(part, _)| u64::from(part.size)).sum()
    };
    let percent_batch =
        percent.map(|percent| PercentBatch { percent, counted: count(|it| !it.is_uncertain) });
    let batch = match request.batch {
        Some(BatchSize::Targets(targets)) => Some(targets),
        _ => percent_batch.map(|percent_batch| percent_batch.size(0)),
    };
    let spares = sample.into_spares();
    let header = JobHeader {
        call: request.call,
        meta: request.meta,
        account: None,
        targets: count(|_| true),
        skipped,
        unknown: Default::default(),
        batch,
        percent_batch,
        has_spares: !spares.is_empty(),
        options: request.options,
        run: None,
        reaction_depth: None,
    };
    Ok(Plan { spares, idempotency: request.idempotency, ..Plan::new(header, parts) })
}

fn add_target(part: &mut PlannedPart, entity: &SelectedEntity<'_>) {
    part.part.ids.extend([&entity.id, "\n"]);
    part.size += 1;
}

impl PartKey<'_> {
    fn new_part(
        &self,
        number: u32,
        unsupported: bool,
        epoch: impl Fn(&MinionId) -> Option<Epoch>,
    ) -> (PlannedPart, Option<PartStatus>) {
        let Scope { minion, rtype } = self.scope.clone();
        let claimants: Vec<_> = self.claimants.iter().map(|minion| minion.as_str()).collect();
        let part_status = match claimants[..] {
            [] => unsupported.then_some(PartStatus::Unsupported),
            _ => Some(PartStatus::Refused(format!(
                "ERROR: this {rtype} is claimed by the minions {}; choose one with M@ in the target",
                claimants.join(" and ")
            ))),
        };
        let (chunks, ids) = Default::default();
        let is_named = self.named && !rtype.is_minion();
        let part = Part { number, rtype, chunk: self.chunk, chunks, ids, is_named };
        // No accepted key has the default epoch, so a minion that was just deleted counts as gone.
        let epoch = epoch(&minion).unwrap_or_default();
        (
            PlannedPart {
                minion,
                epoch,
                size: 0,
                named: self.named,
                qualified: self.qualified,
                is_uncertain: self.is_uncertain,
                part,
            },
            part_status,
        )
    }
}
