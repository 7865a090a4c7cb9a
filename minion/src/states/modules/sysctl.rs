//! The `sysctl.present` state.

use anyhow::{Result, ensure};
use brine_runtime::python;
use brine_states::{Outcome, State};
use brine_system::filesystem::AbsolutePath;
use brine_system::line_file::Line;
use brine_system::sysctl::Parameter;
use brine_wire::value::{Value, json};
use serde::Deserialize;

use super::outcome::change;
use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(Present);

#[derive(Deserialize)]
struct Present {
    name: Parameter,
    value: Value,
    config: Option<AbsolutePath>,
}

impl State<BlockingContext> for Present {
    const NAME: &str = "sysctl.present";
    const HELP: &str = "Sets a kernel parameter, now and at boot.";

    fn check(&self) -> Result<()> {
        self.text().map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (name, text) = (&self.name, self.text()?);
        if !name.persist(context.host, &text, self.config.as_deref(), context.test)? {
            return Ok(Outcome::unchanged(format!("Sysctl value {name} = {text} is already set")));
        }
        let changes = || Ok(json!({(&**name): self.value}));
        change(context, &format!("Sysctl value {name} = {text}"), "set", &changes)
    }
}

impl Present {
    fn text(&self) -> Result<Line> {
        ensure!(
            self.value.is_number() || self.value.is_string(),
            "`value` must be a number or text"
        );
        python::text(&self.value).trim().to_owned().try_into()
    }
}
