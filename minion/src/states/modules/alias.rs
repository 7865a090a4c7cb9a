//! The `alias` states, for mail aliases.

use anyhow::Result;
use brine_states::{Outcome, State};
use brine_system::aliases::{Alias, Aliases, Target};
use brine_wire::value::json;
use serde::Deserialize;

use super::outcome::change;
use crate::exec::{BlockingContext, config_option};
use crate::states::table::{Context, states};

states!(Present, Absent);

#[derive(Deserialize)]
struct Present {
    name: Alias,
    target: Target,
}

impl State<BlockingContext> for Present {
    const NAME: &str = "alias.present";
    const HELP: &str = "Adds or changes a mail alias.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        edit(context, &self.name, "set", &|aliases| aliases.set(&self.name, &self.target))
    }
}

#[derive(Deserialize)]
struct Absent {
    name: Alias,
}

impl State<BlockingContext> for Absent {
    const NAME: &str = "alias.absent";
    const HELP: &str = "Removes a mail alias.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        edit(context, &self.name, "removed", &|aliases| aliases.remove(&self.name))
    }
}

/// `edit` returns whether it changed anything.
fn edit(
    context: &Context<'_>,
    name: &str,
    done: &str,
    edit: &dyn Fn(&mut Aliases) -> bool,
) -> Result<Outcome> {
    let mut aliases =
        Aliases::open(context.host, &config_option::path(context.host, "aliases.file")?)?;
    if !edit(&mut aliases) {
        return Ok(Outcome::unchanged(format!("Alias {name} is already {done}")));
    }
    let warning = if context.test { None } else { aliases.save(context.host)? };
    let outcome = change(context, &format!("Alias {name}"), done, &|| Ok(json!({"alias": name})))?;
    Ok(Outcome { warnings: Vec::from_iter(warning), ..outcome })
}
