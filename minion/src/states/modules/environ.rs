//! The `environ.setenv` state.

use anyhow::Result;
use brine_states::{ExtraArguments, Outcome, State};
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::exec::environment::Changes;
use crate::states::table::{Context, states};

states!(Setenv);

#[derive(Deserialize)]
struct Setenv {
    name: String,
    value: Value,
    #[serde(default)]
    false_unsets: bool,
    #[serde(default)]
    clear_all: bool,
    #[serde(default)]
    update_minion: bool,
}

impl State<BlockingContext> for Setenv {
    const NAME: &str = "environ.setenv";
    const HELP: &str = "Sets the variable `name`, or those in the map `value`, for the commands \
        that the run starts later. `update_minion` also sets them for the daemon's later jobs.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredOnly(&["permanent"]);

    fn check(&self) -> Result<()> {
        Changes::read(&self.variables(), self.false_unsets).map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let environment = &context.host.call_ctx.environment;
        let mut changes = Changes::read(&self.variables(), self.false_unsets)?;
        if self.clear_all {
            changes.clear_others(environment, self.false_unsets);
        }
        changes.retain_pending(environment);
        let pending = changes.describe();
        // The daemon may lack a variable that this run already has.
        if !context.test && (self.update_minion || !pending.is_empty()) {
            let flags = [self.false_unsets, self.clear_all, self.update_minion].map(Value::from);
            let arguments = [Value::from(self.variables())].into_iter().chain(flags);
            context.host.call_with("environ.setenv", arguments, [])?;
        }
        Ok(match (pending.is_empty(), context.test) {
            (true, _) => Outcome::unchanged("The variables are already set"),
            (false, true) => Outcome::would_change("The variables would be set", pending),
            (false, false) => Outcome::changed("The variables were set", pending),
        })
    }
}

impl Setenv {
    fn variables(&self) -> Map {
        match &self.value {
            Value::Object(all) => all.clone(),
            one => Map::from_iter([(self.name.as_str(), one.clone())]),
        }
    }
}
