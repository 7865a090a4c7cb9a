//! The traits of state functions, and their outcome.

use anyhow::Result;
use brine_runtime::{arguments, function};
use brine_wire::value::{Map, Value, json};
use serde::de::DeserializeOwned;

use crate::context::Context;

type Apply<S, Host> = fn(S, &Context<'_, Host>) -> Result<Outcome>;

/// A state function, implemented on the struct of its arguments, including `name`. A null argument
/// counts as absent, and [`EXTRA`](Self::EXTRA) decides what happens to one that is not a field.
///
/// The arguments common to all states are not passed to it, except `check_cmd` if it has a field of
/// that name. The struct cannot use serde's `flatten` or `alias`. A transparent struct around a map
/// accepts any argument.
///
/// `Host` is the handle through which the state acts on its target.
pub trait State<Host>: DeserializeOwned + 'static {
    const NAME: &'static str;
    const HELP: &'static str;

    const EXTRA: ExtraArguments = ExtraArguments::Rejected;

    /// The state's `mod_watch`. It runs for `listen`, and for `watch` if the state itself changed
    /// nothing.
    const REACT: Option<Apply<Self, Host>> = None;

    /// Applies the state. It must change nothing if `context.test` is set. An error fails the state
    /// and becomes its comment.
    fn apply(self, context: &Context<'_, Host>) -> Result<Outcome>;

    /// Rejects invalid arguments without inspecting the host. It runs before
    /// [`apply`](Self::apply), and is the only method that `state.check` calls.
    fn check(&self) -> Result<()> {
        Ok(())
    }
}

/// What a state function does with the arguments that are not its parameters.
#[derive(Clone, Copy)]
pub enum ExtraArguments {
    /// They fail the state, as when Salt's function has no `**kwargs`.
    Rejected,
    /// These have no effect and give a warning. Any other fails the state.
    IgnoredOnly(&'static [&'static str]),
    /// They have no effect and give a warning, as when Salt's function never reads its `**kwargs`.
    /// The exceptions are those that Salt acts on, and they fail the state.
    IgnoredExcept(&'static [&'static str]),
    /// The state gets them as [`Context::extra`]. The exceptions are those that Salt acts on, and
    /// they fail the state.
    PassedExcept(&'static [&'static str]),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Outcome {
    /// `None` means that test mode found a change to make.
    pub result: Option<bool>,
    pub comment: String,
    pub changes: Map,
    pub warnings: Vec<String>,
}

impl Outcome {
    /// Success with no changes.
    pub fn unchanged(comment: impl Into<String>) -> Self {
        Self { result: Some(true), comment: comment.into(), ..Self::default() }
    }

    /// Success with changes, which must be a map.
    pub fn changed(comment: impl Into<String>, changes: impl Into<Value>) -> Self {
        Self::unchanged(comment).with_changes(changes)
    }

    /// The changes that test mode found to make, which must be a map.
    pub fn would_change(comment: impl Into<String>, changes: impl Into<Value>) -> Self {
        Self { result: None, ..Self::changed(comment, changes) }
    }

    pub fn failed(comment: impl Into<String>) -> Self {
        Self { result: Some(false), ..Self::unchanged(comment) }
    }

    /// Success or failure according to `result`. The changes are reported either way.
    pub fn from_result(result: Result<()>, success: String, changes: impl Into<Value>) -> Self {
        match result {
            Ok(()) => Self::changed(success, changes),
            Err(error) => Self::failed(format!("{error:#}")).with_changes(changes),
        }
    }

    /// Merges a map into the changes.
    pub fn with_changes(mut self, changes: impl Into<Value>) -> Self {
        if let Value::Object(changes) = changes.into() {
            self.changes.extend(changes);
        }
        self
    }

    /// The dict that a state function returns in Python.
    pub fn into_value(self, name: Value) -> Value {
        let Self { result, comment, changes, warnings } = self;
        let mut value =
            json!({"name": name, "result": result, "changes": changes, "comment": comment});
        if !warnings.is_empty() {
            value["warnings"] = warnings.into();
        }
        value
    }

    /// Reads a state's entry in the return of a run.
    pub fn of_result(result: &Value) -> Self {
        let warnings = result["warnings"].as_array().into_iter().flatten();
        Self {
            result: result["result"].as_bool(),
            comment: result["comment"].as_str().unwrap_or_default().into(),
            changes: result["changes"].as_object().cloned().unwrap_or_default(),
            warnings: warnings.filter_map(Value::as_str).map(String::from).collect(),
        }
    }

    pub fn has_failed(&self) -> bool {
        self.result == Some(false)
    }

    pub fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }
}

/// A state function as the engine calls it, with arguments that are not bound yet. A built-in one
/// is a [`StateDef`].
pub trait StateFunction<Host = ()>: Send + Sync {
    /// What the state does, and the names of its arguments.
    fn documentation(&self) -> String;

    fn has_parameter(&self, name: &str) -> bool;

    /// Whether it runs through Salt's loader.
    fn is_salts(&self) -> bool {
        false
    }

    /// Why it cannot run on this host yet, if it was found only for `state.check`.
    fn why_unavailable(&self) -> Option<&str> {
        None
    }

    /// Whether it declares no parameters, and so accepts every argument.
    fn takes_any_argument(&self) -> bool;

    fn extra_arguments(&self) -> ExtraArguments;

    /// See [`State::REACT`].
    fn has_reaction(&self) -> bool;

    /// See [`State::check`].
    fn check(&self, arguments: &Map) -> Result<()>;

    fn apply(&self, arguments: &Map, context: &Context<'_, Host>) -> Result<Outcome>;

    /// Returns `None` if the state has no reaction.
    fn react(&self, arguments: &Map, context: &Context<'_, Host>) -> Option<Result<Outcome>>;
}

/// A [`State`] with its type erased.
pub struct StateDef<Host> {
    pub name: &'static str,
    help: &'static str,
    extra: ExtraArguments,
    has_reaction: bool,
    parameters: fn() -> &'static [&'static str],
    check: fn(&Map) -> Result<()>,
    apply: fn(&Map, &Context<'_, Host>) -> Result<Outcome>,
    react: fn(&Map, &Context<'_, Host>) -> Option<Result<Outcome>>,
}

impl<Host> StateDef<Host> {
    pub const fn of<S: State<Host>>() -> Self {
        Self {
            name: S::NAME,
            help: S::HELP,
            extra: S::EXTRA,
            has_reaction: S::REACT.is_some(),
            parameters: arguments::names::<S>,
            check: |given| bind::<S, Host>(given).map(drop),
            apply: |given, context| bind::<S, Host>(given)?.apply(context),
            react: |given, context| S::REACT.map(|react| react(bind::<S, Host>(given)?, context)),
        }
    }
}

impl<Host> StateFunction<Host> for &StateDef<Host> {
    fn documentation(&self) -> String {
        function::documentation(self.help, (self.parameters)())
    }

    fn has_parameter(&self, name: &str) -> bool {
        (self.parameters)().contains(&name)
    }

    fn takes_any_argument(&self) -> bool {
        (self.parameters)().is_empty()
    }

    fn extra_arguments(&self) -> ExtraArguments {
        self.extra
    }

    fn has_reaction(&self) -> bool {
        self.has_reaction
    }

    fn check(&self, arguments: &Map) -> Result<()> {
        (self.check)(arguments)
    }

    fn apply(&self, arguments: &Map, context: &Context<'_, Host>) -> Result<Outcome> {
        (self.apply)(arguments, context)
    }

    fn react(&self, arguments: &Map, context: &Context<'_, Host>) -> Option<Result<Outcome>> {
        (self.react)(arguments, context)
    }
}

fn bind<S: State<Host>, Host>(given: &Map) -> Result<S> {
    let state: S = arguments::bind_named(S::NAME, given)?;
    state.check().map(|()| state)
}
