//! `plan.*`: the planned and actual size of this minion's application. These functions fail rather
//! than guess.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use brine_wire::minion::plans::{PlanQuery, PlanReply, UnitStatus};

use crate::client::{MasterSession, NO_MASTER, with_timeout};
use crate::exec::{CallContext, functions};

/// A master may have to wait for an election, and then for this unit to join.
const QUERY_TIMEOUT: Duration = Duration::from_secs(15);

functions! {
    /// The planned number of units. `name` is optional if this minion is in only one plan.
    async "plan.planned_units"(ctx, name: Option<String>) {
        ask(name, &ctx, |status| status.planned).await
    }

    /// How many units have joined the plan. `name` is optional if this minion is in only one plan.
    async "plan.joined_units"(ctx, name: Option<String>) {
        ask(name, &ctx, |status| status.joined).await
    }

    /// Whether more than half of the units have joined. `name` is optional if this minion is in
    /// only one plan.
    async "plan.has_quorum"(ctx, name: Option<String>) {
        ask(name, &ctx, |status| status.quorum).await
    }

    /// Whether this unit is the plan's leader. `name` is optional if this minion is in only one
    /// plan.
    async "plan.is_leader"(ctx, name: Option<String>) {
        ask(name, &ctx, |status| status.is_leader).await
    }
}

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
    let outcomes = ctx.client().request_every_address(ask).await?.join_all().await;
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
            Ok(PlanReply { status: reported, cluster: None }) => statuses.push(reported),
            Ok(PlanReply { status: reported, cluster: Some((cluster, size)) }) => {
                let (unanswered, status) =
                    clusters.entry(cluster).or_insert((size, reported.clone()));
                *unanswered = unanswered.saturating_sub(1);
                *status = status.clone().or(reported);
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
    let first = answers.next().ok_or_else(|| anyhow!(NO_MASTER))?;
    match answers.find(|other| *other != first) {
        Some(other) => bail!("the masters disagree: one says {first}, and another {other}"),
        None => Ok(first),
    }
}
