//! The `locale` states.

use anyhow::Result;
use brine_states::{Outcome, State};
use brine_system::locale::{self, Definition, Locale};
use brine_wire::value::json;
use serde::Deserialize;

use super::outcome::change;
use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(System, Present);

#[derive(Deserialize)]
struct System {
    name: Locale,
}

impl State<BlockingContext> for System {
    const NAME: &str = "locale.system";
    const HELP: &str = "Sets the host's default locale.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let name = &self.name;
        if locale::default_locale(context.host)? == **name {
            return Ok(Outcome::unchanged(format!("System locale {name} already set")));
        }
        change(context, &format!("System locale {name}"), "set", &|| {
            locale::set_default_locale(context.host, name).map(|()| json!({"locale": &**name}))
        })
    }
}

#[derive(Deserialize)]
struct Present {
    name: Definition,
}

impl State<BlockingContext> for Present {
    const NAME: &str = "locale.present";
    const HELP: &str = "Generates a locale that the host does not have.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let name = &self.name;
        if name.is_available(context.host)? {
            return Ok(Outcome::unchanged(format!("Locale {name} is already present")));
        }
        change(context, &format!("Locale {name}"), "generated", &|| {
            name.generate(context.host).map(|()| json!({"locale": &**name}))
        })
    }
}
