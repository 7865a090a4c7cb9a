//! `event.*`: an event for the masters, by way of the outbox.

use anyhow::{Result, ensure};
use brine_wire::value::{Map, json};
use serde::Deserialize;

use super::waiting;
use crate::states::{Context, Outcome, State, StateFunction};

pub(super) const STATES: &[StateFunction] =
    &[StateFunction::of::<SendEvent>(), StateFunction::of::<Wait>()];

/// It takes any argument, since the function adds those that it does not know to the data.
#[derive(Deserialize)]
#[serde(transparent)]
struct SendEvent(Map);

impl State for SendEvent {
    const NAME: &str = "event.send";
    const HELP: &str = "Sends the event `name` to each master, once. It takes `show_changed`, and \
        the arguments of the function event.send.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Self(mut arguments) = self;
        let tag = arguments.remove("name").unwrap_or_default();
        let is_shown = arguments.remove("show_changed").is_none_or(|shown| shown != false);
        let changes = is_shown.then(|| json!({"tag": tag, "data": arguments.get("data")}));
        if context.test {
            return Ok(Outcome::would("Event would have been fired", changes));
        }
        ensure!(!context.work.host.is_local(), "--local uses no master, so no event was sent");
        // One that is queued will be delivered. To fail would have `retry` send it twice.
        Ok(match context.work.call_with("event.send", [tag], arguments)?.retcode {
            0 => Outcome::changed("Event fired", changes),
            _ => Outcome::changed("Event queued, since no master has answered yet", changes),
        })
    }
}

waiting!(
    Wait(SendEvent),
    "event.wait",
    "Is event.send, but only when a state that it watches has changed."
);
