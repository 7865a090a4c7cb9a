//! The fleet as a rollout sees it. Its holds are Raft claims, which every release can decode.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, ensure};
use brine_matchers::TargetSpec;
use brine_orchestration::{Fleet, Hold, PlanUnits};
use brine_runtime::clock::Timestamp;
use brine_sls::data;
use brine_wire::minion::jobs::Jid;
use brine_wire::minion::reactions::ReactionKey;
use brine_wire::value::{Value, from_value, text, to_value};
use brine_wire::{InstanceId, MinionId, ResourceType};

use super::RunHost;
use crate::cluster::raft::claims::{Claim, ClaimCommand, HOLD};
use crate::cluster::raft::{Proposal, RaftCommand, StateMachine};
use crate::query::fleet::TargetQuery;

const PING_TIMEOUT: Duration = Duration::from_secs(3);

impl Fleet for RunHost {
    fn grain(
        &self,
        spec: &TargetSpec,
        path: &str,
    ) -> Result<BTreeMap<(ResourceType, String), Value>> {
        let resolver = self.master.resolver.limited_to(&self.master.rights(&self.principal)?);
        let resolved = self.runtime.block_on(Box::pin(async {
            let query = TargetQuery::evaluate(spec, &resolver).await?;
            query.including_hidden().resolve_deterministic().await
        }))?;
        let mut values = BTreeMap::new();
        resolved.for_each_record(|scope, record| {
            if let Some(value) = data::find(&record.grains(&scope.rtype), path, None) {
                values.insert((scope.rtype.clone(), record.id.to_owned()), value.clone());
            }
            Ok(())
        })?;
        Ok(values)
    }

    fn absent(&self, minions: BTreeSet<MinionId>) -> BTreeSet<MinionId> {
        let ping = self.master.connections.ping_minions(Vec::from_iter(minions), PING_TIMEOUT);
        let releases = self.runtime.block_on(Box::pin(ping)).into_iter();
        releases.filter(|(_, release)| release.is_none()).map(|(id, _)| id).collect()
    }

    fn plans(&self) -> Vec<PlanUnits> {
        self.master.raft.with_state(|state| {
            let plans = state.plans.iter().map(|(name, plan)| PlanUnits {
                name: name.to_string(),
                planned: plan.units as usize,
                joined: plan.joined.keys().cloned().collect(),
            });
            plans.collect()
        })
    }

    fn hold(&self, step: &str, hold: &Hold) -> Result<()> {
        let (event, file) = (self.holder(step), text::encode(&to_value(hold)?));
        let mut earlier = self.master.raft.with_state(holds);
        earlier.retain(|(_, claim)| claim.event == event);
        if matches!(&earlier[..], [(_, claim)] if claim.file == file) {
            return Ok(());
        }
        if *hold != Hold::default() {
            let now = Timestamp::now().0;
            let key = ReactionKey::first_at(Duration::from_micros(now))
                .derive(brine_wire::random::<16>());
            let (member, store) = self.master.cluster.with_view(|it| (it.member.clone(), it.store));
            let (instance, function) = (InstanceId::new(now), HOLD.to_owned());
            let claim = Claim { member, store, instance, file, function, event };
            self.commit(ClaimCommand::Claim(vec![(key, claim)]))?;
            let is_held = self.master.raft.with_state(|it| it.claims.head.open.contains_key(&key));
            ensure!(is_held, "this master's clock is too far behind to reserve a plan's units");
        }
        earlier.into_iter().try_for_each(|(key, _)| self.commit(ClaimCommand::Finish(key)))
    }

    fn other_holds(&self, step: &str) -> Result<Vec<Hold>> {
        let (own, mut others) = (self.holder(step), Vec::new());
        let all = self.runtime.block_on(Box::pin(self.master.raft.read_linearizable(holds)))?;
        for (key, claim) in all.into_iter().filter(|(_, claim)| claim.event != own) {
            let jid = claim.event.split(' ').next().unwrap_or_default().parse::<Jid>();
            let is_active = self.master.runs.is_active(jid.map_err(anyhow::Error::msg)?);
            if self.runtime.block_on(Box::pin(is_active))? {
                others.push(from_value(text::decode(&claim.file)?)?);
            } else {
                self.commit(ClaimCommand::Finish(key))?;
            }
        }
        Ok(others)
    }
}

impl RunHost {
    fn holder(&self, step: &str) -> String {
        format!("{} {step}", self.jid)
    }

    fn commit(&self, command: ClaimCommand) -> Result<()> {
        let proposal = self.master.raft.propose(Proposal::Commit(RaftCommand::Claim(command)));
        self.runtime.block_on(Box::pin(proposal)).map(drop)
    }
}

fn holds(state: &StateMachine) -> Vec<(ReactionKey, Claim)> {
    let holds = state.claims.head.open.iter().filter(|(_, claim)| claim.function == HOLD);
    holds.map(|(key, claim)| (*key, claim.clone())).collect()
}
