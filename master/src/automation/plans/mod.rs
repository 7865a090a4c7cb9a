//! Plans: how many units an application should have, which have joined, and which is the leader.
//!
//! `state` is the part that lives in the Raft state machine. This file evaluates targets to decide
//! which minions are units.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_matchers::TargetSpec;
use brine_runtime::daemon::blocking;
use brine_wire::minion::plans::{PlanQuery, PlanReply, UnitStatus};
use brine_wire::peer::cluster::MemberList;
use brine_wire::{MinionId, PlanName, ResourceType, Scope};

use crate::cluster::raft::plans::{Plan, PlanCommand, Summary, UnitUpdate, Units};
use crate::cluster::raft::{Proposal, RaftCommand};
use crate::query::fleet::TargetQuery;
use crate::server::Master;

/// A plan's units must fit in one Raft log entry.
const MAX_UNITS: usize = 10_000;

/// How long a query from a newly matching minion waits for the Raft leader to add it as a unit.
const JOIN_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Creates or changes a plan, with the units that match now.
pub(crate) async fn set(
    name: PlanName,
    units: u32,
    target: TargetSpec,
    master: &Master,
) -> Result<()> {
    ensure!(units as usize <= MAX_UNITS, "a plan can have at most {MAX_UNITS} units");
    let joined = |plan: &Plan| plan.joined.clone();
    let known =
        master.raft.read_linearizable(|state| state.plans.get(name.as_str()).map(joined)).await?;
    let update = diff_units(target, &known.unwrap_or_default(), master).await?;
    commit(PlanCommand::Set { name, units, update }, master).await
}

pub(crate) async fn commit(command: PlanCommand, master: &Master) -> Result<()> {
    master.raft.propose(Proposal::Commit(RaftCommand::Plan(command))).await.map(drop)
}

/// Commits any change in each plan's units. A failure in one plan does not block the others.
pub(crate) async fn reconcile(master: &Master) -> Result<()> {
    let mut outcome = Ok(());
    for (name, plan) in master.raft.with_state(|state| state.plans.clone()).iter() {
        let reconcile = async {
            let update = diff_units(plan.target.clone(), &plan.joined, master).await?;
            if update.joining.is_empty() && update.leaving.is_empty() {
                return Ok(());
            }
            commit(PlanCommand::UpdateUnits { name: name.clone(), update }, master).await
        };
        outcome = outcome.and(reconcile.await.with_context(|| format!("plan {name}")));
    }
    outcome
}

/// Answers a minion's plan query. A plan that it is not a unit of is reported as if it did not
/// exist.
pub(crate) async fn handle_query(unit: &MinionId, query: PlanQuery, master: &Master) -> PlanReply {
    let status = status(unit, query, master).await.map_err(|error| format!("{error:#}"));
    let size = |member_list: &MemberList| {
        (member_list.lineage.founding, member_list.members().len() as u32)
    };
    PlanReply {
        standing: status,
        cluster: master.cluster.with_view(|view| view.member_list().map(size)),
    }
}

async fn status(unit: &MinionId, query: PlanQuery, master: &Master) -> Result<UnitStatus> {
    let is_asked = |name: &PlanName| query.name.as_ref().is_none_or(|asked| asked == name.as_str());
    let began = std::time::Instant::now();
    let statuses = loop {
        let plans = master.raft.read_linearizable(|state| state.plans.clone()).await?;
        let (mut statuses, mut is_joining) = (Vec::new(), false);
        for (_, plan) in plans.iter().filter(|(name, _)| is_asked(name)) {
            if plan.joined.contains_key(unit) {
                let Summary { planned, joined, quorum, .. } = plan.summary();
                let is_leader = plan.leader.as_ref() == Some(unit);
                statuses.push(UnitStatus { planned, joined, quorum, is_leader });
            } else if let Ok((matching, undecided)) = evaluate_target(&plan.target, master).await {
                is_joining |= matching.contains(unit) || undecided.contains(unit);
            }
        }
        if !is_joining || began.elapsed() > JOIN_TIMEOUT {
            break statuses;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    };
    match (&statuses[..], &query.name) {
        ([status], _) => Ok(*status),
        ([], Some(name)) => bail!("this minion is not a unit of a plan named {name:?}"),
        ([], None) => bail!("this minion is not a unit of any plan"),
        _ => bail!("this minion is a unit of several plans; name one"),
    }
}

/// Compares the joined units with the minions that match now.
async fn diff_units(target: TargetSpec, joined: &Units, master: &Master) -> Result<UnitUpdate> {
    let version = |unit: &MinionId| {
        master.catalog.version(&Scope { minion: unit.clone(), rtype: ResourceType::minion() })
    };
    // Read the versions before resolving the target, so that the grains it sees are at least as
    // new.
    let has_current_grains: Vec<_> =
        joined.iter().map(|(unit, since)| version(unit) >= *since).collect();
    let (matching, undecided) = evaluate_target(&target, master).await?;
    ensure!(
        matching.len() <= MAX_UNITS,
        "{} minions match, and the limit is {MAX_UNITS}",
        matching.len()
    );
    let accepted = master.keys.accepted();
    let leaving = joined.keys().zip(has_current_grains).filter(|&(unit, has_current_grains)| {
        !accepted.contains(unit)
            || (has_current_grains && !matching.contains(unit) && !undecided.contains(unit))
    });
    let leaving = leaving.map(|(unit, _)| unit.clone()).collect();
    let joining =
        matching.iter().filter(|unit| accepted.contains(*unit) && !joined.contains_key(*unit));
    Ok(UnitUpdate {
        target,
        joining: joining.map(|unit| (unit.clone(), version(unit))).collect(),
        leaving,
    })
}

/// Returns the minions that match, and those whose grains are not known yet.
async fn evaluate_target(
    target: &TargetSpec,
    master: &Master,
) -> Result<(BTreeSet<MinionId>, Vec<MinionId>)> {
    // Pillar is excluded: a pillar push must not move units in and out of a quorum one refresh at a
    // time.
    let query = TargetQuery::new(target, master)?.reject_pillar("a plan")?;
    let resolved = query.and("T@minion")?.resolve_deterministic().await?;
    Ok(blocking(move || {
        let matching = resolved.minions().into_iter().collect();
        (matching, resolved.undecided().to_vec())
    })
    .await)
}
