//! `manage.*` and `cache.grains`: questions about the minions themselves.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use brine_common::RELEASE;
use brine_common::config::Seconds;
use brine_common::function::Function;
use brine_common::target::{TargetKind, TargetSpec};
use brine_wire::MinionId;
use brine_wire::value::{Value, json};
use serde::Deserialize;

use super::{Entries, Run, Runner};
use crate::inquiry::Inquiry;
use crate::targeting::Resolved;

pub(super) const RUNNERS: &[Runner] = &[
    Runner::of::<Grains>(),
    Runner::of::<Down>(),
    Runner::of::<Status>(),
    Runner::of::<Up>(),
    Runner::of::<Versions>(),
];

const PROBE_LIMIT: Duration = Duration::from_secs(5);

/// Declares a runner that asks each selected minion whether it is there, and makes its answer of
/// each one's release, which is absent for those that are down.
macro_rules! roll_call {
    ($runner:ident, $name:literal, $help:literal, $answer:expr) => {
        #[derive(Deserialize)]
        struct $runner {
            tgt: Option<String>,
            tgt_type: Option<TargetKind>,
            timeout: Option<Seconds>,
        }

        impl Function<Run, ()> for $runner {
            const NAME: &str = $name;
            const HELP: &str = $help;

            async fn run(self, run: Run) -> Result<()> {
                let limit = self.timeout.map_or(PROBE_LIMIT, |Seconds(limit)| limit);
                let roll =
                    call_roll(minions(self.tgt, self.tgt_type, &run).await?, limit, &run).await;
                run.answer($answer(&roll)).await
            }
        }
    };
}

roll_call!(Up, "manage.up", "Lists the minions that answer.", |roll| those(roll, true));
roll_call!(Down, "manage.down", "Lists the accepted minions that do not answer.", |roll| those(
    roll, false
));
roll_call!(
    Status,
    "manage.status",
    "Lists the minions that are up and those that are down.",
    |roll| { json!({"up": those(roll, true), "down": those(roll, false)}) }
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

impl Function<Run, ()> for Grains {
    const NAME: &str = "cache.grains";
    const HELP: &str = "Shows the grains that the master has for each minion, without asking it.";

    async fn run(self, run: Run) -> Result<()> {
        let minions = minions(self.tgt, self.tgt_type, &run).await?;
        let list = move |entries: &mut Entries| {
            minions.for_each_record(|scope, record| {
                entries.add(record.id.to_owned(), record.grains(&scope.rtype).into())
            })
        };
        run.answer_entries(list).await
    }
}

type Roll = BTreeMap<MinionId, Option<String>>;

async fn minions(tgt: Option<String>, tgt_type: Option<TargetKind>, run: &Run) -> Result<Resolved> {
    let spec =
        TargetSpec::new(tgt_type.unwrap_or(TargetKind::Glob), tgt.unwrap_or_else(|| "*".into()));
    Inquiry::new(&spec, &run.master)?.and("T@minion")?.resolve(&run.outlet).await
}

async fn call_roll(minions: Resolved, limit: Duration, run: &Run) -> Roll {
    run.master.roster.call_roll(minions.minions(), limit).await
}

fn those(roll: &Roll, up: bool) -> Vec<&MinionId> {
    roll.iter().filter(|(_, release)| release.is_some() == up).map(|(id, _)| id).collect()
}

fn versions(roll: &Roll) -> Value {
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
