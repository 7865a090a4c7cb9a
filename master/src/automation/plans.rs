//! Plans: how many units an application should have, which have joined, and which is the leader.
//!
//! The plans themselves are in the Raft state machine. This file evaluates targets to decide which
//! minions are units.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_matchers::TargetSpec;
use brine_runtime::daemon::blocking;
use brine_wire::minion::events::escape_tag_part;
use brine_wire::minion::plans::{PlanQuery, PlanReply, UnitStatus};
use brine_wire::peer::cluster::MemberList;
use brine_wire::value::json;
use brine_wire::{MinionId, PlanName, ResourceType, Scope};

use crate::cluster::membership::{Cluster, SyncDigest};
use crate::cluster::raft::plans::{Plan, PlanChange, PlanCommand, Summary, UnitUpdate, Units};
use crate::cluster::raft::{Proposal, RaftCommand, RaftHandle};
use crate::events::EventLog;
use crate::minions::keys::Keys;
use crate::query::fleet::{Resolver, TargetQuery};

/// A plan's units must fit in one Raft log entry.
const MAX_UNITS: usize = 10_000;

/// How long a query from a newly matching minion waits for the Raft leader to add it as a unit.
const JOIN_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub(crate) struct Planner {
    pub(crate) cluster: Cluster,
    pub(crate) raft: RaftHandle,
    pub(crate) sync_digest: SyncDigest,
    pub(crate) keys: Keys,
    pub(crate) resolver: Resolver,
}

impl Planner {
    /// Creates or changes a plan, with the units that match now.
    pub(crate) async fn set(&self, name: PlanName, units: u32, target: TargetSpec) -> Result<()> {
        ensure!(units as usize <= MAX_UNITS, "a plan can have at most {MAX_UNITS} units");
        let joined = |plan: &Plan| plan.joined.clone();
        let known =
            self.raft.read_linearizable(|state| state.plans.get(name.as_str()).map(joined)).await?;
        let update = self.diff_units(target, &known.unwrap_or_default()).await?;
        self.commit(PlanCommand::Set { name, units, update }).await
    }

    pub(crate) async fn commit(&self, command: PlanCommand) -> Result<()> {
        self.raft.propose(Proposal::Commit(RaftCommand::Plan(command))).await.map(drop)
    }

    /// Commits any change in each plan's units. A failure in one plan does not block the others.
    pub(crate) async fn reconcile(&self) -> Result<()> {
        let mut outcome = Ok(());
        for (name, plan) in self.raft.with_state(|state| state.plans.clone()).iter() {
            let reconcile = async {
                let update = self.diff_units(plan.target.clone(), &plan.joined).await?;
                if update.joining.is_empty() && update.leaving.is_empty() {
                    return Ok(());
                }
                self.commit(PlanCommand::UpdateUnits { name: name.clone(), update }).await
            };
            outcome = outcome.and(reconcile.await.with_context(|| format!("plan {name}")));
        }
        outcome
    }

    /// Answers a minion's plan query. A plan that it is not a unit of is reported as if it did not
    /// exist.
    pub(crate) async fn handle_query(&self, unit: &MinionId, query: PlanQuery) -> PlanReply {
        let status = self.status(unit, query).await.map_err(|error| format!("{error:#}"));
        let size = |member_list: &MemberList| {
            (member_list.incarnation.bootstrap_id, member_list.stores_by_member().len() as u32)
        };
        PlanReply { status, cluster: self.cluster.with_view(|view| view.member_list().map(size)) }
    }

    async fn status(&self, unit: &MinionId, query: PlanQuery) -> Result<UnitStatus> {
        let is_asked =
            |name: &PlanName| query.name.as_ref().is_none_or(|asked| asked == name.as_str());
        let began = std::time::Instant::now();
        let statuses = loop {
            let plans = self.raft.read_linearizable(|state| state.plans.clone()).await?;
            let (mut statuses, mut is_joining) = (Vec::new(), false);
            for (_, plan) in plans.iter().filter(|(name, _)| is_asked(name)) {
                if plan.joined.contains_key(unit) {
                    let Summary { planned, joined, quorum, .. } = plan.summary();
                    let is_leader = plan.leader.as_ref() == Some(unit);
                    statuses.push(UnitStatus { planned, joined, quorum, is_leader });
                } else if let Ok((matching, undecided)) = self.evaluate_target(&plan.target).await {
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
    async fn diff_units(&self, target: TargetSpec, joined: &Units) -> Result<UnitUpdate> {
        let version = |unit: &MinionId| {
            self.sync_digest.version(&Scope { minion: unit.clone(), rtype: ResourceType::minion() })
        };
        // Read the versions before resolving the target, so that the grains it sees are at least as
        // new.
        let has_current_grains: Vec<_> =
            joined.iter().map(|(unit, since)| version(unit) >= *since).collect();
        let (matching, undecided) = self.evaluate_target(&target).await?;
        ensure!(
            matching.len() <= MAX_UNITS,
            "{} minions match, and the limit is {MAX_UNITS}",
            matching.len()
        );
        let accepted = self.keys.accepted();
        let leaving =
            joined.keys().zip(has_current_grains).filter(|&(unit, has_current_grains)| {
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
        &self,
        target: &TargetSpec,
    ) -> Result<(BTreeSet<MinionId>, Vec<MinionId>)> {
        // Pillar is excluded: a pillar push must not move units in and out of a quorum one refresh
        // at a time.
        let query = TargetQuery::new(target, &self.resolver)?.reject_pillar("a plan")?;
        let resolved = query.and("T@minion")?.resolve_deterministic().await?;
        Ok(blocking(move || {
            let matching = resolved.minions().into_iter().collect();
            (matching, resolved.undecided().to_vec())
        })
        .await)
    }
}

pub(crate) fn publish_change(PlanChange(name, summary): PlanChange, events: &EventLog) {
    let mut body = summary.map_or(json!({"deleted": true}), |summary| json!(summary));
    body["name"] = name.as_str().into();
    events.publish(format!("salt/plan/{}/change", escape_tag_part(&name)), body);
}
