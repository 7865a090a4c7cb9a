//! The use of Python by one compilation of a pillar, or by one runner.

mod host;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use brine_matchers::Nodegroups;
use brine_python::{Error, Function, Host, Kind, Origin, Pool, Request, Script, Session};
use brine_runtime::function::Return;
use brine_sls::pillar::{
    self, ExtPillar, Pillar, PillarCode, PillarContext, PillarError, Rules, Stage, Subject,
};
use brine_sls::template::PythonSource;
use brine_wire::Call;
use brine_wire::value::{Map, Value, json};

use self::host::RunHost;
use crate::errors::{GLUE, without_source};
use crate::ext_pillar;

/// Decides when a run may start its code, and when it must stop.
pub trait Supervisor: Send + Sync {
    /// Called once, before the first code runs.
    fn admit(&self) -> Result<()> {
        Ok(())
    }

    fn check_cancelled(&self) -> Result<()> {
        Ok(())
    }
}

/// The master, as its Python sees it. Its methods block, and give up once `check` fails.
pub trait Api: Send + Sync {
    /// The built-in runners.
    fn runner_names(&self) -> Vec<String>;

    fn runner(&self, call: &Call, check: &dyn Fn() -> Result<()>) -> Result<Value>;

    /// Answers the worker's `clients` module.
    fn request(&self, name: &str, argument: Value, check: &dyn Fn() -> Result<()>)
    -> Result<Value>;
}

/// What a run is given by the program around it.
pub struct Environment {
    pub pool: Pool,
    /// The base of `__opts__`.
    pub options: Arc<Map>,
    /// `None` on a minion.
    pub api: Option<Arc<dyn Api>>,
    pub supervisor: Option<Arc<dyn Supervisor>>,
    /// Counted from the first use of code.
    pub timeout: Option<Duration>,
    /// The run is a runner's, and not a pillar's.
    pub is_runner: bool,
}

/// Starts nothing until code is needed. Clones share one worker and its `__context__`.
#[derive(Clone)]
pub struct PythonRun {
    shared: Arc<Shared>,
    session: Session,
}

struct Shared {
    environment: Environment,
    started: OnceLock<Instant>,
    /// Why no more code can run. It is kept because a template or a module can ignore an error, and
    /// the pillar would then be partial.
    failure: OnceLock<String>,
}

impl PythonRun {
    pub fn new(environment: Environment, code: brine_python::Code) -> Self {
        let session = environment.pool.session(code);
        let shared = Shared { environment, started: OnceLock::new(), failure: OnceLock::new() };
        Self { shared: shared.into(), session }
    }

    /// Compiles a pillar with this run's code.
    pub fn compile(
        self,
        stages: &[Stage],
        subject: Subject,
        nodegroups: &Arc<Nodegroups>,
        rules: &Rules,
    ) -> Result<Pillar, PillarError> {
        let code: Arc<dyn PillarCode> = Arc::new(self.clone());
        let compiled = pillar::compile(stages, subject, nodegroups, rules, Some(&code));
        match (compiled, self.failure()) {
            (Ok(_), Some(why)) => {
                Err(PillarError::Code { what: "the pillar's code".into(), problem: why.into() })
            }
            (compiled, _) => compiled,
        }
    }

    /// Why the run was cut short. Its result must not be used then.
    fn failure(&self) -> Option<&str> {
        self.shared.failure.get().map(String::as_str)
    }

    /// Calls a function of any origin. Its error quotes Python's source.
    pub fn invoke(
        &self,
        context: &Arc<PillarContext>,
        request: &Request<'_>,
    ) -> Result<Result<Return, Error>> {
        let (host, Request { kind, call, .. }) = (self.host(context), request);
        let is_builtin = host.has_builtin(*kind, &call.function);
        if self.session.may_provide(*kind, &call.function, is_builtin) {
            match self.invoke_custom(context, request)? {
                Err(Error::Absent { .. }) if is_builtin => {}
                outcome => return Ok(outcome),
            }
        }
        match is_builtin {
            true => host.call(&self.session, *kind, call).map(Ok),
            false => Ok(Err(Error::Absent { name: call.function.clone(), reason: None })),
        }
    }

    /// Calls Python's function. Unlike [`invoke`](Self::invoke), it leaves a built-in one to the caller.
    pub fn invoke_custom(
        &self,
        context: &Arc<PillarContext>,
        request: &Request<'_>,
    ) -> Result<Result<Return, Error>> {
        self.start(context)?;
        Ok(self.session.call(&self.host(context), request))
    }

    /// The functions of one kind that custom modules define.
    pub fn list(&self, context: &Arc<PillarContext>, kind: Kind) -> Result<Vec<Function>> {
        self.start(context)?;
        Ok(self.session.list(&self.host(context), kind, Origin::Custom, None)?)
    }

    fn host<'a>(&'a self, context: &'a Arc<PillarContext>) -> RunHost<'a> {
        RunHost { run: self, context }
    }

    /// Gets the worker, if this is the first code of the run.
    fn start(&self, context: &Arc<PillarContext>) -> Result<()> {
        if self.shared.started.get().is_none() && self.failure().is_none() {
            let Environment { supervisor, .. } = &self.shared.environment;
            let prepare = || {
                supervisor.as_ref().map_or(Ok(()), |it| it.admit())?;
                self.shared.started.get_or_init(Instant::now);
                // Without a usable Python, a function would only seem to be absent.
                let source = "def run(): pass";
                let script = Script { path: GLUE, source, variables: Map::new() };
                self.session.render(&self.host(context), &script).map(drop).map_err(without_source)
            };
            prepare().map_err(|why| self.fail(why))?;
        }
        self.check()
    }

    /// Fails once the run is cancelled, is out of time, or has failed for good.
    fn check(&self) -> Result<()> {
        if let Some(why) = self.failure() {
            bail!("{why}");
        }
        let Shared { environment: Environment { supervisor, timeout, .. }, started, .. } =
            &*self.shared;
        if let Some((started, timeout)) = started.get().zip(*timeout)
            && started.elapsed() > timeout
        {
            let seconds = timeout.as_secs_f64();
            let why = anyhow!("its code ran for more than pillar_python_timeout, {seconds} s");
            return Err(self.fail(why));
        }
        supervisor.as_ref().map_or(Ok(()), |it| it.check_cancelled()).map_err(|why| self.fail(why))
    }

    fn fail(&self, why: anyhow::Error) -> anyhow::Error {
        self.shared.failure.get_or_init(|| format!("{why:#}"));
        why
    }

    /// Calls a function of one of the worker's own modules, with a map of keywords.
    fn call_worker(
        &self,
        context: &Arc<PillarContext>,
        (module, function): (&str, &str),
        arguments: Value,
    ) -> Result<Value> {
        let source = format!(
            "from brine_worker import {module}\ndef run():\n return {module}.{function}(**arguments)\n"
        );
        let variables = Map::from_iter([("arguments".to_owned(), arguments)]);
        let script = Script { path: GLUE, source: &source, variables };
        self.session.render(&self.host(context), &script).map_err(without_source)
    }
}

impl PillarCode for PythonRun {
    fn has(&self, context: &Arc<PillarContext>, name: &str) -> bool {
        let host = self.host(context);
        if host.has_builtin(Kind::Modules, name) {
            return true;
        }
        if !self.session.may_provide(Kind::Modules, name, false) || self.start(context).is_err() {
            return false;
        }
        match self.session.describe(&host, Kind::Modules, name) {
            Ok(_) => true,
            Err(Error::Absent { .. }) => false,
            Err(other) => {
                self.fail(without_source(other).context(format!("cannot load {name}")));
                false
            }
        }
    }

    fn may_override(&self, name: &str) -> bool {
        self.session.may_provide(Kind::Modules, name, true)
    }

    fn call(&self, context: &Arc<PillarContext>, call: &Call) -> Result<Value> {
        // As in Salt, a template's `cmd.run` uses a shell.
        let aliased = (call.function == "cmd.run")
            .then(|| Call { function: "cmd.shell".into(), ..call.clone() });
        let request = Request::new(Kind::Modules, aliased.as_ref().unwrap_or(call));
        Ok(self.invoke(context, &request)?.map_err(without_source)?.value)
    }

    fn render(&self, context: &Arc<PillarContext>, source: &PythonSource<'_>) -> Result<Value> {
        self.start(context)?;
        let variables = source.variables.clone();
        let script = Script { path: source.path, source: source.text, variables };
        self.session.render(&self.host(context), &script).map_err(without_source)
    }

    fn ext_pillar(
        &self,
        context: &Arc<PillarContext>,
        module: &ExtPillar,
    ) -> Result<(Map, Option<Map>)> {
        let (id, function) = (context.subject.id.as_str(), format!("{}.ext_pillar", module.name));
        ext_pillar::check_id(id, module)?;
        self.start(context)?;
        ensure!(
            self.session.may_provide(Kind::Pillar, &function, false),
            "it is not in _pillar, extension_modules or pillar_dirs, and `python` has no Salt"
        );
        self.session
            .describe(&self.host(context), Kind::Pillar, &function)
            .map_err(without_source)?;
        let arguments =
            json!({"name": module.name, "minion_id": id, "arguments": module.arguments});
        ext_pillar::read_answer(self.call_worker(context, ("ext_pillar", "call"), arguments)?)
    }
}
