//! The `pillar.*` runners.

use anyhow::{Result, bail};
use brine_access::Denied;
use brine_runtime::arguments::Keywords;
use brine_runtime::daemon::blocking;
use brine_runtime::function::Function;
use brine_sls::pillar::{self, Subject};
use brine_wire::value::{Value, json};
use brine_wire::{Call, MinionId, ResourceType};
use serde::Deserialize;

use super::{Need, Runner, RunnerContext};

pub(super) const RUNNERS: &[Runner] = &[Runner::of::<ShowPillar>(Need::Granted)];

#[derive(Deserialize)]
struct ShowPillar {
    minion: Option<MinionId>,
    pillarenv: Option<String>,
    unmask: Option<bool>,
    kwargs: Keywords,
}

impl Function<RunnerContext, ()> for ShowPillar {
    const NAME: &str = "pillar.show_pillar";
    const HELP: &str = "Compiles a minion's pillar from the grains that it has registered. Other \
        NAME=VALUE arguments set grains, and unmask=False hides the values.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        self.check_rights(&run).await?;
        let (resolver, minion) = (run.master.resolver.clone(), self.minion.clone());
        let known =
            blocking(move || minion.map(|id| resolver.find(&ResourceType::minion(), id.as_str())));
        let known = known.await.transpose()?.and_then(|mut found| found.pop());
        if let (Some(minion), None) = (&self.minion, &known) {
            run.sink
                .warn(format!("the grains of {minion} are not known, so it has none here"))
                .await?;
        }
        let mut grains = known.map(|(_, grains)| grains).unwrap_or_default();
        grains.extend(self.kwargs.0.into_iter().map(|(name, argument)| (name, argument.value)));
        let id = self.minion.map_or_else(|| "*".parse(), Ok)?;
        let mut values =
            match run.master.pillars.show(Subject::minion(id, grains, self.pillarenv)).await {
                Ok(pillar) => Value::from(pillar.into_values()),
                Err(error) => {
                    run.reply(json!({"_errors": [error.to_string()]})).await?;
                    bail!("the pillar does not compile");
                }
            };
        if self.unmask == Some(false) {
            pillar::mask(&mut values);
        }
        run.reply(values).await
    }
}

impl ShowPillar {
    /// The caller must be able to get the same from the minion. A made-up id or made-up grains could
    /// select the pillar of any host.
    async fn check_rights(&self, run: &RunnerContext) -> Result<()> {
        let mut call = Call { function: "pillar.items".into(), ..Call::default() };
        if let Some(environment) = &self.pillarenv {
            call.kwargs.push(("pillarenv".into(), Value::from(environment.as_str()).into()));
        }
        let hosts = run.rights.hosts_for(&call);
        if run.rights.is_full() || hosts.is_all() {
            return Ok(());
        }
        let (Some(minion), true) = (&self.minion, self.kwargs.0.is_empty()) else {
            bail!(Denied(
                "without a minion, or with other grains, this needs a rule for pillar.items on all hosts"
                    .into()
            ));
        };
        let readable = run.master.resolver.hosts_among(&hosts).await?;
        if !readable.contains(minion) || !run.master.keys.accepted().contains(minion) {
            bail!(Denied("no rule admits pillar.items on an accepted minion of that id".into()));
        }
        Ok(())
    }
}
