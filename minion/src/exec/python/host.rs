//! What Python can ask of the minion.

use std::ffi::OsString;

use anyhow::{Context as _, Result, bail, ensure};
use brine_python::{Host, Kind, Session};
use brine_runtime::arguments::{Keywords, bind};
use brine_runtime::function::Return;
use brine_runtime::python::is_true;
use brine_states::{Chunk, Context, Runtime};
use brine_wire::Call;
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::{Mode, Python};
use crate::client::CallOrigin;
use crate::exec::{BlockingContext, opts, pillar, restrictions};

/// The beginnings of the names of the functions that may change the grains or the pillar.
const CHANGES_DATA: &[&str] =
    &["grains.append", "grains.del", "grains.remove", "grains.set", "saltutil.", "state."];

/// The parameter that follows `name` in Salt, for the states that are often called that way.
const SECOND_PARAMETERS: &[(&str, &str)] = &[
    ("archive.extracted", "source"),
    ("file.append", "text"),
    ("file.copy", "source"),
    ("file.managed", "source"),
    ("file.recurse", "source"),
    ("file.rename", "source"),
    ("file.symlink", "target"),
    ("grains.present", "value"),
    ("host.present", "ip"),
    ("sysctl.present", "value"),
];

/// States that call each other all run on one thread, whose stack must not overflow.
const MAX_SINGLE_DEPTH: usize = 16;

/// The arguments of `state.single`.
#[derive(Deserialize)]
struct Single {
    fun: String,
    name: Value,
    test: Option<bool>,
    kwargs: Keywords,
}

/// The state that a Python function implements.
#[derive(Clone, Copy)]
pub(crate) struct RunningState<'a> {
    pub(crate) context: &'a Context<'a>,
    /// Makes the runtime of a state that this one calls.
    pub(crate) runtime: fn(BlockingContext) -> Result<Box<dyn Runtime>>,
}

pub(super) struct MinionHost<'a> {
    pub(super) ctx: &'a BlockingContext,
    pub(super) python: &'a Python,
    /// Set while a state's function runs.
    pub(super) state: Option<RunningState<'a>>,
}

impl<'a> MinionHost<'a> {
    pub(super) fn new(ctx: &'a BlockingContext, python: &'a Python) -> Self {
        Self { ctx, python, state: None }
    }

    /// The context of a function that Python calls.
    fn nested(&self, session: &Session) -> BlockingContext {
        let mut ctx = self.ctx.clone();
        ctx.call_ctx.python = Some(Python { session: session.clone(), ..self.python.clone() });
        ctx.call_ctx.origin = CallOrigin::Internal;
        ctx
    }

    /// `state.single` from a state. It is part of the current run, since no other can start.
    fn apply_single(
        &self,
        state: RunningState<'_>,
        nested: &Session,
        call: &Call,
    ) -> Result<Value> {
        ensure!(
            nested.depth() <= MAX_SINGLE_DEPTH,
            "state.single nests over {MAX_SINGLE_DEPTH} deep"
        );
        let Single { fun, name, test, kwargs: Keywords(given) } = bind(call)?;
        ensure!(fun.contains('.'), "`fun` must be a state function, such as file.managed");
        let mut arguments = Map::from_iter(given.into_iter().map(|(key, it)| (key, it.value)));
        arguments.retain(|key, _| !["concurrent", "queue"].contains(&key.as_str()));
        for option in ["mock", "pillar", "pillarenv"] {
            let value = arguments.remove(option).unwrap_or_default();
            ensure!(!is_true(&value), "state.single cannot take `{option}` within a state run");
        }
        arguments.insert("name", name);
        arguments.extend(test.map(|test| ("test", test.into())));
        let runtime = (state.runtime)(self.nested(nested))?;
        Ok(state.context.apply_single(&*runtime, &fun, arguments))
    }
}

impl Host for MinionHost<'_> {
    fn check_cancelled(&self) -> Result<()> {
        self.ctx.cancellation.check()
    }

    fn has_builtin(&self, kind: Kind, name: &str) -> bool {
        self.ctx.call_ctx.has_builtin(kind, name)
    }

    fn builtin_names(&self, kind: Kind) -> Vec<String> {
        self.ctx.call_ctx.builtin_names(kind)
    }

    fn is_disabled(&self, kind: Kind, name: &str) -> bool {
        // A check cannot tell which of Salt's functions change the host.
        if let Some(withheld) = self.python.withheld()
            && matches!(kind, Kind::Modules | Kind::States)
            && !self.has_builtin(kind, name)
            && !self.python.code().may_provide(kind, name, false)
        {
            withheld.add_python(name);
            return true;
        }
        self.ctx.call_ctx.check_enabled(kind, name).is_err()
    }

    fn is_read_only(&self) -> bool {
        self.python.withheld().is_some()
    }

    fn request(&self, _: &Session, name: &str, argument: Value) -> Result<Value> {
        let withheld = self.python.withheld().filter(|_| name == "withhold");
        let withheld = withheld.with_context(|| format!("{name} is not available here"))?;
        withheld.add_python(argument.as_str().unwrap_or_default());
        Ok(Value::Null)
    }

    fn call(&self, nested: &Session, _: Kind, call: &Call) -> Result<Return> {
        self.ctx.wait(restrictions::check_command(call, &self.ctx.call_ctx))?;
        if let Some(state) = self.state.filter(|_| call.function == "state.single") {
            return self.apply_single(state, nested, call).map(Return::ok);
        }
        let outcome = self.ctx.wait(self.nested(nested).call_ctx.start_builtin(call)?);
        if CHANGES_DATA.iter().any(|start| call.function.starts_with(start)) {
            self.python.forget_data();
        }
        outcome
    }

    fn call_state(&self, nested: &Session, call: &Call, test: bool) -> Result<Value> {
        let name = call.function.as_str();
        let state =
            self.state.with_context(|| format!("only a state can call the state {name}"))?;
        let second = SECOND_PARAMETERS.iter().find(|(state, _)| *state == name).map(|it| it.1);
        let (mut parameters, mut arguments) = (["name"].into_iter().chain(second), Map::new());
        for argument in &call.args {
            let Some(parameter) = parameters.next() else {
                bail!("give the arguments of {name} by keyword, except for its name");
            };
            arguments.insert(parameter, argument.value.clone());
        }
        arguments.extend(call.kwargs.iter().map(|(key, it)| (key.as_str(), it.value.clone())));
        let state_name = arguments.get("name").cloned();
        let state_name = state_name.with_context(|| format!("{name}: `name` is missing"))?;

        let ctx = self.nested(nested);
        let function = ctx.call_ctx.states.find(name, &ctx)?;
        let runtime = (state.runtime)(ctx)?;
        let outcome = state.context.apply_nested(&*runtime, name, function, arguments, test);
        Ok(outcome.into_value(state_name))
    }

    fn grains(&self) -> Result<Map> {
        Ok(Map::clone(&*self.ctx.grains()?))
    }

    fn pillar(&self) -> Result<Map> {
        Ok(self.ctx.wait(pillar::current(&self.ctx.call_ctx, None))?.values.clone())
    }

    fn opts(&self) -> Result<Map> {
        let mut all = match (&self.python.mode, &self.ctx.call_ctx.snapshot) {
            (Mode::Grains(all), _) => Map::clone(all),
            (_, Some(run)) => run.settings.clone(),
            (_, None) => opts::settings(&self.ctx.call_ctx),
        };
        all.extend(self.state.map(|state| ("test", state.context.test.into())));
        all.extend(self.python.withheld().map(|_| ("test", true.into())));
        Ok(all)
    }

    fn data_version(&self) -> u64 {
        let run = self.ctx.call_ctx.snapshot.as_ref();
        let version = run.map_or(&*self.python.version, |run| &run.version).get();
        let is_test =
            self.state.map_or(run.is_some_and(|run| run.test), |state| state.context.test);
        version * 2 + u64::from(is_test)
    }

    fn variable(&self, name: &str) -> Option<Value> {
        match name {
            "__running__" => Some(self.state?.context.results().into()),
            "__lowstate__" => {
                Some(self.state?.context.chunks.iter().map(Chunk::to_low_data).collect())
            }
            _ => None,
        }
    }

    fn environment(&self) -> Vec<(OsString, Option<OsString>)> {
        let changes = self.ctx.call_ctx.environment.changes().into_iter();
        changes.map(|(name, value)| (name.into(), value.map(Into::into))).collect()
    }
}
