//! `resource.*`, apart from the listing.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use brine_common::function::Function;
use brine_common::service::blocking;
use brine_common::target::{TargetKind, TargetSpec};
use brine_wire::value::{Value, json};
use brine_wire::{MinionId, ResourceType};
use serde::{Deserialize, Serialize};

use super::listing::List;
use super::{Entries, Run, Runner};
use crate::cluster::sources;
use crate::inquiry::{self, Inquiry, ScopeConflicts};
use crate::registry::ScopeStatus;
use crate::targeting::{Conflict, Resolved};

pub(super) const RUNNERS: &[Runner] = &[
    Runner::of::<Conflicts>(),
    Runner::of::<Count>(),
    Runner::of::<List>(),
    Runner::of::<ListGrains>(),
    Runner::of::<Refresh>(),
    Runner::of::<ShowGrains>(),
    Runner::of::<Status>(),
];

#[derive(Deserialize)]
struct Count {
    tgt: Option<String>,
    tgt_type: Option<TargetKind>,
    by: Option<String>,
}

impl Function<Run, ()> for Count {
    const NAME: &str = "resource.count";
    const HELP: &str =
        "Counts the resources that a target selects, by type or by the values of a grain.";

    async fn run(self, run: Run) -> Result<()> {
        let inquiry = inquire(self.tgt, self.tgt_type, &run)?;
        let Some(grain) = self.by else {
            return run.answer(inquiry.count(&run.outlet).await?).await;
        };
        let resolved = inquiry.resolve_records(&run.outlet).await?;
        let (counts, grain) = blocking(move || (resolved.count_by_grain(&grain), grain)).await;
        let counts = counts?;
        if counts.missing > 0 {
            run.outlet
                .warn(format!("{} have no value for {grain}, and are not counted", counts.missing))
                .await?;
        }
        run.answer_entries(|entries| {
            counts
                .values
                .into_iter()
                .try_for_each(|(value, count)| entries.add(value, count.into()))
        })
        .await
    }
}

#[derive(Deserialize)]
struct ShowGrains {
    r#type: ResourceType,
    id: String,
    minion: Option<MinionId>,
}

impl Function<Run, ()> for ShowGrains {
    const NAME: &str = "resource.show_grains";
    const HELP: &str = "Shows one resource's grains, or None if there is no such resource.";

    async fn run(self, run: Run) -> Result<()> {
        let (master, name) = (run.master.clone(), format!("{}:{}", self.r#type, self.id));
        let mut claims = blocking(move || inquiry::find(&self.r#type, &self.id, &master)).await?;
        claims
            .retain(|(scope, _)| self.minion.as_ref().is_none_or(|minion| *minion == scope.minion));
        if inquiry::serving(&run.master, true).sort(&mut claims, |(scope, _)| scope) {
            claims.truncate(1);
        }
        let minions: Vec<_> = claims.iter().map(|(scope, _)| scope.minion.as_str()).collect();
        ensure!(
            minions.len() < 2,
            "{name} is claimed by {}; choose with minion=ID",
            minions.join(" and ")
        );
        run.answer(claims.pop().map(|(_, grains)| grains)).await
    }
}

#[derive(Deserialize)]
struct ListGrains {}

impl Function<Run, ()> for ListGrains {
    const NAME: &str = "resource.list_grains";
    const HELP: &str = "Shows the names of every resource's grains.";

    async fn run(self, run: Run) -> Result<()> {
        let resolved = resources(None, None, &run).await?;
        let summarise = move |entries: &mut Entries| {
            resolved.for_each_record(|scope, record| {
                let mut keys: Vec<_> =
                    record.grains(&scope.rtype).into_iter().map(|(key, _)| key).collect();
                keys.sort_by(|a, b| a.natural_order(b));
                entries.add(
                    format!("{}:{}", scope.rtype, record.id),
                    json!({"grain_keys": keys, "grain_count": keys.len()}),
                )
            })
        };
        run.answer_entries(summarise).await
    }
}

#[derive(Deserialize)]
struct Conflicts {}

impl Function<Run, ()> for Conflicts {
    const NAME: &str = "resource.conflicts";
    const HELP: &str = "Lists each type:id that several minions claim, with those minions.";

    async fn run(self, run: Run) -> Result<()> {
        let resolved = inquire(None, None, &run)?.resolve_conflicts().await?;
        let list = move |entries: &mut Entries| {
            resolved.conflicts().try_for_each(|conflict| {
                let Conflict { rtype, id, claimants } = conflict?;
                entries.add(format!("{rtype}:{id}"), json!(claimants))
            })
        };
        run.answer_entries(list).await
    }
}

#[derive(Deserialize)]
struct Status {
    minion: Option<MinionId>,
}

#[derive(Serialize)]
struct StatusEntry<'a> {
    #[serde(flatten)]
    status: ScopeStatus,
    #[serde(skip_serializing_if = "Option::is_none")]
    conflicts: Option<&'a ScopeConflicts>,
}

impl Function<Run, ()> for Status {
    const NAME: &str = "resource.status";
    const HELP: &str = "Shows, for each minion and type: the generation, the count, the age in seconds, any \
        registration that is under way, why the last one failed, and its conflicts.";

    async fn run(self, run: Run) -> Result<()> {
        let mut minions = BTreeMap::<_, BTreeMap<_, _>>::new();
        let (failures, absent) =
            sources::failures_elsewhere(self.minion.as_ref(), &run.master).await;
        if !absent.is_empty() {
            run.outlet.warn(format!("errors that only {absent} heard of are not shown")).await?;
        }
        let mut scopes = BTreeMap::from_iter(run.master.registry.status().await);
        for (scope, failure) in failures {
            let is_here = run.master.roster.sender(&scope.minion).is_some();
            let shown = &mut scopes.entry(scope).or_default().last_error;
            if shown.is_none() || (failure.is_connected && !is_here) {
                *shown = Some(failure.error);
            }
        }
        let report = run.master.conflicts.report().await;
        for (scope, status) in scopes {
            let is_wanted = self.minion.as_ref().is_none_or(|minion| *minion == scope.minion);
            // A minion's own grains are no resource, and are shown only when they have failed.
            if is_wanted && (!scope.rtype.is_minion() || status.last_error.is_some()) {
                let entry = StatusEntry { status, conflicts: report.scopes.get(&scope) };
                minions.entry(scope.minion).or_default().insert(scope.rtype, entry);
            }
        }
        run.answer(minions).await
    }
}

#[derive(Deserialize)]
struct Refresh {
    minion: MinionId,
    r#type: Option<ResourceType>,
}

impl Function<Run, ()> for Refresh {
    const NAME: &str = "resource.refresh";
    const HELP: &str =
        "Has a minion read its sources again, and returns once this master has the result.";

    async fn run(self, run: Run) -> Result<()> {
        sources::refresh(self.minion, self.r#type, &run.master).await?;
        run.answer(Value::Bool(true)).await
    }
}

/// What a target selects, which is compound unless `tgt_type` says otherwise. Minions are left out
/// unless it asks for them with `T@minion`.
pub(super) async fn resources(
    tgt: Option<String>,
    tgt_type: Option<TargetKind>,
    run: &Run,
) -> Result<Resolved> {
    inquire(tgt, tgt_type, run)?.resolve_records(&run.outlet).await
}

fn inquire(tgt: Option<String>, tgt_type: Option<TargetKind>, run: &Run) -> Result<Inquiry> {
    let spec = TargetSpec::new(
        tgt_type.unwrap_or(TargetKind::Compound),
        tgt.unwrap_or_else(|| "*".into()),
    );
    let mut inquiry = Inquiry::new(&spec, &run.master)?.of_inventory();
    // No entity has the empty id, so only `T@minion` names it.
    if !inquiry.target.names("", &ResourceType::minion()) {
        inquiry = inquiry.and("not T@minion")?;
    }
    Ok(inquiry)
}
