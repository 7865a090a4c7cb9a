//! Commands whose result decides whether a state runs.

use anyhow::{Result, ensure};
use brine_runtime::arguments::bind;
use brine_runtime::function::Function;
use brine_wire::Call;

use super::invocation::{CommandOutput, Stderr};
use super::script::RunScript;
use super::{Shell, ValueFn, return_format, run, with_log_policy};
use crate::modules::{BlockingContext, BlockingFunction, Return};

impl CommandOutput {
    /// Fails if the command timed out or was killed (by the OOM killer, say), as its status then
    /// means neither true nor false.
    pub(crate) fn ensure_finished(&self) -> Result<()> {
        ensure!(!self.timed_out, "the command timed out");
        let status = self.retcode.unwrap_or_default();
        ensure!(status >= 0, "the command was killed by signal {}", -status);
        Ok(())
    }
}

impl BlockingContext {
    /// Like [`BlockingContext::call`], but fails if the command of a `cmd.*` function does not
    /// finish.
    pub(crate) fn call_as_condition(&self, call: &Call) -> Result<Return> {
        let (result, value): (_, ValueFn) = match (&*call.function, return_format(&call.function)) {
            (RunScript::NAME, _) => {
                (bind::<RunScript>(call)?.execute(self)?, |result| result.report())
            }
            (Shell::NAME, Some((_, value))) => (
                self.wait(with_log_policy(bind(call)?, &self.call_ctx).run(true, Stderr::Merged))?,
                value,
            ),
            (_, Some((stderr_mode, value))) => {
                (self.wait(run(bind(call)?, &self.call_ctx, stderr_mode))?, value)
            }
            (_, None) => return self.call(call),
        };
        result.ensure_finished()?;
        Ok(Return { retcode: result.function_retcode, value: value(result) })
    }
}
