//! `plan.*`: the planned and actual size of this minion's application. These functions fail rather
//! than guess.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use brine_runtime::function::Function;
use brine_wire::minion::plans::{PlanQuery, PlanReply, UnitStatus};
use serde::Deserialize;

use super::request::{MasterSession, with_timeout};
use super::{CallContext, HostFunction, Return};

pub(super) const FUNCTIONS: &[HostFunction] = &[
    HostFunction::of::<HasQuorum>(),
    HostFunction::of::<IsLeader>(),
    HostFunction::of::<JoinedUnits>(),
    HostFunction::of::<PlannedUnits>(),
];

/// A master may have to wait for an election, and then for this unit to join.
const QUERY_TIMEOUT: Duration = Duration::from_secs(15);

macro_rules! question {
    ($type:ident, $name:literal, $field:ident, $help:literal) => {
        #[derive(Deserialize)]
        struct $type {
            name: Option<String>,
        }

        impl Function<CallContext, Return> for $type {
            const NAME: &str = $name;
            const HELP: &str = concat!($help, " A unit of only one plan may leave out its name.");

            async fn run(self, ctx: CallContext) -> Result<Return> {
                Ok(Return::ok(ask(self.name, &ctx, |standing| standing.$field).await?))
            }
        }
    };
}

question!(PlannedUnits, "plan.planned_units", planned, "How many units the plan is meant to have.");
question!(JoinedUnits, "plan.joined_units", joined, "How many units have joined the plan.");
question!(HasQuorum, "plan.has_quorum", quorum, "Whether more than half of the units have joined.");
question!(IsLeader, "plan.is_leader", is_leader, "Whether this is the one unit that leads.");

async fn ask<T: PartialEq + std::fmt::Display>(
    name: Option<String>,
    ctx: &CallContext,
    pick: fn(UnitStatus) -> T,
) -> Result<T> {
    ensure!(!ctx.is_local(), "only a master knows the plans, and --local uses none");
    let ask = move |session: MasterSession| {
        let query = PlanQuery { name: name.clone() };
        async move { with_timeout(QUERY_TIMEOUT, session.sender.call(query)).await }
    };
    let outcomes = ctx.request_every_address(ask).await?.join_all().await;
    reconcile(outcomes.into_iter().map(|reply| reply.outcome).collect(), pick)
}

/// Combines the masters' replies. Every independent master must reply, and all must agree. One
/// member's reply counts for its whole cluster. An address that failed is assumed to be another
/// member, as long as the cluster has members that did not reply.
fn reconcile<T: PartialEq + std::fmt::Display>(
    replies: Vec<Result<PlanReply>>,
    pick: fn(UnitStatus) -> T,
) -> Result<T> {
    let (mut statuses, mut clusters, mut failures) = (Vec::new(), BTreeMap::new(), Vec::new());
    for reply in replies {
        match reply {
            Err(why) => failures.push(why),
            Ok(PlanReply { standing, cluster: None }) => statuses.push(standing),
            Ok(PlanReply { standing, cluster: Some((cluster, size)) }) => {
                let (unanswered, status) =
                    clusters.entry(cluster).or_insert((size, standing.clone()));
                *unanswered = unanswered.saturating_sub(1);
                *status = status.clone().or(standing);
            }
        }
    }
    let unanswered: u32 = clusters.values().map(|(unanswered, _)| unanswered).sum();
    if let Some(why) = failures.into_iter().nth(unanswered as usize) {
        return Err(why.context("the plan cannot be known"));
    }
    statuses.extend(clusters.into_values().map(|(_, status)| status));
    if let Some(Err(why)) = statuses.iter().find(|status| status.is_err()) {
        ensure!(statuses.iter().all(Result::is_err), "the masters disagree; one says: {why}");
        bail!("{why}");
    }
    let mut answers = statuses.into_iter().flatten().map(pick);
    let first = answers.next().ok_or_else(|| anyhow!(super::request::NO_MASTER))?;
    match answers.find(|other| *other != first) {
        Some(other) => bail!("the masters disagree: one says {first}, and another {other}"),
        None => Ok(first),
    }
}
