//! `plan.*`: how many units this minion's application is meant to have. They fail rather than guess.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use brine_common::function::Function;
use brine_wire::plans::{PlanQuery, PlanReply, UnitStanding};
use serde::Deserialize;

use super::reach::{Way, within};
use super::{Host, HostFunction, Return};

pub(super) const FUNCTIONS: &[HostFunction] = &[
    HostFunction::of::<HasQuorum>(),
    HostFunction::of::<IsLeader>(),
    HostFunction::of::<JoinedUnits>(),
    HostFunction::of::<PlannedUnits>(),
];

/// A master may have to sit out an election, and then wait for this unit to be joined.
const PATIENCE: Duration = Duration::from_secs(15);

macro_rules! question {
    ($type:ident, $name:literal, $field:ident, $help:literal) => {
        #[derive(Deserialize)]
        struct $type {
            name: Option<String>,
        }

        impl Function<Host, Return> for $type {
            const NAME: &str = $name;
            const HELP: &str = concat!($help, " A unit of only one plan may leave out its name.");

            async fn run(self, host: Host) -> Result<Return> {
                Ok(Return::ok(ask(self.name, &host, |standing| standing.$field).await?))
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
    host: &Host,
    pick: fn(UnitStanding) -> T,
) -> Result<T> {
    ensure!(!host.is_local(), "only a master knows the plans, and --local uses none");
    let ask = move |way: Way| {
        let query = PlanQuery { name: name.clone() };
        async move { within(PATIENCE, way.sender.call(query)).await }
    };
    let visits = host.visit_every_address(ask).await?.join_all().await;
    agree(visits.into_iter().map(|visit| visit.outcome).collect(), pick)
}

/// Every independent master must answer, and all alike. Any one member speaks for its cluster, and
/// an address that is silent is taken for another of its members while any is unaccounted for.
fn agree<T: PartialEq + std::fmt::Display>(
    replies: Vec<Result<PlanReply>>,
    pick: fn(UnitStanding) -> T,
) -> Result<T> {
    let (mut voices, mut clusters, mut silent) = (Vec::new(), BTreeMap::new(), Vec::new());
    for reply in replies {
        match reply {
            Err(why) => silent.push(why),
            Ok(PlanReply { standing, cluster: None }) => voices.push(standing),
            Ok(PlanReply { standing, cluster: Some((cluster, size)) }) => {
                let (unheard, voice) = clusters.entry(cluster).or_insert((size, standing.clone()));
                *unheard = unheard.saturating_sub(1);
                *voice = voice.clone().or(standing);
            }
        }
    }
    let unheard: u32 = clusters.values().map(|(unheard, _)| unheard).sum();
    if let Some(why) = silent.into_iter().nth(unheard as usize) {
        return Err(why.context("the plan cannot be known"));
    }
    voices.extend(clusters.into_values().map(|(_, voice)| voice));
    if let Some(Err(why)) = voices.iter().find(|voice| voice.is_err()) {
        ensure!(voices.iter().all(Result::is_err), "the masters disagree; one says: {why}");
        bail!("{why}");
    }
    let mut answers = voices.into_iter().flatten().map(pick);
    let first = answers.next().ok_or_else(|| anyhow!(super::reach::NO_MASTER))?;
    match answers.find(|other| *other != first) {
        Some(other) => bail!("the masters disagree: one says {first}, and another {other}"),
        None => Ok(first),
    }
}
