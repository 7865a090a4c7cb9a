//! The `mine.get` runner.

use anyhow::Result;
use brine_matchers::{TargetKind, TargetSpec};
use brine_runtime::config::OneOrMany;
use brine_runtime::function::Function;
use brine_runtime::yaml;
use brine_wire::minion::mine::{MineQuery, MineTarget};
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::{Need, Runner, RunnerContext};
use crate::jobs::parse_return;
use crate::query::fleet::TargetQuery;

pub(super) const RUNNERS: &[Runner] = &[Runner::of::<Get>(Need::Granted)];

#[derive(Deserialize)]
struct Get {
    tgt: OneOrMany<String>,
    fun: Value,
    #[serde(default)]
    tgt_type: TargetKind,
}

impl Function<RunnerContext, ()> for Get {
    const NAME: &str = "mine.get";
    const HELP: &str = "Shows the mine entry `fun` of each minion that the target selects, unless \
        it has an allow_tgt. Several names give a map of such results.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let Self { tgt: OneOrMany(tgt), fun, tgt_type } = self;
        anyhow::ensure!(
            tgt.len() == 1 || tgt_type == TargetKind::List,
            "a list needs tgt_type=list"
        );
        let OneOrMany::<String>(words) = yaml::convert(&fun)?;
        let names = Vec::from_iter(words.iter().flat_map(|it| it.split(',')).map(str::to_owned));
        let mut by_name = (fun.is_array() || names.len() > 1).then(|| Value::from(Map::new()));
        let target = match tgt_type {
            TargetKind::Query => minions_of_query(tgt.concat(), &run).await?,
            _ => MineTarget { tgt: tgt.join(","), tgt_type: tgt_type.to_string() },
        };
        let mut query = MineQuery { target, names, from: None };
        run.reach().await?;
        loop {
            let page =
                run.master.mine.read_unrestricted(query.clone(), &run.master.resolver).await?;
            let mut by_minion = Vec::new();
            for (minion, entries) in page.minions {
                for (name, json) in entries {
                    let value = parse_return(json.as_bytes());
                    match &mut by_name {
                        Some(all) => all[name.as_str()][minion.as_str()] = value,
                        None => by_minion.push((minion.to_string(), value)),
                    }
                }
            }
            if by_name.is_none() {
                run.reply_with_map(|entries| {
                    by_minion.into_iter().try_for_each(|(minion, value)| entries.add(minion, value))
                })
                .await?;
            }
            match (page.next, &by_name) {
                (None, Some(all)) => return run.reply(all).await,
                (None, None) => return Ok(()),
                (next, _) => query.from = next,
            }
        }
    }
}

/// The mine also answers minions, so it runs no SQL. It gets the query's minions as a list.
async fn minions_of_query(statement: String, run: &RunnerContext) -> Result<MineTarget> {
    let spec = TargetSpec::new(TargetKind::Query, statement);
    let query = TargetQuery::evaluate(&spec, &run.master.resolver).await?;
    let minions = query.and("T@minion")?.resolve_records(&run.sink).await?.minions();
    let ids = Vec::from_iter(minions.iter().map(|minion| minion.as_str()));
    anyhow::ensure!(ids.iter().all(|id| !id.contains(',')), "a selected id has a comma");
    Ok(MineTarget { tgt: ids.join(","), tgt_type: TargetKind::List.to_string() })
}
