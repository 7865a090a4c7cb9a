//! Runs a portable function outside a template, as a job.

use anyhow::{Context, Result, anyhow};
use brine_jinja::{Dict, Value};
use brine_wire::value::Value as Data;
use brine_wire::{Argument, Call};

use super::convert::{self, Order};
use super::{PortableFunction, Scope, Templates};

/// The call is made by a template, so that it has a render's limits.
const CALL: &str = "{% do results.append(salt[function](*positional, **named)) %}";

impl PortableFunction {
    /// `templates` and `scope` are what `slsutil.renderer` renders with.
    pub fn call(&self, call: &Call, templates: &Templates, scope: &Scope) -> Result<Data> {
        let value = |name: &str, argument: &Argument| match &argument.typed {
            Some(text) if self.takes_text(name) && !argument.value.is_null() => {
                text.as_str().into()
            }
            _ => convert::from_data(&argument.value, Order::Insertion),
        };
        let names = self.parameters().into_iter().take_while(|name| *name != "args");
        let positional = names.chain(std::iter::repeat("args")).zip(&call.args);
        let positional = positional.map(|(name, argument)| value(name, argument));
        let named = call.kwargs.iter().map(|(name, it)| (name.as_str().into(), value(name, it)));

        let (mut scope, results) = (scope.clone(), Value::list(Vec::new()));
        let failed = |problem: String| anyhow!("{}: {problem}", self.name);
        let named = Dict::new(named, false).map_err(|error| failed(error.to_string()))?;
        scope.set_value("function", self.name.into());
        scope.set_value("positional", Value::list(positional.collect()));
        scope.set_value("named", named.into());
        scope.set_value("results", results.clone());
        templates.render_text(self.name, CALL, &scope).map_err(|error| failed(error.problem))?;
        let result =
            results.as_sequence().and_then(|all| all.get(0)).context("there is no result")?;
        convert::to_data(&result).map_err(|error| failed(error.to_string()))
    }
}
