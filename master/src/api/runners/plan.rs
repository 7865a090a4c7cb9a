//! The `plan.*` runners.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use anyhow::{Context, Result, ensure};
use brine_matchers::{TargetKind, TargetSpec};
use brine_runtime::config::OneOrMany;
use brine_runtime::function::Function;
use brine_wire::PlanName;
use serde::Deserialize;

use super::{Need, Runner, RunnerContext};
use crate::cluster::raft::StateMachine;
use crate::cluster::raft::plans::{PlanCommand, Summary};

pub(super) const RUNNERS: &[Runner] = &[
    Runner::of::<Delete>(Need::Named),
    Runner::of::<List>(Need::Named),
    Runner::of::<Set>(Need::Named),
    Runner::of::<Show>(Need::Named),
];

#[derive(Deserialize)]
struct Set {
    name: PlanName,
    units: NonZeroU32,
    tgt: OneOrMany<String>,
    tgt_type: Option<TargetKind>,
}

impl Function<RunnerContext, ()> for Set {
    const NAME: &str = "plan.set";
    const HELP: &str =
        "Creates or changes a plan. Accepted minions that match the compound target are its units.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let (kind, OneOrMany(tgt)) = (self.tgt_type.unwrap_or(TargetKind::Compound), self.tgt);
        ensure!(tgt.len() == 1 || kind == TargetKind::List, "a list needs tgt_type=list");
        let target = TargetSpec::new(kind, tgt.join(","));
        run.master.planner.set(self.name.clone(), self.units.get(), target).await?;
        run.reply(run.master.raft.with_state(|state| summary(state, &self.name))?).await
    }
}

#[derive(Deserialize)]
struct Show {
    name: PlanName,
}

impl Function<RunnerContext, ()> for Show {
    const NAME: &str = "plan.show";
    const HELP: &str = "Shows how many of a plan's units have joined, and which leads.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        run.reply(run.master.raft.read_linearizable(|state| summary(state, &self.name)).await??)
            .await
    }
}

#[derive(Deserialize)]
struct List {}

impl Function<RunnerContext, ()> for List {
    const NAME: &str = "plan.list";
    const HELP: &str = "Shows every plan, with its target.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let plans = run.master.raft.read_linearizable(|state| state.plans.clone()).await?;
        let listed = plans.iter().map(|(name, plan)| (name, plan.with_target()));
        run.reply(BTreeMap::from_iter(listed)).await
    }
}

#[derive(Deserialize)]
struct Delete {
    name: PlanName,
}

impl Function<RunnerContext, ()> for Delete {
    const NAME: &str = "plan.delete";
    const HELP: &str = "Deletes a plan.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        run.master.raft.read_linearizable(|state| summary(state, &self.name)).await??;
        run.master.planner.commit(PlanCommand::Delete(self.name)).await?;
        run.reply(true).await
    }
}

fn summary(state: &StateMachine, name: &PlanName) -> Result<Summary> {
    let plan = state.plans.get(name.as_str());
    Ok(plan.with_context(|| format!("there is no plan {name:?}; see plan.list"))?.summary())
}
