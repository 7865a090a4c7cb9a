//! A resource as the state engine's runtime. Nothing here acts on the minion's own host: every
//! function goes through the resource's context.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brine_matchers::Entity;
use brine_runtime::function::Return;
use brine_runtime::python;
use brine_sls::render::Gpg;
use brine_sls::settings::TreeSettings;
use brine_sls::template::{Functions, PythonSource};
use brine_sls::top_resources;
use brine_sls::tree::Tree;
use brine_states::{
    Chunk, CompiledRun, ImportFailure, Origin, Runtime, StateFunction, ThreadGuard, Url, Withheld,
};
use brine_wire::Call;
use brine_wire::minion::pillar::Revision;
use brine_wire::value::{Map, Value};
use tokio::runtime::Handle;

use super::driver;
use crate::exec::{BlockingContext, RunSnapshot};
use crate::resources::BackendKind;
use crate::states::runtime::fire_event;

pub(super) struct ResourceRuntime {
    pub(super) ctx: BlockingContext,
    snapshot: Arc<RunSnapshot>,
    tokio: Handle,
}

impl ResourceRuntime {
    /// `ctx` must have a snapshot and a managed resource.
    pub(super) fn new(ctx: BlockingContext) -> Result<Self> {
        let snapshot = ctx.call_ctx.snapshot.clone().context("the run has no files")?;
        Ok(Self { ctx, snapshot, tokio: Handle::current() })
    }
}

impl Runtime for ResourceRuntime {
    fn is_test(&self) -> bool {
        self.snapshot.test
    }

    fn check_cancelled(&self) -> Result<()> {
        self.ctx.cancellation.check()
    }

    fn sleep(&self, length: Duration) -> Result<()> {
        brine_system::Exec::sleep(&self.ctx, length)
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

    /// A driver's resource has the grains of its inventory throughout a run.
    fn invalidate_grains(&self) {}

    fn saltenv(&self) -> Option<&str> {
        self.snapshot.saltenv.as_deref()
    }

    /// Only an agent combines `pkg` states.
    fn tree_settings(&self) -> TreeSettings {
        let settings = self.snapshot.files.tree_settings(&self.ctx.call_ctx.settings.tree);
        TreeSettings { state_aggregate: None, ..settings }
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
        self.ctx.function_origin(name)
    }

    fn may_override(&self, _: &str) -> bool {
        false
    }

    fn run_python(&self, source: &PythonSource<'_>) -> Result<Value> {
        self.ctx.render_python(source)
    }

    fn reload_modules(&self) {}

    fn read_only_python(&self, _: Arc<Withheld>) -> Arc<dyn Functions> {
        Arc::new(self.ctx.clone())
    }

    fn import_failures(&self) -> Result<Vec<ImportFailure>> {
        Ok(Vec::new())
    }

    fn bypass_warning(&self, _: &Chunk) -> Option<String> {
        None
    }

    fn call(&self, call: &Call) -> Result<Return> {
        self.ctx.call(call)
    }

    fn call_as_condition(&self, call: &Call) -> Result<Return> {
        self.ctx.call(call)
    }

    fn command_succeeds(&self, command: &str, options: &Map) -> Result<bool> {
        let status = self.ctx.call_with("cmd.retcode", [command.into()], options.clone())?.value;
        ensure!(status.is_integer(), "cmd.retcode returned {}", python::text(&status));
        Ok(status.as_i64() == Some(0))
    }

    fn check_command_options(&self, _: &Map) -> Result<()> {
        Ok(())
    }

    fn can_satisfy_command_options(&self, _: &Map) -> bool {
        true
    }

    fn path_exists(&self, path: &str) -> Result<bool> {
        let exists = self.ctx.call_with("file.file_exists", [path.into()], [])?.value;
        exists.as_bool().context("file.file_exists returned neither True nor False")
    }

    fn fire_event(&self, name: &str, result: &Value) -> Result<()> {
        fire_event(&self.ctx, name, result)
    }

    fn find_state(&self, name: &str) -> Result<Box<dyn StateFunction>> {
        let managed = self.ctx.call_ctx.managed().context("the run is for no resource")?;
        let builtin = || self.ctx.call_ctx.states.find(name, &self.ctx);
        let declared = match &managed.backend.kind {
            // The compiler needs only to know whether it reacts. The agent applies it.
            BackendKind::Ssh(_) => {
                return Ok(driver::described(name, builtin()?.has_reaction(), &self.ctx));
            }
            BackendKind::Driver(it) => it.settings.states.as_ref().and_then(|all| all.get(name)),
            BackendKind::Inventory => None,
        };
        if let Some(declared) = declared {
            return Ok(driver::state(name, declared.clone(), &self.ctx));
        }
        // These do nothing but call functions, which go to the resource.
        ensure!(
            name.starts_with("test.") || name.starts_with("module."),
            "State '{name}' is not available for resources of type {}, whose `driver_states` do \
             not list it.",
            managed.name.rtype
        );
        builtin()
    }

    fn matches_in_top(&self, matcher: &str, target: &str) -> Option<Result<bool>> {
        let managed = self.ctx.call_ctx.managed()?;
        // Only the inventory's grains count, as in a job's target.
        let (name, grains) = (&managed.name, managed.record.grains(&managed.name.rtype));
        let entity = Entity::new(&name.id, &name.rtype, &name.minion, Some(&grains));
        Some(top_resources::selects(matcher, target, &self.ctx.call_ctx.nodegroups(), &entity))
    }

    fn apply_elsewhere(&self, run: &CompiledRun) -> Option<Result<Return>> {
        self.ctx.call_ctx.managed()?.remote.get()?.apply(&self.ctx, run)
    }
}
