//! The functions that templates see during `state.check`, which must not change the host.

use std::sync::Arc;

use anyhow::Result;
use brine_runtime::locked::Locked;
use brine_sls::template::{Functions, PythonSource};
use brine_wire::Call;
use brine_wire::value::Value;

use crate::loader::AllFunctions;
use crate::runtime::{Origin, Runtime};
use crate::withheld::{Withheld, is_read_only, without_refresh};

/// Read-only functions run, and the others return empty text.
pub(crate) struct ReadOnlyFunctions {
    runtime: Arc<dyn Runtime>,
    python: Arc<dyn Functions>,
    pub(crate) withheld: Arc<Withheld>,
}

impl ReadOnlyFunctions {
    pub(crate) fn new(runtime: Arc<dyn Runtime>, trusts_python: bool) -> Self {
        let withheld = Arc::<Withheld>::default();
        let python: Arc<dyn Functions> = match trusts_python {
            true => Arc::new(AllFunctions(runtime.clone())),
            false => runtime.read_only_python(withheld.clone()),
        };
        Self { runtime, python, withheld }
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
            Some(Origin::Custom) => return self.python.call(call),
            Some(Origin::Salt) => self.withheld.add_python(name),
            _ if name.starts_with("log.") => {}
            _ => _ = self.withheld.names.locked().insert(name.clone()),
        }
        Ok("".into())
    }

    fn may_override(&self, name: &str) -> bool {
        self.runtime.may_override(name)
    }

    fn run_python(&self, source: &PythonSource<'_>) -> Result<Value> {
        self.python.run_python(source)
    }
}
