//! What the Python of a pillar or a runner can ask of Brine.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use brine_python::{Host, Kind, Request, Session};
use brine_runtime::arguments::{Keywords, Rest, bind};
use brine_runtime::config::fixed_settings;
use brine_runtime::function::Return;
use brine_sls::data::{self, Fallback};
use brine_sls::pillar::PillarContext;
use brine_wire::value::{Map, Value, json};
use brine_wire::{Argument, Call};
use serde::Deserialize;

use super::{Api, PythonRun};

/// The worker's `commands` module has these, for a Python without Salt.
const COMMANDS: [&str; 6] =
    ["cmd.retcode", "cmd.run", "cmd.run_all", "cmd.run_stderr", "cmd.run_stdout", "cmd.shell"];

/// Salt's modules of these names would ask a Salt master or its cache, and find nothing.
const NOT_FROM_SALT: [&str; 6] = ["event", "mine", "pillar", "publish", "saltutil", "state"];

const RUNNER: &str = "saltutil.runner";

pub(super) struct RunHost<'a> {
    pub(super) run: &'a PythonRun,
    pub(super) context: &'a Arc<PillarContext>,
}

/// `config.get` and `config.option`
#[derive(Deserialize)]
struct Lookup {
    key: Option<String>,
    #[serde(default)]
    default: Fallback,
    delimiter: Option<String>,
    value: Option<String>,
}

/// `saltutil.runner`
#[derive(Deserialize)]
struct RunnerCall {
    name: String,
    arg: Option<Vec<Value>>,
    kwarg: Option<Map>,
    kwargs: Keywords,
}

/// `salt.cmd`
#[derive(Deserialize)]
struct ModuleCall {
    fun: String,
    args: Rest,
    kwargs: Keywords,
}

impl RunHost<'_> {
    fn api(&self) -> Result<&dyn Api> {
        self.run.shared.environment.api.as_deref().context("only a master has runners and jobs")
    }

    fn has_salt(&self) -> bool {
        self.run.shared.environment.pool.has_salt()
    }

    fn call_module(&self, nested: PythonRun, call: &Call) -> Result<Value> {
        match call.function.as_str() {
            "config.get" | "config.option" => {
                let Lookup { key, default, delimiter, value } = bind(call)?;
                let (key, options) = (key.or(value).context("the key is missing")?, self.opts()?);
                let PillarContext { subject, pillar, .. } = &**self.context;
                let sources = [&options, &subject.grains, pillar, data::module_defaults()];
                let found =
                    sources.iter().find_map(|it| data::find(it, &key, delimiter.as_deref()));
                Ok(found.cloned().unwrap_or(default.0))
            }
            RUNNER => {
                let RunnerCall { name, arg, kwarg, kwargs: Keywords(mut kwargs) } = bind(call)?;
                let args = arg.into_iter().flatten().map(Argument::from).collect();
                kwargs.extend(kwarg.into_iter().flatten().map(|(key, it)| (key.into(), it.into())));
                nested.start(self.context)?;
                self.api()?.runner(&Call { function: name, args, kwargs }, &|| self.run.check())
            }
            name if COMMANDS.contains(&name) => {
                let args: Value = call.args.iter().map(|it| it.value.clone()).collect();
                let kwargs: Value =
                    call.kwargs.iter().map(|(name, it)| (name.clone(), it.value.clone())).collect();
                nested.start(self.context)?;
                let arguments = json!({"name": name, "args": args, "kwargs": kwargs});
                nested.call_worker(self.context, ("commands", "call"), arguments)
            }
            _ => self.context.call_builtin(call, Arc::new(nested)),
        }
    }
}

impl Host for RunHost<'_> {
    fn check_cancelled(&self) -> Result<()> {
        self.run.check()
    }

    fn has_builtin(&self, kind: Kind, name: &str) -> bool {
        match kind {
            Kind::Modules if name == RUNNER => self.api().is_ok(),
            Kind::Modules if COMMANDS.contains(&name) => !self.has_salt(),
            Kind::Modules => PillarContext::has_builtin(name),
            _ => self.builtin_names(kind).iter().any(|known| known == name),
        }
    }

    fn builtin_names(&self, kind: Kind) -> Vec<String> {
        match (kind, self.api()) {
            (Kind::Modules, _) => {
                let names = PillarContext::builtin_names().chain(COMMANDS).chain([RUNNER]);
                names.filter(|name| self.has_builtin(kind, name)).map(str::to_owned).collect()
            }
            (Kind::Runners, Ok(api)) => api.runner_names(),
            _ => Vec::new(),
        }
    }

    fn is_disabled(&self, kind: Kind, name: &str) -> bool {
        let module = name.split('.').next().unwrap_or_default();
        kind == Kind::Modules
            && NOT_FROM_SALT.contains(&module)
            && !self.has_builtin(kind, name)
            && !self.run.session.code().may_provide(kind, name, true)
    }

    fn call(&self, nested: &Session, kind: Kind, call: &Call) -> Result<Return> {
        let nested = PythonRun { session: nested.clone(), ..self.run.clone() };
        match kind {
            Kind::Modules => self.call_module(nested, call).map(Return::ok),
            // It runs here, so that it has the calling runner's code and `__context__`.
            Kind::Runners
                if call.function == "salt.cmd" && self.run.shared.environment.is_runner =>
            {
                let ModuleCall { fun, args: Rest(args), kwargs: Keywords(kwargs) } = bind(call)?;
                let call = Call { function: fun, args, kwargs };
                Ok(nested.invoke(self.context, &Request::new(Kind::Modules, &call))??)
            }
            Kind::Runners => self.api()?.runner(call, &|| self.run.check()).map(Return::ok),
            _ => bail!("'{}' is not available.", call.function),
        }
    }

    fn grains(&self) -> Result<Map> {
        Ok(self.context.subject.grains.clone())
    }

    fn pillar(&self) -> Result<Map> {
        Ok(self.context.pillar.clone())
    }

    fn opts(&self) -> Result<Map> {
        let (mut options, subject) = (fixed_settings().clone(), &self.context.subject);
        options.extend(Map::clone(&self.run.shared.environment.options));
        options.insert("id", subject.id.as_str().into());
        options.insert("pillarenv", json!(subject.environment));
        options.insert("nodegroups", json!(&*self.context.nodegroups));
        if self.run.shared.environment.is_runner {
            options.remove("vault");
        } else {
            options.insert("minion_id", subject.id.as_str().into());
        }
        options.insert("saltenv", Value::Null);
        options.insert("__role", if self.api().is_ok() { "master" } else { "minion" }.into());
        Ok(options)
    }

    fn data_version(&self) -> u64 {
        self.context.stage
    }

    fn request(&self, _nested: &Session, name: &str, argument: Value) -> Result<Value> {
        self.api()?.request(name, argument, &|| self.run.check())
    }
}
