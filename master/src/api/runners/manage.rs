//! The `manage.*` and `cache.grains` runners, which report on minions.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use brine_matchers::{TargetKind, TargetSpec};
use brine_runtime::RELEASE;
use brine_runtime::config::Seconds;
use brine_runtime::function::Function;
use brine_wire::MinionId;
use brine_wire::value::{Value, json};
use serde::Deserialize;

use super::{MapWriter, Runner, RunnerContext};
use crate::query::fleet::TargetQuery;
use crate::query::targeting::Resolved;

pub(super) const RUNNERS: &[Runner] = &[
    Runner::of::<Grains>(),
    Runner::of::<Down>(),
    Runner::of::<Status>(),
    Runner::of::<Up>(),
    Runner::of::<Versions>(),
];

const PING_TIMEOUT: Duration = Duration::from_secs(5);

/// Declares a runner that pings the selected minions. `$answer` builds the reply from each minion's
/// version, which is `None` if it is down.
macro_rules! roll_call {
    ($runner:ident, $name:literal, $help:literal, $answer:expr) => {
        #[derive(Deserialize)]
        struct $runner {
            tgt: Option<String>,
            tgt_type: Option<TargetKind>,
            timeout: Option<Seconds>,
        }

        impl Function<RunnerContext, ()> for $runner {
            const NAME: &str = $name;
            const HELP: &str = $help;

            async fn run(self, run: RunnerContext) -> Result<()> {
                let limit = self.timeout.map_or(PING_TIMEOUT, |Seconds(limit)| limit);
                let roll =
                    ping_minions(minions(self.tgt, self.tgt_type, &run).await?, limit, &run).await;
                run.reply($answer(&roll)).await
            }
        }
    };
}

roll_call!(Up, "manage.up", "Lists the minions that answer.", |roll| filter_by_up(roll, true));
roll_call!(Down, "manage.down", "Lists the accepted minions that do not answer.", |roll| {
    filter_by_up(roll, false)
});
roll_call!(
    Status,
    "manage.status",
    "Lists the minions that are up and those that are down.",
    |roll| { json!({"up": filter_by_up(roll, true), "down": filter_by_up(roll, false)}) }
);
roll_call!(
    Versions,
    "manage.versions",
    "Compares each minion's release with the master's.",
    versions
);

#[derive(Deserialize)]
struct Grains {
    tgt: Option<String>,
    tgt_type: Option<TargetKind>,
}

impl Function<RunnerContext, ()> for Grains {
    const NAME: &str = "cache.grains";
    const HELP: &str = "Shows the grains that the master has for each minion, without asking it.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let minions = minions(self.tgt, self.tgt_type, &run).await?;
        let list = move |entries: &mut MapWriter| {
            minions.for_each_record(|scope, record| {
                entries.add(record.id.to_owned(), record.grains(&scope.rtype).into())
            })
        };
        run.reply_with_map(list).await
    }
}

type PingResults = BTreeMap<MinionId, Option<String>>;

async fn minions(
    tgt: Option<String>,
    tgt_type: Option<TargetKind>,
    run: &RunnerContext,
) -> Result<Resolved> {
    let spec =
        TargetSpec::new(tgt_type.unwrap_or(TargetKind::Glob), tgt.unwrap_or_else(|| "*".into()));
    TargetQuery::new(&spec, &run.master)?.and("T@minion")?.resolve(&run.sink).await
}

async fn ping_minions(minions: Resolved, limit: Duration, run: &RunnerContext) -> PingResults {
    run.master.connections.ping_minions(minions.minions(), limit).await
}

fn filter_by_up(roll: &PingResults, up: bool) -> Vec<&MinionId> {
    roll.iter().filter(|(_, release)| release.is_some() == up).map(|(id, _)| id).collect()
}

fn versions(roll: &PingResults) -> Value {
    let numbers = |release: &str| {
        Vec::from_iter(release.split('.').map_while(|part| part.parse::<u64>().ok()))
    };
    let mut groups = json!({"Master": RELEASE});
    for (id, release) in roll {
        let group = match release.as_deref().map(|release| numbers(release).cmp(&numbers(RELEASE)))
        {
            None => "Minion offline",
            Some(Ordering::Less) => "Minion requires update",
            Some(Ordering::Equal) => "Up to date",
            Some(Ordering::Greater) => "Minion newer than master",
        };
        groups[group][id.as_str()] = release.as_deref().map_or(false.into(), Value::from);
    }
    groups
}
