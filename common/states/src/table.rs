//! A table of state functions, with which a runtime can implement `find_state`.

use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use anyhow::{Result, bail};
use brine_runtime::function::not_available;
use brine_wire::value::Map;

use crate::context::Context;
use crate::state::{ExtraArguments, Outcome, StateFunction};

/// A set of state functions that is filled at run time. Clones share the entries.
pub struct StateTable<Host>(Arc<RwLock<Entries<Host>>>);

type Entries<Host> = BTreeMap<String, Arc<dyn StateFunction<Host>>>;

impl<Host: Clone + Send + Sync + 'static> StateTable<Host> {
    /// Adds a state function, or replaces the one of that name.
    pub fn insert(&self, name: impl Into<String>, function: impl StateFunction<Host> + 'static) {
        let mut entries = self.0.write().unwrap_or_else(PoisonError::into_inner);
        entries.insert(name.into(), Arc::new(function));
    }

    /// Removes the state functions whose names `keeps` refuses.
    pub fn retain(&self, keeps: &dyn Fn(&str) -> bool) {
        self.0.write().unwrap_or_else(PoisonError::into_inner).retain(|name, _| keeps(name));
    }

    pub fn contains(&self, name: &str) -> bool {
        self.entries().contains_key(name)
    }

    /// The names, in sorted order.
    pub fn names(&self) -> Vec<String> {
        self.entries().keys().cloned().collect()
    }

    pub fn documentation(&self, name: &str) -> Option<String> {
        let function = self.entries().get(name).cloned()?;
        Some(function.documentation())
    }

    /// Looks up a function, which will act on `host`. The error suggests a similar name.
    pub fn find(&self, name: &str, host: &Host) -> Result<Box<dyn StateFunction>> {
        let entries = self.entries();
        let Some(function) = entries.get(name).cloned() else {
            bail!("State {}", not_available(name, entries.keys().map(String::as_str)));
        };
        Ok(Box::new(OnHost { function, host: host.clone() }))
    }

    fn entries(&self) -> RwLockReadGuard<'_, Entries<Host>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<Host> Default for StateTable<Host> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<Host> Clone for StateTable<Host> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// Supplies a function's host, so that the engine need not know its type.
struct OnHost<Host> {
    function: Arc<dyn StateFunction<Host>>,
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
