//! This host as the state engine's runtime.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use brine_python::{Function, Kind};
use brine_runtime::clock::Timestamp;
use brine_runtime::function::Return;
use brine_runtime::locked::Locked;
use brine_runtime::terminal::sanitize;
use brine_sls::render::Gpg;
use brine_sls::settings::TreeSettings;
use brine_sls::template::{Functions, PythonSource};
use brine_sls::tree::{Content, Tree};
use brine_states::{Chunk, ImportFailure, Origin, Outcome, Runtime, ThreadGuard, Url, Withheld};
use brine_system::Exec;
use brine_system::command::Invocation;
use brine_system::filesystem::Effects;
use brine_wire::Call;
use brine_wire::minion::events::escape_tag_part;
use brine_wire::minion::jobs::Jid;
use brine_wire::minion::pillar::Revision;
use brine_wire::value::{Map, Value, json};
use tokio::runtime::Handle;

use super::modules;
use super::python::{Initialized, PythonState};
use crate::exec::python::{self, NotAvailable, Python};
use crate::exec::{BlockingContext, RunSnapshot};
use crate::resources::agent::protocol::Question;

/// The state modules that use an execution module of another name in Salt.
const EXECUTION_MODULES: &[(&str, &str)] = &[
    ("alias", "aliases"),
    ("host", "hosts"),
    ("pkgrepo", "pkg"),
    ("ssh_auth", "ssh"),
    ("ssh_known_hosts", "ssh"),
];

/// One state run on this host.
pub(super) struct HostRuntime {
    pub(super) ctx: BlockingContext,
    pub(super) snapshot: Arc<RunSnapshot>,
    /// Whether this is `state.check`, for which a module of Salt's counts even if an earlier state
    /// has to install what it needs.
    pub(super) is_check: bool,
    tokio: Handle,
    initialized: Initialized,
    /// By execution module, the built-in functions that custom ones replace.
    overridden: Mutex<BTreeMap<String, Vec<String>>>,
    /// About the run as a whole.
    warnings: Mutex<Vec<String>>,
}

impl HostRuntime {
    /// `ctx` must have a snapshot.
    pub(super) fn new(ctx: BlockingContext) -> Result<Self> {
        let snapshot = ctx.call_ctx.snapshot.clone().context("the run has no files")?;
        let (initialized, overridden, warnings) = Default::default();
        let (is_check, tokio) = (false, Handle::current());
        Ok(Self { ctx, snapshot, is_check, tokio, initialized, overridden, warnings })
    }

    pub(super) fn warn(&self, warning: String) {
        tracing::warn!("{warning}");
        self.warnings.locked().push(warning);
    }

    /// The warnings about the run as a whole, including the failures of its `_grains`.
    pub(super) fn warnings(&self) -> Vec<String> {
        let failures = self.snapshot.custom_grains().unwrap_or_default().failures;
        let failures = failures
            .iter()
            .map(|it| python::grains::warning(it.lines().next().unwrap_or_default()));
        failures.chain(self.warnings.locked().clone()).collect()
    }

    fn declared_by_salt(&self, kind: Kind, name: &str) -> Option<Arc<Function>> {
        self.is_check.then(|| self.ctx.declared_by_salt(kind, name)).flatten().map(Arc::new)
    }

    fn overridden_in(&self, module: &str) -> Vec<String> {
        if let Some(known) = self.overridden.locked().get(module) {
            return known.clone();
        }
        let custom =
            self.ctx.list_python(Kind::Modules, brine_python::Origin::Custom, Some(module));
        let mut names = Vec::from_iter(custom.into_iter().flatten().map(|function| function.name));
        names.retain(|name| self.ctx.call_ctx.functions.contains(name));
        self.overridden.locked().insert(module.into(), names.clone());
        names
    }
}

impl Runtime for HostRuntime {
    fn is_test(&self) -> bool {
        self.snapshot.test
    }

    fn check_cancelled(&self) -> Result<()> {
        self.ctx.cancellation.check()
    }

    fn sleep(&self, length: Duration) -> Result<()> {
        self.ctx.sleep(length)
    }

    fn enter_thread(&self) -> Box<dyn ThreadGuard + '_> {
        Box::new(self.tokio.enter())
    }

    fn opts(&self) -> &Map {
        &self.snapshot.settings
    }

    fn pillar(&self) -> Arc<dyn AsRef<Map>> {
        self.snapshot.pillar()
    }

    fn reload_pillar(&self) -> Result<()> {
        self.ctx.reload_pillar()
    }

    fn pillar_revision(&self) -> &Revision {
        self.snapshot.pillar_revision()
    }

    fn grains(&self) -> Result<Arc<Map>> {
        self.ctx.grains()
    }

    fn invalidate_grains(&self) {
        if let Err(error) = self.ctx.reload_grains() {
            self.warn(format!("`reload_grains` failed: {error:#}"));
        }
    }

    fn saltenv(&self) -> Option<&str> {
        self.snapshot.saltenv.as_deref()
    }

    fn tree_settings(&self) -> TreeSettings {
        self.snapshot.files.tree_settings(&self.ctx.call_ctx.settings.tree)
    }

    fn environments(&self) -> Vec<&str> {
        self.snapshot.files.environments().collect()
    }

    fn revision(&self, environment: &str) -> Option<&Revision> {
        self.snapshot.files.revision(environment)
    }

    fn files(&self, environment: &str) -> Result<Arc<dyn Tree>> {
        self.snapshot.files.tree(environment)
    }

    fn prefetch(&self, urls: Vec<Url>) {
        self.snapshot.files.prefetch(urls);
    }

    fn gpg(&self) -> Gpg {
        self.ctx.call_ctx.settings.pillar.gpg()
    }

    fn function_origin(&self, name: &str) -> Option<Origin> {
        let declared = || self.declared_by_salt(Kind::Modules, name).map(|_| Origin::Salt);
        self.ctx.function_origin(name).or_else(declared)
    }

    fn may_override(&self, name: &str) -> bool {
        Functions::may_override(&self.ctx, name)
    }

    fn run_python(&self, source: &PythonSource<'_>) -> Result<Value> {
        self.ctx.render_python(source)
    }

    fn reload_modules(&self) {
        self.overridden.locked().clear();
        self.ctx.call_ctx.python().reload();
    }

    fn read_only_python(&self, withheld: Arc<Withheld>) -> Arc<dyn Functions> {
        let mut ctx = self.ctx.clone();
        let code = ctx.call_ctx.python().code().clone();
        let session = ctx.call_ctx.settings.extensions.pool.session(code);
        ctx.call_ctx.python = Some(Python::read_only(session, withheld));
        Arc::new(ctx)
    }

    fn import_failures(&self) -> Result<Vec<ImportFailure>> {
        self.ctx.import_failures()
    }

    fn bypass_warning(&self, chunk: &Chunk) -> Option<String> {
        let renamed = EXECUTION_MODULES.iter().find(|(state, _)| *state == chunk.module);
        let module = renamed.map_or(chunk.module.as_str(), |(_, module)| *module);
        if !self.ctx.call_ctx.python().code().has(Kind::Modules) || module == "test" {
            return None;
        }
        let state = chunk.full_function();
        if !matches!(self.ctx.resolve(Kind::States, &state), Ok(None)) {
            return None;
        }
        let names = self.overridden_in(module).join(", ");
        (!names.is_empty()).then(|| {
            format!("{state} is built in, and unlike Salt's may not call the custom {names}")
        })
    }

    fn call(&self, call: &Call) -> Result<Return> {
        self.ctx.call(call)
    }

    fn call_as_condition(&self, call: &Call) -> Result<Return> {
        self.ctx.call_as_condition(call)
    }

    fn command_succeeds(&self, command: &str, options: &Map) -> Result<bool> {
        let output = self.ctx.shell(command, options)?;
        output.ensure_finished()?;
        Ok(output.succeeded())
    }

    fn check_command_options(&self, options: &Map) -> Result<()> {
        Invocation::check_options(options)
    }

    fn can_satisfy_command_options(&self, options: &Map) -> bool {
        Invocation::can_satisfy_options(options)
    }

    fn path_exists(&self, path: &str) -> Result<bool> {
        Ok(Path::new(path).exists())
    }

    fn fire_event(&self, name: &str, result: &Value) -> Result<()> {
        fire_event(&self.ctx, name, result)
    }

    fn find_state(&self, name: &str) -> Result<Box<dyn brine_states::StateFunction>> {
        let declared = |error| self.declared_by_salt(Kind::States, name).map(Some).ok_or(error);
        match self.ctx.resolve(Kind::States, name).or_else(declared) {
            Ok(None) => self.ctx.call_ctx.states.find(name, &self.ctx),
            Ok(Some(function)) => {
                let (ctx, initialized) = (self.ctx.clone(), self.initialized.clone());
                Ok(Box::new(PythonState { function, ctx, initialized }))
            }
            Err(error) if error.is::<NotAvailable>() => Err(anyhow!("State {error}")),
            Err(error) => Err(error),
        }
    }

    fn track_effects(&self, chunk: &Chunk, apply: &dyn Fn() -> Outcome) -> Outcome {
        let (mut outcome, effects) = Effects::capture(apply);
        // A file state that fails halfway still reports what it changed.
        if chunk.module == "file" && outcome.has_failed() && !outcome.has_changes() {
            outcome.changes = effects.changes;
        }
        outcome.warnings.extend(effects.warnings);
        outcome.warnings.extend(self.bypass_warning(chunk).map(|warning| warning + "."));
        outcome
    }

    fn functions_called_by(&self, chunk: &Chunk) -> Vec<String> {
        modules::called_functions(chunk)
    }

    fn check_sources(&self, chunk: &Chunk, open: &dyn Fn(&str) -> Option<Content>) -> Result<()> {
        modules::ensure_no_self_source(chunk, open)
    }
}

/// Sends a state's result. A resource's is sent by its minion, with `type:id` before the name.
pub(super) fn fire_event(ctx: &BlockingContext, name: &str, result: &Value) -> Result<()> {
    if let Some(host) = ctx.call_ctx.on_host() {
        let question = Question::Event { name: name.into(), result: result.clone() };
        return host.manager.ask::<()>(question).map(drop);
    }
    ensure!(!ctx.call_ctx.is_local(), "--local uses no master");
    let jid = ctx.call_ctx.jid.unwrap_or(Jid(Timestamp::now().0));
    let resource = ctx.call_ctx.resource_name().map(|it| format!("{it}/")).unwrap_or_default();
    let tag = format!(
        "salt/state_result/{jid}/{}/{resource}{}",
        escape_tag_part(&ctx.call_ctx.settings.id),
        sanitize(name)
    );
    let mut ctx = ctx.clone();
    ctx.call_ctx.resource = None;
    // An event that no master has received yet is in the outbox, which counts as sent.
    ctx.call_with("event.fire_master", [json!({"ret": result}), tag.into()], []).map(drop)
}

/// The return of a run that did not start.
pub(super) fn not_run(messages: Vec<String>, retcode: i32) -> Return {
    Return { value: messages.into(), retcode }
}
