//! A table of state functions, with which a runtime can implement `find_state`.

use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use anyhow::{Result, bail};
use brine_runtime::function::not_available;
use brine_wire::value::Map;

use crate::context::Context;
use crate::state::{ExtraArguments, Outcome, StateDef, StateFunction};

/// A set of built-in state functions. Clones share the entries, which are sorted by name.
pub struct StateTable<Host: 'static>(Arc<RwLock<Vec<&'static StateDef<Host>>>>);

impl<Host: Clone + Send + Sync + 'static> StateTable<Host> {
    pub fn new(mut states: Vec<&'static StateDef<Host>>) -> Self {
        states.sort_unstable_by_key(|state| state.name);
        Self(Arc::new(RwLock::new(states)))
    }

    /// Removes the state functions whose names `keeps` refuses.
    pub fn retain(&self, keeps: &dyn Fn(&str) -> bool) {
        self.0.write().unwrap_or_else(PoisonError::into_inner).retain(|state| keeps(state.name));
    }

    pub fn contains(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// The names, in sorted order.
    pub fn names(&self) -> Vec<String> {
        self.entries().iter().map(|state| state.name.to_owned()).collect()
    }

    pub fn documentation(&self, name: &str) -> Option<String> {
        Some(self.get(name)?.documentation())
    }

    /// Looks up a function, which will act on `host`. The error suggests a similar name.
    pub fn find(&self, name: &str, host: &Host) -> Result<Box<dyn StateFunction>> {
        let Some(function) = self.get(name) else {
            bail!("State {}", not_available(name, self.entries().iter().map(|state| state.name)));
        };
        Ok(Box::new(OnHost { function, host: host.clone() }))
    }

    fn get(&self, name: &str) -> Option<&'static StateDef<Host>> {
        let entries = self.entries();
        Some(entries[entries.binary_search_by_key(&name, |state| state.name).ok()?])
    }

    fn entries(&self) -> RwLockReadGuard<'_, Vec<&'static StateDef<Host>>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<Host> Clone for StateTable<Host> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// Supplies a function's host, so that the engine need not know its type.
struct OnHost<Host: 'static> {
    function: &'static StateDef<Host>,
    host: Host,
}

impl<Host: Send + Sync> StateFunction for OnHost<Host> {
    fn documentation(&self) -> String {
        self.function.documentation()
    }

    fn has_parameter(&self, name: &str) -> bool {
        self.function.has_parameter(name)
    }

    fn takes_any_argument(&self) -> bool {
        self.function.takes_any_argument()
    }

    fn extra_arguments(&self) -> ExtraArguments {
        self.function.extra_arguments()
    }

    fn has_reaction(&self) -> bool {
        self.function.has_reaction()
    }

    fn check(&self, arguments: &Map) -> Result<()> {
        self.function.check(arguments)
    }

    fn apply(&self, arguments: &Map, context: &Context<'_>) -> Result<Outcome> {
        self.function.apply(arguments, &context.with_host(&self.host))
    }

    fn react(&self, arguments: &Map, context: &Context<'_>) -> Option<Result<Outcome>> {
        self.function.react(arguments, &context.with_host(&self.host))
    }
}
