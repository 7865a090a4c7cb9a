//! The `resource.*` runners, except `resource.list`.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use brine_access::Denied;
use brine_matchers::{TargetKind, TargetSpec};
use brine_runtime::daemon::blocking;
use brine_runtime::function::Function;
use brine_wire::value::{Value, json};
use brine_wire::{MinionId, ResourceType};
use serde::{Deserialize, Serialize};

use super::listing::List;
use super::{MapWriter, Need, Runner, RunnerContext};
use crate::api::Master;
use crate::api::typed::resources::{find, query};
use crate::inventory::registry::ScopeStatus;
use crate::minions::sources;
use crate::query::fleet::{ScopeConflicts, TargetQuery};
use crate::query::targeting::{Conflict, Resolved};

pub(super) const RUNNERS: &[Runner] = &[
    Runner::of::<Conflicts>(Need::Granted),
    Runner::of::<Count>(Need::Granted),
    Runner::of::<List>(Need::Granted),
    Runner::of::<ListGrains>(Need::Granted),
    Runner::of::<Refresh>(Need::Granted),
    Runner::of::<ShowGrains>(Need::Granted),
    Runner::of::<Status>(Need::Granted),
];

#[derive(Deserialize)]
struct Count {
    tgt: Option<String>,
    tgt_type: Option<TargetKind>,
    by: Option<String>,
}

impl Function<RunnerContext, ()> for Count {
    const NAME: &str = "resource.count";
    const HELP: &str =
        "Counts the resources that a target selects, by type or by the values of a grain.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let query = build_query(self.tgt, self.tgt_type, &run).await?;
        let Some(grain) = self.by else {
            return run.reply(query.count(&run.sink).await?).await;
        };
        let resolved = query.resolve_records(&run.sink).await?;
        let (counts, grain) = blocking(move || (resolved.count_by_grain(&grain), grain)).await;
        let counts = counts?;
        if counts.missing > 0 {
            run.sink
                .warn(format!("{} have no value for {grain}, and are not counted", counts.missing))
                .await?;
        }
        run.reply_with_map(|entries| {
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

impl Function<RunnerContext, ()> for ShowGrains {
    const NAME: &str = "resource.show_grains";
    const HELP: &str = "Shows one resource's grains, or None if there is no such resource.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        run.reach().await?;
        let claim = find(self.r#type, self.id, self.minion, &run.master.resolver).await?;
        run.reply(claim.map(|(_, grains)| grains)).await
    }
}

#[derive(Deserialize)]
struct ListGrains {}

impl Function<RunnerContext, ()> for ListGrains {
    const NAME: &str = "resource.list_grains";
    const HELP: &str = "Shows the names of every resource's grains.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let resolved = resources(None, None, &run).await?;
        let summarise = move |entries: &mut MapWriter| {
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
        run.reply_with_map(summarise).await
    }
}

#[derive(Deserialize)]
struct Conflicts {}

impl Function<RunnerContext, ()> for Conflicts {
    const NAME: &str = "resource.conflicts";
    const HELP: &str = "Lists each type:id that several minions claim, with those minions.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        run.reach().await?;
        let resolved = build_query(None, None, &run).await?.resolve_conflicts().await?;
        let list = move |entries: &mut MapWriter| {
            resolved.conflicts().try_for_each(|conflict| {
                let Conflict { rtype, id, claimants } = conflict?;
                entries.add(format!("{rtype}:{id}"), json!(claimants))
            })
        };
        run.reply_with_map(list).await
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

impl Function<RunnerContext, ()> for Status {
    const NAME: &str = "resource.status";
    const HELP: &str = "Shows, for each minion and type: the generation, the count, the age in seconds, any \
        registration that is under way, why the last one failed, and its conflicts.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let mut minions = BTreeMap::<_, BTreeMap<_, _>>::new();
        let (failures, unreachable) =
            sources::remote_failures(self.minion.as_ref(), &run.master.cluster).await;
        if !unreachable.is_empty() {
            run.sink.warn(format!("errors known only to {unreachable} are not shown")).await?;
        }
        let mut scopes = BTreeMap::from_iter(run.master.registry.status().await);
        for (scope, failure) in failures {
            let is_connected_here = run.master.connections.sender(&scope.minion).is_some();
            let shown = &mut scopes.entry(scope).or_default().last_error;
            if shown.is_none() || (failure.is_connected && !is_connected_here) {
                *shown = Some(failure.error);
            }
        }
        let (report, reach) = (run.master.conflicts.report().await, run.reach().await?);
        // An error could quote any of a scope's records.
        scopes.retain(|scope, _| reach.has_all_of(scope));
        for (scope, status) in scopes {
            let is_wanted = self.minion.as_ref().is_none_or(|minion| *minion == scope.minion);
            // A minion's own grains are not a resource, so show that scope only if it has an error.
            if is_wanted && (!scope.rtype.is_minion() || status.last_error.is_some()) {
                let conflicts = report.scopes.get(&scope).filter(|_| reach.is_all());
                let entry = StatusEntry { status, conflicts };
                minions.entry(scope.minion).or_default().insert(scope.rtype, entry);
            }
        }
        run.reply(minions).await
    }
}

#[derive(Deserialize)]
struct Refresh {
    minion: MinionId,
    r#type: Option<ResourceType>,
}

impl Function<RunnerContext, ()> for Refresh {
    const NAME: &str = "resource.refresh";
    const HELP: &str =
        "Makes a minion reread its sources, and returns once this master has the result.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        if !run.reach().await?.contains(&self.minion) {
            bail!(Denied("no rule admits a function on that minion".into()));
        }
        let Master { keys, connections, cluster, sync_digest, .. } = &run.master;
        sources::refresh(self.minion, self.r#type, keys, connections, cluster, sync_digest).await?;
        run.reply(Value::Bool(true)).await
    }
}

/// Resolves a target, which is compound unless `tgt_type` says otherwise. Minions are excluded
/// unless it names them with `T@minion`, or is a query.
pub(super) async fn resources(
    tgt: Option<String>,
    tgt_type: Option<TargetKind>,
    run: &RunnerContext,
) -> Result<Resolved> {
    build_query(tgt, tgt_type, run).await?.resolve_records(&run.sink).await
}

async fn build_query(
    tgt: Option<String>,
    tgt_type: Option<TargetKind>,
    run: &RunnerContext,
) -> Result<TargetQuery> {
    let spec = TargetSpec::new(
        tgt_type.unwrap_or(TargetKind::Compound),
        tgt.unwrap_or_else(|| "*".into()),
    );
    query(&spec, &run.master.resolver).await
}
