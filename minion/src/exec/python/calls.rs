//! Finds and calls functions that may be Python's. A name is custom, else built in, else Salt's.

use std::sync::Arc;

use anyhow::{Result, ensure};
use brine_python::{Error, Failure, Function, Kind, Origin, Request, Script};
use brine_runtime::function::{Return, not_available};
use brine_runtime::locked::Locked;
use brine_runtime::python::is_true;
use brine_sls::template::PythonSource;
use brine_states::ImportFailure;
use brine_wire::Call;
use brine_wire::value::{Map, Value};

use super::Python;
use super::host::{MinionHost, RunningState};
use crate::client::CallOrigin;
use crate::exec::{BlockingContext, CallContext};

/// There is no such function, so nothing has run.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct NotAvailable(String);

impl CallContext {
    /// The Python of this job, or outside a job, a new session with the code that was last synced.
    pub(crate) fn python(&self) -> Python {
        let extensions = &self.settings.extensions;
        let new = || Python::new(extensions.pool.session(extensions.current()));
        self.python.clone().unwrap_or_else(new)
    }

    pub(super) fn has_builtin(&self, kind: Kind, name: &str) -> bool {
        match kind {
            Kind::Modules => self.functions.contains(name),
            Kind::States => self.states.contains(name),
            _ => false,
        }
    }

    pub(crate) fn builtin_names(&self, kind: Kind) -> Vec<String> {
        match kind {
            Kind::Modules => self.functions.names(),
            Kind::States => self.states.names(),
            _ => Vec::new(),
        }
    }

    /// Fails if `disable_modules` covers the function or the state.
    pub(super) fn check_enabled(&self, kind: Kind, name: &str) -> Result<()> {
        match kind {
            Kind::Modules => self.settings.disabled.check(name),
            Kind::States => self.settings.disabled.check_state(name),
            _ => Ok(()),
        }
    }

    /// Whether the name is built in, and no custom module can replace it.
    pub(crate) fn is_surely_builtin(&self, kind: Kind, name: &str) -> bool {
        self.has_builtin(kind, name) && !self.python().may_override(kind, name)
    }

    /// The keywords that Salt adds for a job's function if it takes `**kwargs`.
    fn job_keywords(&self, call: &Call) -> Map {
        if matches!(self.origin, CallOrigin::Internal) {
            return Map::new();
        }
        let mut keywords = Map::new();
        keywords.insert("__pub_fun", call.function.as_str().into());
        keywords.insert("__pub_arg", call.as_list().into());
        keywords.insert("__pub_pid", u64::from(std::process::id()).into());
        keywords.extend(self.jid.map(|jid| ("__pub_jid", jid.to_string().into())));
        if let Some(meta) = &self.job_meta {
            keywords.insert("__pub_tgt", meta.tgt.as_str().into());
            keywords.insert("__pub_tgt_type", meta.tgt_type.as_str().into());
            keywords.insert("__pub_user", meta.user.as_str().into());
        }
        keywords
    }
}

impl BlockingContext {
    /// Describes a function or a state, or returns `None` if the built-in one applies. The error
    /// for an unknown name is a [`NotAvailable`].
    pub(crate) fn resolve(&self, kind: Kind, name: &str) -> Result<Option<Arc<Function>>> {
        if let Some(managed) = self.call_ctx.managed() {
            return match managed.has_function(&self.call_ctx, name) {
                true => Ok(None),
                false => {
                    Err(NotAvailable(format!("'{name}' is not available for {}.", managed.name))
                        .into())
                }
            };
        }
        if self.call_ctx.is_surely_builtin(kind, name) {
            return Ok(None);
        }
        self.call_ctx.check_enabled(kind, name).map_err(|why| NotAvailable(why.to_string()))?;
        let (python, key) = (self.call_ctx.python(), (kind, name.to_owned()));
        if let Some(known) = python.described.locked().get(&key) {
            return Ok(Some(known.clone()));
        }
        let found = python.session.describe(&MinionHost::new(self, &python), kind, name);
        let found = self.unless_builtin(kind, found)?.map(Arc::new);
        python.described.locked().extend(found.clone().map(|function| (key, function)));
        Ok(found)
    }

    /// Describes one of Salt's functions or states even if its module does not load on this host.
    pub(crate) fn declared_by_salt(&self, kind: Kind, name: &str) -> Option<Function> {
        self.call_ctx.check_enabled(kind, name).ok()?;
        let python = self.call_ctx.python();
        python.session.describe_declared(&MinionHost::new(self, &python), kind, name).ok()
    }

    /// Runs an execution function, or returns `None` if the built-in one applies.
    pub(in crate::exec) fn call_python(&self, call: &Call) -> Result<Option<Return>> {
        if self.call_ctx.is_surely_builtin(Kind::Modules, &call.function) {
            return Ok(None);
        }
        let optional = self.call_ctx.job_keywords(call);
        let mut outcome =
            self.request(&Request { optional, ..Request::new(Kind::Modules, call) }, None)?;
        // As in Salt, a job also fails if its return says so.
        if let Some(Return { value: Value::Object(map), retcode: retcode @ 0 }) = &mut outcome
            && !matches!(self.call_ctx.origin, CallOrigin::Internal)
            && ["result", "success"].iter().any(|key| map.get(key).is_some_and(|it| !is_true(it)))
        {
            *retcode = 1;
        }
        Ok(outcome)
    }

    /// Runs a Python function of any kind, or returns `None` if the built-in one applies.
    pub(crate) fn request(
        &self,
        request: &Request<'_>,
        state: Option<RunningState<'_>>,
    ) -> Result<Option<Return>> {
        let python = self.call_ctx.python();
        let host = MinionHost { state, ..MinionHost::new(self, &python) };
        self.unless_builtin(request.kind, python.session.call(&host, request))
    }

    /// The `py` renderer.
    pub(crate) fn render_python(&self, source: &PythonSource<'_>) -> Result<Value> {
        ensure!(
            self.call_ctx.managed().is_none(),
            "a resource's states cannot use Python, which would run on the managing minion"
        );
        let python = self.call_ctx.python();
        let variables = source.variables.clone();
        let script = Script { path: source.path, source: source.text, variables };
        Ok(python.session.render(&MinionHost::new(self, &python), &script)?)
    }

    /// The Python functions of one origin, and optionally of one module.
    pub(crate) fn list_python(
        &self,
        kind: Kind,
        origin: Origin,
        module: Option<&str>,
    ) -> Result<Vec<Function>> {
        let python = self.call_ctx.python();
        let mut all = python.session.list(&MinionHost::new(self, &python), kind, origin, module)?;
        all.retain(|function| self.call_ctx.check_enabled(kind, &function.name).is_ok());
        Ok(all)
    }

    pub(crate) fn import_failures(&self) -> Result<Vec<ImportFailure>> {
        let python = self.call_ctx.python();
        let failures = python.session.import_failures(&MinionHost::new(self, &python))?;
        let describe = |(file, failure): (String, Failure)| {
            let names = python.code().names(&file).into_iter().map(str::to_owned).collect();
            ImportFailure { file, names, error: failure.to_string() }
        };
        Ok(failures.into_iter().map(describe).collect())
    }

    fn unless_builtin<T>(&self, kind: Kind, answer: Result<T, Error>) -> Result<Option<T>> {
        match answer {
            Ok(answer) => Ok(Some(answer)),
            Err(Error::Absent { name, .. }) if self.call_ctx.has_builtin(kind, &name) => Ok(None),
            Err(Error::Absent { name, reason: None }) => {
                let module = name.split('.').next().unwrap_or_default();
                let custom = self.list_python(kind, Origin::Custom, Some(module));
                let mut known = self.call_ctx.builtin_names(kind);
                known.extend(custom.into_iter().flatten().map(|function| function.name));
                let why = not_available(&name, known.iter().map(String::as_str));
                Err(NotAvailable(why.to_string()).into())
            }
            Err(error @ Error::Absent { .. }) => Err(NotAvailable(error.to_string()).into()),
            Err(error) => Err(error.into()),
        }
    }
}
