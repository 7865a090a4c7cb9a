//! The master as the state engine's runtime. In a step, whatever the engine learns from the world is
//! journalled, so that a later execution decides the same.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use brine_runtime::function::Return;
use brine_runtime::locked::Locked;
use brine_sls::render::Gpg;
use brine_sls::settings::TreeSettings;
use brine_sls::template::{Functions, PythonSource};
use brine_sls::tree::Tree;
use brine_states::{
    Chunk, ImportFailure, Origin, Outcome, Runtime, StateFunction, ThreadGuard, Url, Withheld,
};
use brine_wire::Call;
use brine_wire::minion::pillar::Revision;
use brine_wire::value::{Map, Value};

use crate::inputs::Inputs;
use crate::step::{Execution, HIDDEN_CHANGES, Step};
use crate::{earlier_steps, functions, steps};

static NO_REVISION: Revision = Revision::new();

pub(crate) struct MasterRuntime {
    step: Step,
    /// No call of a template may change anything.
    pub(crate) is_read_only: bool,
    /// What the templates' calls of the master and its host have returned.
    pub(crate) answers: Mutex<VecDeque<Value>>,
    /// Templates get `answers` in order, and those calls are not made.
    pub(crate) repeats_answers: bool,
}

impl MasterRuntime {
    /// `tag` is empty for the run itself.
    pub(crate) fn new(execution: Arc<Execution>, tag: &str) -> Self {
        let is_read_only = execution.inputs.options.test;
        let step = Step::new(execution, tag);
        Self { step, is_read_only, answers: Mutex::default(), repeats_answers: false }
    }

    fn inputs(&self) -> &Inputs {
        &self.step.execution().inputs
    }

    /// Fails unless templates, slots and guards may call the function.
    pub(crate) fn ensure_function(&self, name: &str) -> Result<()> {
        if functions::is_builtin(name) || earlier_steps::FUNCTIONS.contains(&name) {
            return Ok(());
        }
        self.inputs().local(&format!("the function {name}")).map(drop)
    }

    fn call_from_template(&self, call: &Call) -> Result<Return> {
        let name = call.function.as_str();
        let is_external =
            name.starts_with("saltutil.") || name == "mine.get" || !functions::is_builtin(name);
        if is_external && self.repeats_answers {
            let answer = self.answers.locked().pop_front();
            return answer.map(Return::ok).context("the templates make other calls");
        }
        if earlier_steps::FUNCTIONS.contains(&call.function.as_str()) {
            bail!("a template is rendered before any step runs; use {} in a slot", call.function);
        }
        if self.is_read_only {
            functions::ensure_harmless(call)?;
        }
        let answer = functions::call(self.inputs(), call, false)?;
        if is_external {
            self.answers.locked().push_back(answer.value.clone());
        }
        Ok(answer)
    }

    fn call_from_step(&self, call: &Call, as_condition: bool) -> Result<Return> {
        let reads_steps = earlier_steps::FUNCTIONS.contains(&call.function.as_str());
        // As in Salt, a condition is taken to change nothing, unless it starts a job or a runner.
        let is_plain_condition = as_condition && !functions::is_builtin(&call.function);
        let has_effects = !reads_steps && !is_plain_condition && functions::has_effects(call);
        if has_effects && self.is_read_only {
            functions::ensure_harmless(call)?;
        }
        let (value, retcode) = self.step.perform(&self.step.next_place(), has_effects, || {
            let answer = match reads_steps {
                true => Return::ok(earlier_steps::call(&self.step, call)?),
                false => functions::call(self.inputs(), call, as_condition)?,
            };
            Ok((answer.value, answer.retcode))
        })?;
        Ok(Return { value, retcode })
    }
}

impl Runtime for MasterRuntime {
    fn is_test(&self) -> bool {
        self.inputs().options.test
    }

    fn check_cancelled(&self) -> Result<()> {
        self.step.execution().journal.as_ref().map_or(Ok(()), |journal| journal.check())
    }

    fn sleep(&self, length: Duration) -> Result<()> {
        self.step.sleep(&self.step.next_place(), length)?;
        // A later execution must not wait here for an attempt that has started.
        let wait = || self.step.journal().wait_while_paused().map(|()| true);
        self.step.remember(&self.step.next_place(), wait).map(drop)
    }

    fn enter_thread(&self) -> Box<dyn ThreadGuard + '_> {
        Box::new(())
    }

    fn opts(&self) -> &Map {
        &self.inputs().opts
    }

    fn pillar(&self) -> Arc<dyn AsRef<Map>> {
        self.inputs().data().expect("the engine has read the grains").pillar.clone()
    }

    /// Every template has been rendered by then.
    fn reload_pillar(&self) -> Result<()> {
        Ok(())
    }

    fn pillar_revision(&self) -> &Revision {
        &NO_REVISION
    }

    fn grains(&self) -> Result<Arc<Map>> {
        Ok(self.inputs().data()?.grains.clone())
    }

    fn invalidate_grains(&self) {}

    fn saltenv(&self) -> Option<&str> {
        self.inputs().options.saltenv.as_deref()
    }

    fn tree_settings(&self) -> TreeSettings {
        self.inputs().host.tree_settings()
    }

    fn environments(&self) -> Vec<&str> {
        self.inputs().environments.iter().map(|(name, _)| name.as_str()).collect()
    }

    fn revision(&self, environment: &str) -> Option<&Revision> {
        self.inputs().environments.iter().find(|it| it.0 == environment).map(|it| &it.1)
    }

    fn files(&self, environment: &str) -> Result<Arc<dyn Tree>> {
        self.inputs().host.files(environment)
    }

    fn prefetch(&self, _: Vec<Url>) {}

    fn gpg(&self) -> Gpg {
        self.inputs().gpg()
    }

    fn function_origin(&self, name: &str) -> Option<Origin> {
        self.ensure_function(name).ok().map(|()| Origin::BuiltIn)
    }

    fn may_override(&self, _: &str) -> bool {
        false
    }

    fn run_python(&self, _: &PythonSource<'_>) -> Result<Value> {
        bail!("the renderer `py` is not supported in an orchestration")
    }

    fn reload_modules(&self) {}

    fn read_only_python(&self, _: Arc<Withheld>) -> Arc<dyn Functions> {
        Arc::new(functions::NoFunctions)
    }

    fn import_failures(&self) -> Result<Vec<ImportFailure>> {
        Ok(Vec::new())
    }

    fn bypass_warning(&self, _: &Chunk) -> Option<String> {
        None
    }

    fn call(&self, call: &Call) -> Result<Return> {
        match &self.step.execution().journal {
            None => self.call_from_template(call),
            // Outside a step, the engine asks only for the options that shorten a minion's return.
            Some(_) if self.step.is_whole_run() => Ok(Return::ok(Value::Null)),
            Some(_) => self.call_from_step(call, false),
        }
    }

    fn call_as_condition(&self, call: &Call) -> Result<Return> {
        self.call_from_step(call, true)
    }

    fn command_succeeds(&self, command: &str, options: &Map) -> Result<bool> {
        self.step.perform(&self.step.next_place(), false, || {
            self.inputs().local("the command")?.command_succeeds(command, options)
        })
    }

    fn check_command_options(&self, _: &Map) -> Result<()> {
        self.inputs().local("the command of `onlyif` or `unless`").map(drop)
    }

    fn can_satisfy_command_options(&self, _: &Map) -> bool {
        true
    }

    fn path_exists(&self, path: &str) -> Result<bool> {
        self.step.perform(&self.step.next_place(), false, || {
            self.inputs().local("`creates`").map(|_| Path::new(path).exists())
        })
    }

    fn fire_event(&self, name: &str, result: &Value) -> Result<()> {
        self.check_cancelled()?;
        self.inputs().host.publish_result(name, result);
        Ok(())
    }

    fn find_state(&self, name: &str) -> Result<Box<dyn StateFunction>> {
        steps::find(name, &self.step)
    }

    fn earlier_result(&self, tag: &str) -> Option<Value> {
        self.step.journal().result(tag).filter(|result| result["__state_ran__"] != false)
    }

    fn for_state(&self, key: &str) -> Result<Option<Arc<dyn Runtime>>> {
        if !key.ends_with("|probe") {
            self.step.journal().begin_step(key)?;
        }
        Ok(Some(Arc::new(Self::new(self.step.execution().clone(), key))))
    }

    fn complete_result(&self, tag: &str, result: &mut Value) {
        let execution = self.step.execution();
        if self.earlier_result(tag).is_none() {
            if let Some(jid) = execution.jids.locked().get(tag) {
                result["__jid__"] = jid.to_string().into();
            }
            self.step.journal().end_step(tag, result);
        }
        execution.results.locked().insert(tag.into(), result.clone());
    }

    fn track_effects(&self, chunk: &Chunk, apply: &dyn Fn() -> Outcome) -> Outcome {
        self.step.begin_attempt();
        let outcome = apply();
        if chunk.has_flag("no_log")
            && let Err(error) = self.step.keep(HIDDEN_CHANGES, outcome.changes.clone().into())
        {
            return Outcome::failed(format!("{error:#}"));
        }
        outcome
    }
}
