//! The `test` states, which change nothing. They are used to hold requisites or to test a state
//! tree.

use anyhow::Result;
use brine_runtime::config::OneOrMany;
use brine_runtime::python;
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use crate::context::Context;
use crate::state::{ExtraArguments, Outcome, State, StateDef};

pub const fn test_states<Host>() -> [StateDef<Host>; 8] {
    [
        StateDef::of::<CheckPillar>(),
        StateDef::of::<Configurable>(),
        StateDef::of::<FailWithChanges>(),
        StateDef::of::<FailWithoutChanges>(),
        StateDef::of::<Nop>(),
        StateDef::of::<ShowNotification>(),
        StateDef::of::<SucceedWithChanges>(),
        StateDef::of::<SucceedWithoutChanges>(),
    ]
}

/// Salt would run a `check_cmd` as `runas`.
const IGNORED: ExtraArguments = ExtraArguments::IgnoredExcept(&["runas"]);

/// Declares a state with its arguments and its `apply` body.
macro_rules! state {
    ($type:ident $body:tt, $name:literal, $help:literal, $apply:expr $(, $extra:expr)?) => {
        #[derive(Deserialize)]
        struct $type $body

        state!($type, $name, $help, $apply $(, $extra)?);
    };
    ($type:ident, $name:literal, $help:literal, $apply:expr $(, $extra:expr)?) => {
        impl<Host> State<Host> for $type {
            const NAME: &'static str = $name;
            const HELP: &'static str = $help;
            $(const EXTRA: ExtraArguments = $extra;)?
            const REACT: Option<fn(Self, &Context<'_, Host>) -> Result<Outcome>> = Some(|_, context| Ok(react(context)));

            fn apply(self, context: &Context<'_, Host>) -> Result<Outcome> {
                let apply: fn(Self, &Context<'_, Host>) -> Result<Outcome> = $apply;
                apply(self, context)
            }
        }
    };
}

macro_rules! fixed {
    ($type:ident, $name:literal, $help:literal, succeeds: $succeeds:literal, changes: $changes:literal) => {
        state!($type {
            #[serde(rename = "name")] _name: String,
            comment: Option<Value>,
            // Only `react` reads these.
            #[serde(rename = "result")] _result: Option<Value>,
            #[serde(rename = "changes")] _changes: Option<Value>,
        }, $name, $help, |it, context| {
            let default = if $succeeds { "Success!" } else { "Failure!" };
            let comment = it.comment.as_ref().map_or(default.into(), lines);
            Ok(pretend($succeeds, $changes, comment, context.test && $changes))
        }, IGNORED);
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
        text: Value
    },
    "test.show_notification",
    "Succeeds, with `text` as its comment.",
    |it, _| Ok(Outcome::unchanged(lines(&it.text))),
    IGNORED
);

state!(
    Configurable {
        #[serde(rename = "name")] _name: String,
        changes: Option<Choice>,
        result: Option<Choice>,
        comment: Option<Value>,
        #[serde(default)] warnings: OneOrMany<String>,
        #[serde(default)] allow_test_mode_failure: bool,
    },
    "test.configurable_test_state",
    "Returns the given `result`, `changes`, `comment` and `warnings`. The first two may be `Random`.",
    |it, context| {
        let (succeeds, changes) = (Choice::make(it.result), Choice::make(it.changes));
        let comment = it.comment.as_ref().map(lines).unwrap_or_default();
        let is_forecast = context.test && (succeeds || !it.allow_test_mode_failure);
        let outcome = pretend(succeeds || is_forecast, changes, comment, is_forecast && changes);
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
        #[serde(default)] verbose: bool,
    },
    "test.check_pillar",
    "Fails unless the pillar has these keys, each with a value of that kind.",
    |it, context| {
        let (mut problems, mut passed) = (Vec::new(), Vec::new());
        let mut check = |OneOrMany(keys), kind, fits: fn(&Value) -> bool| {
            for key in keys {
                let key: String = key;
                match context.pillar_at(&key, None) {
                    Err(error) => problems.push(format!("The pillar's `{key}` cannot be read: {error}.")),
                    Ok(None) => problems.push(format!("The pillar has no `{key}`.")),
                    Ok(Some(value)) if !fits(&value) => problems.push(format!("The pillar's `{key}` is not {kind}.")),
                    Ok(Some(_)) => passed.push(format!("The pillar's `{key}` is {kind}.")),
                }
            }
        };
        check(it.present, "there", |_| true);
        check(it.boolean, "true or false", Value::is_boolean);
        check(it.integer, "a whole number", Value::is_integer);
        check(it.string, "text", Value::is_string);
        check(it.listing, "a list", Value::is_array);
        check(it.dictionary, "a map", Value::is_object);
        let result = Some(problems.is_empty());
        problems.extend(passed.into_iter().filter(|_| it.verbose));
        Ok(Outcome { result, ..Outcome::unchanged(problems.join("\n")) })
    }
);

/// `True`, `False` or `Random`.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
enum Choice {
    Fixed(bool),
    Random,
}

impl TryFrom<Value> for Choice {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value {
            Value::Bool(fixed) => Ok(Self::Fixed(fixed)),
            Value::String(word) if word.eq_ignore_ascii_case("random") => Ok(Self::Random),
            _ => Err("expected True, False or Random"),
        }
    }
}

impl Choice {
    fn make(choice: Option<Self>) -> bool {
        match choice {
            Some(Self::Fixed(fixed)) => fixed,
            Some(Self::Random) => fastrand::bool(),
            None => true,
        }
    }
}

/// A comment as text. Each member of a list is a line.
fn lines(comment: &Value) -> String {
    match comment {
        Value::Array(members) => Vec::from_iter(members.iter().map(python::text)).join("\n"),
        one => python::text(one),
    }
}

fn pretend(succeeds: bool, changes: bool, comment: String, is_forecast: bool) -> Outcome {
    let changes = changes.then(|| json!({"testing": {"old": "Unchanged", "new": "Changed"}}));
    Outcome { result: (!is_forecast).then_some(succeeds), ..Outcome::changed(comment, changes) }
}

/// The state's `result`, `comment` and `changes` replace those of the reaction.
fn react<Host>(context: &Context<'_, Host>) -> Outcome {
    let given = &context.chunk.arguments;
    let changed = context.changed.iter().map(|chunk| format!("{}: {}", chunk.module, chunk.id));
    let changes = match &given["changes"] {
        changes @ Value::Object(_) => changes.clone(),
        _ => json!({"Requisites with changes": Vec::from_iter(changed)}),
    };
    let comment = Some(&given["comment"]).filter(|comment| !comment.is_null());
    let outcome = Outcome::changed(comment.map_or("Watch statement fired.".into(), lines), changes);
    Outcome { result: Some(given["result"] != false), ..outcome }
}
