//! The `test` states, which change nothing. They are used to hold requisites or to test a state
//! tree.

use anyhow::{Result, ensure};
use brine_runtime::config::OneOrMany;
use brine_states::{Outcome, State};
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(
    CheckPillar,
    Configurable,
    FailWithChanges,
    FailWithoutChanges,
    Nop,
    ShowNotification,
    SucceedWithChanges,
    SucceedWithoutChanges
);

/// Declares a state with its arguments and its `apply` body.
macro_rules! state {
    ($type:ident $body:tt, $name:literal, $help:literal, $apply:expr) => {
        #[derive(Deserialize)]
        struct $type $body

        state!($type, $name, $help, $apply);
    };
    ($type:ident, $name:literal, $help:literal, $apply:expr) => {
        impl State<BlockingContext> for $type {
            const NAME: &str = $name;
            const HELP: &str = $help;
            const REACT: Option<fn(Self, &Context<'_>) -> Result<Outcome>> = Some(|_, context| Ok(react(context)));

            fn apply(self, context: &Context<'_>) -> Result<Outcome> {
                let apply: fn(Self, &Context<'_>) -> Result<Outcome> = $apply;
                apply(self, context)
            }
        }
    };
}

macro_rules! fixed {
    ($type:ident, $name:literal, $help:literal, succeeds: $succeeds:literal, changes: $changes:literal) => {
        state!($type { #[serde(rename = "name")] _name: String, comment: Option<String> }, $name, $help, |it, context| {
            let comment = it.comment.unwrap_or_else(|| if $succeeds { "Success!" } else { "Failure!" }.into());
            Ok(pretend($succeeds, $changes, comment, context.test && $changes))
        });
    };
}

fixed!(SucceedWithoutChanges, "test.succeed_without_changes", "Succeeds.", succeeds: true, changes: false);
fixed!(SucceedWithChanges, "test.succeed_with_changes", "Succeeds, and reports a change.", succeeds: true, changes: true);
fixed!(FailWithoutChanges, "test.fail_without_changes", "Fails.", succeeds: false, changes: false);
fixed!(FailWithChanges, "test.fail_with_changes", "Fails, and reports a change.", succeeds: false, changes: true);

#[derive(Deserialize)]
#[serde(transparent)]
struct Nop {
    _arguments: Map,
}

state!(Nop, "test.nop", "Succeeds. It takes any argument, for other states to `use`.", |_, _| Ok(
    Outcome::unchanged("Success!")
));

state!(
    ShowNotification {
        #[serde(rename = "name")]
        _name: String,
        text: String
    },
    "test.show_notification",
    "Succeeds, with `text` as its comment.",
    |it, _| Ok(Outcome::unchanged(it.text))
);

state!(
    Configurable {
        #[serde(rename = "name")] _name: String,
        changes: Option<bool>,
        result: Option<bool>,
        #[serde(default)] comment: String,
        #[serde(default)] warnings: OneOrMany<String>,
        #[serde(default)] allow_test_mode_failure: bool,
    },
    "test.configurable_test_state",
    "Returns the given `result`, `changes`, `comment` and `warnings`.",
    |it, context| {
        let (succeeds, changes) = (it.result.unwrap_or(true), it.changes.unwrap_or(true));
        let is_forecast = context.test && (succeeds || !it.allow_test_mode_failure);
        let outcome = pretend(succeeds || is_forecast, changes, it.comment, is_forecast && changes);
        Ok(Outcome { warnings: it.warnings.0, ..outcome })
    }
);

state!(
    CheckPillar {
        #[serde(rename = "name")] _name: String,
        #[serde(default)] present: OneOrMany<String>,
        #[serde(default)] boolean: OneOrMany<String>,
        #[serde(default)] integer: OneOrMany<String>,
        #[serde(default)] string: OneOrMany<String>,
        #[serde(default)] listing: OneOrMany<String>,
        #[serde(default)] dictionary: OneOrMany<String>,
    },
    "test.check_pillar",
    "Fails unless the pillar has these keys, each with a value of that kind.",
    |it, context| {
        let mut problems = Vec::new();
        let mut check = |OneOrMany(keys), kind, fits: fn(&Value) -> bool| {
            for key in keys {
                let key: String = key;
                match context.pillar_at(&key, None) {
                    Err(error) => problems.push(format!("The pillar's `{key}` cannot be read: {error}.")),
                    Ok(None) => problems.push(format!("The pillar has no `{key}`.")),
                    Ok(Some(value)) if !fits(&value) => problems.push(format!("The pillar's `{key}` is not {kind}.")),
                    Ok(Some(_)) => {}
                }
            }
        };
        check(it.present, "there", |_| true);
        check(it.boolean, "true or false", Value::is_boolean);
        check(it.integer, "a whole number", Value::is_integer);
        check(it.string, "text", Value::is_string);
        check(it.listing, "a list", Value::is_array);
        check(it.dictionary, "a map", Value::is_object);
        ensure!(problems.is_empty(), problems.join("\n"));
        Ok(Outcome::unchanged(""))
    }
);

fn pretend(succeeds: bool, changes: bool, comment: String, is_forecast: bool) -> Outcome {
    let changes = changes.then(|| json!({"testing": {"old": "Unchanged", "new": "Changed"}}));
    Outcome { result: (!is_forecast).then_some(succeeds), ..Outcome::changed(comment, changes) }
}

fn react(context: &Context<'_>) -> Outcome {
    let changed = context.changed.iter().map(|chunk| format!("{}: {}", chunk.module, chunk.id));
    Outcome::changed(
        "Watch statement fired.",
        json!({"Requisites with changes": Vec::from_iter(changed)}),
    )
}
