//! The changes that `environ.setenv` makes, as a function or as a state.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use brine_runtime::python;
use brine_system::command::Environment;
use brine_wire::value::{Map, Value};

/// New values by name. `None` removes the variable.
pub(crate) struct Changes(BTreeMap<String, Option<String>>);

impl Changes {
    /// The value `False` empties a variable, or with `false_unsets` removes it.
    pub(crate) fn read(variables: &Map, false_unsets: bool) -> Result<Self> {
        let mut all = BTreeMap::new();
        for (name, value) in variables {
            let value = match value {
                Value::Bool(false) => (!false_unsets).then(String::new),
                Value::String(_) | Value::Number(_) => Some(python::text(value)),
                _ => bail!("the value of {name} must be text or False"),
            };
            Environment::check(name, value.as_deref())?;
            all.insert(name.to_string(), value);
        }
        Ok(Self(all))
    }

    /// Gives the value `False` to every variable that has no change yet.
    pub(crate) fn clear_others(&mut self, environment: &Environment, false_unsets: bool) {
        for name in environment.variables().into_keys() {
            self.0.entry(name).or_insert((!false_unsets).then(String::new));
        }
    }

    /// Drops the changes that would have no effect.
    pub(crate) fn retain_pending(&mut self, environment: &Environment) {
        let mut current = environment.variables();
        self.0.retain(|name, value| current.remove(name) != *value);
    }

    pub(crate) fn apply(&self, environment: &Environment, for_process: bool) {
        for (name, value) in &self.0 {
            environment.set(name, value.clone(), for_process);
        }
    }

    pub(crate) fn describe(&self) -> Map {
        self.0.iter().map(|(name, value)| (name.as_str(), Value::from(value.clone()))).collect()
    }
}
