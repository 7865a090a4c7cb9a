//! What a state function is, and what it gives back.

use anyhow::Result;
use brine_common::{arguments, function};
use brine_wire::value::{Map, Value};
use serde::de::DeserializeOwned;

use super::Context;

type Apply<S> = fn(S, &Context<'_>) -> Result<Outcome>;

/// A state function is the struct of its arguments, `name` among them. An argument that is not a
/// field fails the state, and one that is null counts as absent.
///
/// The arguments that all states share never reach it, except that a field named `check_cmd` is
/// given that argument. It cannot use serde's `flatten` or `alias`. A
/// transparent struct around a map takes any argument.
pub(crate) trait State: DeserializeOwned + 'static {
    const NAME: &'static str;
    const HELP: &'static str;

    /// What it does for `listen`, and for `watch` when it has changed nothing by itself.
    const REACT: Option<Apply<Self>> = None;

    /// Changes nothing if `context.test` is set. An error fails the state, and is its comment.
    fn apply(self, context: &Context<'_>) -> Result<Outcome>;

    /// Refuses values that can never work, without looking at the host. It comes before
    /// [`apply`](Self::apply), and is all that `state.check` asks.
    fn check(&self) -> Result<()> {
        Ok(())
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Outcome {
    /// `None` says in test mode that there would be a change.
    pub(crate) result: Option<bool>,
    pub(crate) comment: String,
    pub(crate) changes: Map,
    pub(crate) warnings: Vec<String>,
}

impl Outcome {
    /// All was as it should be.
    pub(crate) fn unchanged(comment: impl Into<String>) -> Self {
        Self { result: Some(true), comment: comment.into(), ..Self::default() }
    }

    /// `changes` is a map.
    pub(crate) fn changed(comment: impl Into<String>, changes: impl Into<Value>) -> Self {
        Self::unchanged(comment).with(changes)
    }

    /// What test mode found to do. `changes` is a map.
    pub(crate) fn would(comment: impl Into<String>, changes: impl Into<Value>) -> Self {
        Self { result: None, ..Self::changed(comment, changes) }
    }

    pub(crate) fn failed(comment: impl Into<String>) -> Self {
        Self { result: Some(false), ..Self::unchanged(comment) }
    }

    /// For work that may have made its changes although it has failed.
    pub(crate) fn after(ended: Result<()>, success: String, changes: impl Into<Value>) -> Self {
        match ended {
            Ok(()) => Self::changed(success, changes),
            Err(error) => Self::failed(format!("{error:#}")).with(changes),
        }
    }

    /// Adds the entries of a map to its changes.
    pub(crate) fn with(mut self, changes: impl Into<Value>) -> Self {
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

/// One line of the table of states.
pub(crate) struct StateFunction {
    pub(crate) name: &'static str,
    help: &'static str,
    pub(super) parameters: fn() -> &'static [&'static str],
    pub(super) check: fn(&Arguments) -> Result<()>,
    pub(super) apply: fn(&Arguments, &Context<'_>) -> Result<Outcome>,
    /// `None` from it means that the state does not react.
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
