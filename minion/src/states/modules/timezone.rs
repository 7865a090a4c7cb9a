//! The `timezone.system` state.

use anyhow::Result;
use brine_states::{Outcome, State};
use brine_system::timezone::{HardwareClock, Zone};
use brine_wire::value::Map;
use serde::Deserialize;

use super::outcome::change;
use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(System);

#[derive(Deserialize)]
struct System {
    name: Zone,
    utc: Option<bool>,
}

impl State<BlockingContext> for System {
    const NAME: &str = "timezone.system";
    const HELP: &str = "Sets the host's time zone. Unless `utc` is False, it also makes the \
        hardware clock keep UTC.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (host, name) = (context.host, &self.name);
        let sets_zone = !name.is_current();
        let sets_clock =
            self.utc != Some(false) && HardwareClock::current(host)? != HardwareClock::Utc;
        let (subject, done) = match (sets_zone, sets_clock) {
            (false, false) => {
                return Ok(Outcome::unchanged(format!("Timezone {name} already set")));
            }
            (true, false) => (format!("Timezone {name}"), "set"),
            (true, true) => (format!("Timezone {name}"), "set, with the hardware clock in UTC"),
            (false, true) => ("The hardware clock".into(), "set to keep UTC"),
        };
        change(context, &subject, done, &|| {
            let mut changes = Map::new();
            if sets_zone {
                name.set(host)?;
                changes.insert("timezone", name.to_string().into());
            }
            if sets_clock {
                HardwareClock::Utc.set(host)?;
                changes.insert("utc", true.into());
            }
            Ok(changes.into())
        })
    }
}
