//! The `grains` states, which set grains in the grains file.

use anyhow::{Result, bail};
use brine_runtime::config::OneOrMany;
use brine_sls::data::find;
use brine_states::{Outcome, State};
use brine_wire::value::{Value, json};
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(ListPresent, Present);

#[derive(Deserialize)]
struct Present {
    name: String,
    #[serde(default)]
    value: Value,
    delimiter: Option<String>,
    #[serde(default)]
    force: bool,
}

impl State<BlockingContext> for Present {
    const NAME: &str = "grains.present";
    const HELP: &str =
        "Sets a grain, or a nested key such as `a:b`. Replacing a list or a map needs `force`.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Self { name, value, delimiter, force } = self;
        match find(&context.grains()?, &name, delimiter.as_deref()) {
            Some(old) if *old == value => Ok(Outcome::unchanged("Grain is already set")),
            Some(_) if context.test => Ok(Outcome::would_change(
                format!("Grain {name} is set to be changed"),
                json!({"changed": {(&name): value}}),
            )),
            None if context.test => Ok(Outcome::would_change(
                format!("Grain {name} is set to be added"),
                json!({"new": name}),
            )),
            _ => {
                let options =
                    [("force".into(), force.into()), ("delimiter".into(), delimiter.into())];
                let mut answer =
                    context.host.call_with("grains.set", [name.clone().into(), value], options)?;
                Ok(Outcome::changed(format!("Set grain {name}"), answer.value["changes"].take()))
            }
        }
    }
}

#[derive(Deserialize)]
struct ListPresent {
    name: String,
    value: OneOrMany<Value>,
    delimiter: Option<String>,
}

impl State<BlockingContext> for ListPresent {
    const NAME: &str = "grains.list_present";
    const HELP: &str = "Adds values to a grain that is a list, unless it has them.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Self { name, value: OneOrMany(wanted), delimiter } = self;
        let mut members = match find(&context.grains()?, &name, delimiter.as_deref()) {
            None | Some(Value::Null) => Vec::new(),
            Some(Value::Array(members)) => members.clone(),
            Some(_) => bail!("the grain {name} is not a list"),
        };
        for value in wanted {
            if !members.contains(&value) {
                members.push(value);
            }
        }
        Present { name, value: members.into(), delimiter, force: true }.apply(context)
    }
}
