//! The `py` renderer, which gives a file to the Python of the scope's [`Functions`](super::Functions).

use anyhow::{Result, anyhow, bail};
use brine_wire::value::{Map, Value};

use super::{Scope, convert};

/// A Python file whose `run()` returns its data or its text.
pub struct PythonSource<'a> {
    /// Names the file in errors.
    pub path: &'a str,
    pub text: &'a str,
    /// `saltenv`, `sls`, a state's `context` and so on. Whoever runs the file adds `salt`, `grains`,
    /// `pillar` and `opts`.
    pub variables: Map,
}

impl Scope {
    /// Runs a Python file with this scope's variables, and returns what its `run()` does.
    pub fn run_python(&self, path: &str, text: &str) -> Result<Value> {
        let _entered = self.heap().enter();
        let mut variables = Map::new();
        for (name, value) in self.extras().into_iter().chain(self.variables()) {
            let name: &str = &name;
            if !["salt", "grains", "pillar", "opts"].contains(&name) {
                let value = convert::to_data(&value).map_err(|why| anyhow!("`{name}`: {why}"))?;
                variables.insert(name, value);
            }
        }
        self.functions().run_python(&PythonSource { path, text, variables })
    }

    /// Like [`run_python`](Self::run_python), for a template.
    pub fn run_python_to_text(&self, path: &str, text: &str) -> Result<String> {
        match self.run_python(path, text)? {
            Value::String(text) => Ok(text),
            _ => bail!("the run() of {path} must return text"),
        }
    }
}
