//! The `event` states, which send an event to the masters through the outbox.

use anyhow::{Result, ensure};
use brine_states::{Outcome, State};
use brine_wire::value::{Map, json};
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::states::table::{Context, states, waiting};

states!(SendEvent, FireMaster, Wait);

/// Accepts any argument, because the function adds unknown ones to the event's data.
#[derive(Deserialize)]
#[serde(transparent)]
struct SendEvent(Map);

impl State<BlockingContext> for SendEvent {
    const NAME: &str = "event.send";
    const HELP: &str = "Sends the event `name` to each master, once. It takes `show_changed`, and \
        the arguments of the function event.send.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Self(mut arguments) = self;
        let tag = arguments.remove("name").unwrap_or_default();
        let is_shown = arguments.remove("show_changed").is_none_or(|shown| shown != false);
        let changes = is_shown.then(|| json!({"tag": tag, "data": arguments.get("data")}));
        if context.test {
            return Ok(Outcome::would_change("Event would have been fired", changes));
        }
        ensure!(!context.host.call_ctx.is_local(), "--local uses no master, so no event was sent");
        // A queued event will be delivered. Failing here would make `retry` send it twice.
        Ok(match context.host.call_with("event.send", [tag], arguments)?.retcode {
            0 => Outcome::changed("Event fired", changes),
            _ => Outcome::changed("Event queued, since no master has answered yet", changes),
        })
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct FireMaster(SendEvent);

impl State<BlockingContext> for FireMaster {
    const NAME: &str = "event.fire_master";
    const HELP: &str = "An alias of event.send.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        self.0.apply(context)
    }
}

waiting!(
    Wait(SendEvent),
    "event.wait",
    "Like event.send, but runs only when a watched state has changed."
);
