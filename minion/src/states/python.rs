//! State functions that are written in Python: the tree's own, and Salt's.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use anyhow::{Context as _, Result, bail, ensure};
use brine_python::{Function, Kind, Origin, Request};
use brine_runtime::locked::Locked;
use brine_runtime::python::{is_true, text};
use brine_runtime::spelling;
use brine_states::{Context, ExtraArguments, Outcome, StateFunction};
use brine_wire::Call;
use brine_wire::value::{Map, Value};

use super::runtime::HostRuntime;
use crate::exec::BlockingContext;
use crate::exec::python::RunningState;

/// The engine acts on these even if the function has such a parameter, and then both get them.
const ENGINE_ARGUMENTS: &[&str] = &[
    "check_cmd",
    "creates",
    "failhard",
    "fire_event",
    "listen",
    "onchanges",
    "onfail",
    "onlyif",
    "order",
    "parallel",
    "prereq",
    "reload_modules",
    "require",
    "retry",
    "test",
    "unless",
    "watch",
];

/// Salt passes these only to a parameter of that name, and not to `**kwargs`.
const NOT_KEYWORDS: &[&str] = &["fun", "runas", "runas_password", "state", "umask"];

/// The state modules whose `mod_init` has succeeded in this run.
pub(super) type Initialized = Arc<Mutex<BTreeSet<String>>>;

pub(super) struct PythonState {
    pub(super) function: Arc<Function>,
    pub(super) ctx: BlockingContext,
    pub(super) initialized: Initialized,
}

fn declares(function: &Function, name: &str) -> bool {
    function.parameters.iter().any(|parameter| parameter.name == name)
}

impl PythonState {
    fn module(&self) -> &str {
        self.function.name.split('.').next().unwrap_or_default()
    }

    fn has_hook(&self, name: &str) -> bool {
        self.function.hooks.iter().any(|hook| hook == name)
    }

    fn call(&self, call: &Call, low: Value, context: &Context<'_>) -> Result<Value> {
        let environment = context.chunk.environment.as_str();
        let variables = Map::from_iter([("__env__", environment.into()), ("__low__", low)]);
        let request = Request { variables, ..Request::new(Kind::States, call) };
        let state = RunningState { context, runtime: |ctx| Ok(Box::new(HostRuntime::new(ctx)?)) };
        let answer = self.ctx.request(&request, Some(state))?;
        Ok(answer.with_context(|| format!("{} no longer loads", call.function))?.value)
    }

    /// Calls `mod_init` before each state of the module, until it returns a true value.
    fn initialize(&self, context: &Context<'_>) -> Result<()> {
        if !self.has_hook("mod_init") || self.initialized.locked().contains(self.module()) {
            return Ok(());
        }
        let (function, low) = (format!("{}.mod_init", self.module()), context.chunk.to_low_data());
        let call = Call { function, args: vec![low.clone().into()], kwargs: Vec::new() };
        if is_true(&self.call(&call, low, context)?) {
            self.initialized.locked().insert(self.module().into());
        }
        Ok(())
    }

    /// Calls a state function with those of `arguments` that it takes. A parameter may also name
    /// any key of `low`.
    fn run(
        &self,
        function: &Function,
        arguments: &Map,
        low: Value,
        context: &Context<'_>,
    ) -> Result<Outcome> {
        self.initialize(context)?;
        let mut kwargs = arguments.clone();
        kwargs.retain(|name, _| {
            declares(function, name)
                || function.kwargs.is_some() && !NOT_KEYWORDS.contains(&name.as_str())
        });
        for parameter in &function.parameters {
            let value = match parameter.name.as_str() {
                // The compiler has made the argument the chunk's environment.
                "saltenv" => {
                    low.get("__env__").filter(|it| parameter.is_required || **it != "base")
                }
                name => low.get(name),
            };
            if let Some(value) = value {
                kwargs.entry(parameter.name.as_str()).or_insert_with(|| value.clone());
            }
        }
        let kwargs = kwargs.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        let call = Call { function: function.name.clone(), args: Vec::new(), kwargs };
        let returned = self.call(&call, low, context)?;
        outcome(returned).with_context(|| format!("{} has a malformed return", function.name))
    }
}

impl StateFunction for PythonState {
    fn documentation(&self) -> String {
        self.function.doc.clone()
    }

    fn has_parameter(&self, name: &str) -> bool {
        name == "name" || declares(&self.function, name) && !ENGINE_ARGUMENTS.contains(&name)
    }

    fn is_salts(&self) -> bool {
        self.function.origin == Origin::Salt
    }

    fn why_unavailable(&self) -> Option<&str> {
        self.function.unavailable.as_deref()
    }

    fn takes_any_argument(&self) -> bool {
        self.function.kwargs.is_some()
    }

    fn extra_arguments(&self) -> ExtraArguments {
        ExtraArguments::Rejected
    }

    fn has_reaction(&self) -> bool {
        self.has_hook("mod_watch")
    }

    fn check(&self, arguments: &Map) -> Result<()> {
        let Function { name: function, parameters, .. } = &*self.function;
        for (name, value) in arguments.iter().filter(|(name, _)| !self.has_parameter(name)) {
            if !self.takes_any_argument() {
                let known = Vec::from_iter(parameters.iter().map(|it| it.name.as_str()));
                let advice = spelling::suggestion(name, &known);
                bail!("{function}: the argument `{name}` is not supported; {advice}");
            }
            // In Salt, these apply to everything that the state runs or creates.
            let is_ignored = name == "umask" || name == "runas" && *value != "root";
            ensure!(
                !is_ignored || value.is_null(),
                "{function}: the argument `{name}` is not supported"
            );
        }
        for name in parameters.iter().filter(|it| it.is_required).map(|it| it.name.as_str()) {
            let is_supplied =
                name == "saltenv" || name.starts_with("__") || ENGINE_ARGUMENTS.contains(&name);
            ensure!(is_supplied || arguments.contains_key(name), "{function}: `{name}` is missing");
        }
        Ok(())
    }

    fn apply(&self, arguments: &Map, context: &Context<'_>) -> Result<Outcome> {
        self.check(arguments)?;
        self.run(&self.function, arguments, context.chunk.to_low_data(), context)
    }

    fn react(&self, arguments: &Map, context: &Context<'_>) -> Option<Result<Outcome>> {
        let react = || {
            let name = format!("{}.mod_watch", self.module());
            let function = self.ctx.resolve(Kind::States, &name)?;
            let function = function.with_context(|| format!("{name} no longer loads"))?;
            let (mut arguments, mut low) = (arguments.clone(), context.chunk.to_low_data());
            arguments.insert("sfun", low["fun"].clone());
            low["sfun"] = std::mem::replace(&mut low["fun"], "mod_watch".into());
            let changed = Value::from_iter(context.changed.iter().map(|it| it.to_low_data()));
            low["__reqs__"] = Value::from_iter([("watch".to_owned(), changed)]);
            arguments.insert("__reqs__", low["__reqs__"].clone());
            self.run(&function, &arguments, low, context)
        };
        self.has_reaction().then(react)
    }
}

fn outcome(returned: Value) -> Result<Outcome> {
    let Value::Object(mut returned) = returned else { bail!("it is not a dict") };
    let keys = ["name", "result", "changes", "comment"];
    let missing = Vec::from_iter(keys.into_iter().filter(|key| !returned.contains_key(key)));
    ensure!(missing.is_empty(), "it has no `{}`", missing.join("`, `"));
    let Some(Value::Object(changes)) = returned.remove("changes") else {
        bail!("its `changes` is not a dict");
    };
    let lines = |value: &Value| match value {
        Value::Null => Vec::new(),
        Value::Array(lines) => Vec::from_iter(lines.iter().map(text)),
        line => vec![text(line)],
    };
    Ok(Outcome {
        result: Some(&returned["result"]).filter(|it| !it.is_null()).map(is_true),
        comment: lines(&returned["comment"]).join("\n"),
        changes,
        warnings: lines(&returned["warnings"]),
    })
}
