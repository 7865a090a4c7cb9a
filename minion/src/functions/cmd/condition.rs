//! Commands whose result decides whether a state runs.

use anyhow::{Result, ensure};
use brine_common::arguments::bind;
use brine_common::function::Function;
use brine_wire::Call;

use super::invocation::{Errors, Ran};
use super::script::RunScript;
use super::{Answer, Shell, answer_of, logged, run};
use crate::functions::{Return, Task, Work};

impl Ran {
    /// A command that timed out or was killed, as for lack of memory, has said neither yes nor no.
    pub(crate) fn ensure_finished(&self) -> Result<()> {
        ensure!(!self.timed_out, "the command timed out");
        let status = self.retcode.unwrap_or_default();
        ensure!(status >= 0, "the command was killed by signal {}", -status);
        Ok(())
    }
}

impl Work {
    /// As [`Work::call`], but it is an error if the command of a `cmd.*` function does not finish.
    pub(crate) fn call_as_condition(&self, call: &Call) -> Result<Return> {
        let (ran, value): (_, Answer) = match (&*call.function, answer_of(&call.function)) {
            (RunScript::NAME, _) => (bind::<RunScript>(call)?.execute(self)?, |ran| ran.report()),
            (Shell::NAME, Some((_, value))) => {
                (self.wait(logged(bind(call)?, &self.host).run(true, Errors::WithOutput))?, value)
            }
            (_, Some((errors, value))) => (self.wait(run(bind(call)?, &self.host, errors))?, value),
            (_, None) => return self.call(call),
        };
        ran.ensure_finished()?;
        Ok(Return { retcode: ran.verdict, value: value(ran) })
    }
}
