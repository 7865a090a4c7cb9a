//! The trait that state functions implement, and their outcome.

use anyhow::Result;
use brine_runtime::{arguments, function};
use brine_wire::value::{Map, Value};
use serde::de::DeserializeOwned;

use super::Context;

type Apply<S> = fn(S, &Context<'_>) -> Result<Outcome>;

/// A state function, implemented on the struct of its arguments, including `name`. An argument that
/// is not a field fails the state, and a null one counts as absent.
///
/// The arguments common to all states are not passed to it, except `check_cmd` if it has a field of
/// that name. The struct cannot use serde's `flatten` or `alias`. A transparent struct around a map
/// accepts any argument.
pub(crate) trait State: DeserializeOwned + 'static {
    const NAME: &'static str;
    const HELP: &'static str;

    /// The state's `mod_watch`. It runs for `listen`, and for `watch` if the state itself changed
    /// nothing.
    const REACT: Option<Apply<Self>> = None;

    /// Applies the state. It must change nothing if `context.test` is set. An error fails the state
    /// and becomes its comment.
    fn apply(self, context: &Context<'_>) -> Result<Outcome>;

    /// Rejects invalid arguments without inspecting the host. It runs before
    /// [`apply`](Self::apply), and is the only method that `state.check` calls.
    fn check(&self) -> Result<()> {
        Ok(())
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Outcome {
    /// `None` means that test mode found a change to make.
    pub(crate) result: Option<bool>,
    pub(crate) comment: String,
    pub(crate) changes: Map,
    pub(crate) warnings: Vec<String>,
}

impl Outcome {
    /// Success with no changes.
    pub(crate) fn unchanged(comment: impl Into<String>) -> Self {
        Self { result: Some(true), comment: comment.into(), ..Self::default() }
    }

    /// Success with changes, which must be a map.
    pub(crate) fn changed(comment: impl Into<String>, changes: impl Into<Value>) -> Self {
        Self::unchanged(comment).with_changes(changes)
    }

    /// The changes that test mode found to make, which must be a map.
    pub(crate) fn would_change(comment: impl Into<String>, changes: impl Into<Value>) -> Self {
        Self { result: None, ..Self::changed(comment, changes) }
    }

    pub(crate) fn failed(comment: impl Into<String>) -> Self {
        Self { result: Some(false), ..Self::unchanged(comment) }
    }

    /// Success or failure according to `result`. The changes are reported either way.
    pub(crate) fn from_result(
        result: Result<()>,
        success: String,
        changes: impl Into<Value>,
    ) -> Self {
        match result {
            Ok(()) => Self::changed(success, changes),
            Err(error) => Self::failed(format!("{error:#}")).with_changes(changes),
        }
    }

    /// Merges a map into the changes.
    pub(crate) fn with_changes(mut self, changes: impl Into<Value>) -> Self {
        if let Value::Object(changes) = changes.into() {
            self.changes.extend(changes);
        }
        self
    }

    pub(super) fn has_failed(&self) -> bool {
        self.result == Some(false)
    }

    pub(super) fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }
}

type Arguments = Map;

/// An entry in the table of state functions.
pub(crate) struct StateFunction {
    pub(crate) name: &'static str,
    help: &'static str,
    pub(super) parameters: fn() -> &'static [&'static str],
    pub(super) check: fn(&Arguments) -> Result<()>,
    pub(super) apply: fn(&Arguments, &Context<'_>) -> Result<Outcome>,
    /// Returns `None` if the state has no reaction.
    pub(super) react: fn(&Arguments, &Context<'_>) -> Option<Result<Outcome>>,
}

impl StateFunction {
    pub(crate) const fn of<S: State>() -> Self {
        Self {
            name: S::NAME,
            help: S::HELP,
            parameters: arguments::names::<S>,
            check: |given| bind::<S>(given).map(drop),
            apply: |given, context| bind::<S>(given)?.apply(context),
            react: |given, context| S::REACT.map(|react| react(bind::<S>(given)?, context)),
        }
    }

    pub(crate) fn documentation(&self) -> String {
        function::documentation(self.help, (self.parameters)())
    }
}

fn bind<S: State>(given: &Arguments) -> Result<S> {
    let state: S = arguments::bind_named(S::NAME, given)?;
    state.check().map(|()| state)
}
