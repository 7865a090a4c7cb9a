//! The functions that templates see during `state.check`, which must not change the host.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, bail};
use brine_runtime::locked::Locked;
use brine_sls::template::{Functions, PythonSource};
use brine_wire::Call;
use brine_wire::value::Value;

use crate::runtime::{Origin, Runtime};
use crate::withheld::{Withheld, is_read_only, without_refresh};

/// Read-only functions run, and the others return empty text.
pub(crate) struct ReadOnlyFunctions {
    runtime: Arc<dyn Runtime>,
    python: Arc<dyn Functions>,
    /// Whether the file that is being checked may run the tree's Python, which can do anything.
    runs_python: AtomicBool,
    pub(crate) withheld: Arc<Withheld>,
}

impl ReadOnlyFunctions {
    pub(crate) fn new(runtime: Arc<dyn Runtime>) -> Self {
        let withheld = Arc::<Withheld>::default();
        let python = runtime.read_only_python(withheld.clone());
        Self { runtime, python, runs_python: true.into(), withheld }
    }

    pub(crate) fn allow_python(&self, is_allowed: bool) {
        self.runs_python.store(is_allowed, Ordering::Relaxed);
    }
}

impl Functions for ReadOnlyFunctions {
    /// Claims to have every function, so that rendering continues past an unsupported one.
    fn has(&self, _: &str) -> bool {
        true
    }

    fn call(&self, call: &Call) -> Result<Value> {
        let name = &call.function;
        match self.runtime.function_origin(name) {
            Some(Origin::BuiltIn) if is_read_only(call) => {
                return Ok(self.runtime.call(&without_refresh(call))?.value);
            }
            Some(Origin::Custom) if self.runs_python.load(Ordering::Relaxed) => {
                return self.python.call(call);
            }
            Some(Origin::Custom | Origin::Salt) => self.withheld.add_python(name),
            _ if name.starts_with("log.") => {}
            _ => _ = self.withheld.names.locked().insert(name.clone()),
        }
        Ok("".into())
    }

    fn may_override(&self, name: &str) -> bool {
        self.runtime.may_override(name)
            && self.runtime.function_origin(name) == Some(Origin::Custom)
    }

    fn run_python(&self, source: &PythonSource<'_>) -> Result<Value> {
        if !self.runs_python.load(Ordering::Relaxed) {
            self.withheld.add_python(source.path);
            bail!("the top file does not assign it to this host");
        }
        self.python.run_python(source)
    }
}
