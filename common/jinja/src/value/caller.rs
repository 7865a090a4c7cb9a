//! What a filter or a function can ask of the render that calls it.

use crate::{Arguments, Result, Text, Value};

/// The file that is running.
pub(crate) trait CallContext {
    fn call_host(&self, function: &str, arguments: Arguments) -> Result;

    fn variables(&self) -> Vec<(Text, Value)>;

    fn newline(&self) -> String;

    fn must_be_repeatable(&self) -> bool;
}

/// Makes further calls from the place of a call.
pub struct Caller(Arguments);

impl Arguments {
    pub fn caller(&self) -> Caller {
        Caller(self.replaced(Vec::new()))
    }

    /// Passes these arguments to [`Host::call`](crate::Host::call).
    pub fn call_host(self, function: &str) -> Result {
        self.context.clone().call_host(function, self)
    }

    /// Other arguments, for a call from the same place.
    pub(crate) fn replaced(&self, positional: Vec<Value>) -> Self {
        Self { positional, named: Vec::new(), context: self.context.clone(), ..*self }
    }
}

impl Caller {
    pub fn arguments(&self, positional: &[Value]) -> Arguments {
        self.0.replaced(positional.to_vec())
    }

    /// Calls one of the host's functions.
    pub fn call(&self, function: &str, positional: &[Value]) -> Result {
        self.arguments(positional).call_host(function)
    }

    pub fn filter(&self, name: &str, positional: &[Value]) -> Result {
        self.0.dialect.filter(name)?(self.arguments(positional))
    }

    /// The variables that the file was given, and those that it has set at its top level.
    pub fn variables(&self) -> Vec<(Text, Value)> {
        self.0.context.variables()
    }

    pub fn is_autoescaped(&self) -> bool {
        self.0.autoescape
    }

    /// See [`Host::must_be_repeatable`](crate::Host::must_be_repeatable).
    pub fn must_be_repeatable(&self) -> bool {
        self.0.context.must_be_repeatable()
    }
}
