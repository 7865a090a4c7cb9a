//! The `reactor.*` runners.

use anyhow::{Result, ensure};
use brine_runtime::daemon::blocking;
use brine_runtime::function::Function;
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use super::{Need, Runner, RunnerContext};
use crate::automation::reactor::{Reaction, ReactionKind};
use crate::query::fleet::TargetQuery;

pub(super) const RUNNERS: &[Runner] =
    &[Runner::of::<List>(Need::Named), Runner::of::<Test>(Need::Named)];

const MAX_LISTED_TARGETS: usize = 20;

#[derive(Deserialize)]
struct List {}

impl Function<RunnerContext, ()> for List {
    const NAME: &str = "reactor.list";
    const HELP: &str = "Shows the reactor's rules, each with its counts and its last error.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let rules = run.master.reactor.rules();
        run.reply(Vec::from_iter(rules.all.iter().map(|rule| rule.summary()))).await
    }
}

#[derive(Deserialize)]
struct Test {
    tag: String,
    #[serde(default)]
    data: Map,
}

impl Function<RunnerContext, ()> for Test {
    const NAME: &str = "reactor.test";
    const HELP: &str = "Shows what an event would trigger, and runs nothing. data is its whole \
        body, as state.event prints it.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let (rules, data) = (run.master.reactor.rules(), Value::from(self.data));
        let (matching, mut rows, mut errors) = (rules.applying(&self.tag, &data), Vec::new(), 0);
        if matching.is_empty() {
            run.sink.warn("no rule matches this tag".into()).await?;
        }
        for rule in matching {
            for reaction in rule.reactions(&self.tag, &data, &run.master.files, super::exists).await
            {
                let mut row = json!({"file": rule.file});
                if let Err(error) = async { describe(reaction?, &mut row, &run).await }.await {
                    row["error"] = format!("{error:#}").into();
                    errors += 1;
                }
                rows.push(row);
            }
        }
        run.reply(rows).await?;
        ensure!(errors == 0, "{errors} of these would fail");
        Ok(())
    }
}

async fn describe(reaction: Reaction, row: &mut Value, run: &RunnerContext) -> Result<()> {
    row["fun"] = reaction.function().into();
    let Reaction { id, kind, call, .. } = reaction;
    row["id"] = id.into();
    row["arg"] = call.args.into_iter().map(|argument| argument.value).collect();
    row["kwarg"] = call.kwargs.into_iter().map(|(name, argument)| (name, argument.value)).collect();
    let (ReactionKind::Local(target) | ReactionKind::Batch(target, _)) = kind else {
        return Ok(());
    };
    row["tgt"] = target.text.as_str().into();
    row["tgt_type"] = target.kind.to_string().into();
    let query = TargetQuery::evaluate(&target, &run.master.resolver).await?;
    let resolved = query.resolve(&run.sink).await?;
    row["matches"] = resolved.len().into();
    let name = move || {
        resolved.iter().take(MAX_LISTED_TARGETS).map(|it| Ok(it?.label().into_owned())).collect()
    };
    row["targets"] = blocking::<Result<Value>>(name).await?;
    Ok(())
}
