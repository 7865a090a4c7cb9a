//! This host as the state engine's runtime.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brine_runtime::clock::Timestamp;
use brine_runtime::function::Return;
use brine_runtime::terminal::sanitize;
use brine_sls::render::Gpg;
use brine_sls::settings::TreeSettings;
use brine_sls::tree::{Content, Tree};
use brine_states::{Chunk, Options, Outcome, Runtime, ThreadGuard, Url};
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
use crate::exec::{BlockingContext, RunSnapshot, SnapshotError};

/// One state run on this host.
pub(super) struct HostRuntime {
    ctx: BlockingContext,
    snapshot: Arc<RunSnapshot>,
    tokio: Handle,
}

impl HostRuntime {
    /// Opens the run's files and compiles its pillar.
    pub(super) fn open(
        ctx: &BlockingContext,
        saltenv: Option<String>,
        pillarenv: Option<&str>,
        options: &Options,
    ) -> Result<Self, SnapshotError> {
        let ctx = ctx.with_snapshot(saltenv, pillarenv, &options.pillar, options.test)?;
        let snapshot = ctx.call_ctx.snapshot.clone().context("the run has no files")?;
        Ok(Self { ctx, snapshot, tokio: Handle::current() })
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
        self.snapshot.invalidate_grains();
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

    fn has_function(&self, name: &str) -> bool {
        self.ctx.call_ctx.functions.contains(name)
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

    fn path_exists(&self, path: &str) -> bool {
        Path::new(path).exists()
    }

    fn fire_event(&self, name: &str, result: &Value) -> Result<()> {
        let ctx = &self.ctx.call_ctx;
        ensure!(!ctx.is_local(), "--local uses no master");
        let jid = ctx.jid.unwrap_or(Jid(Timestamp::now().0));
        let tag = format!(
            "salt/state_result/{jid}/{}/{}",
            escape_tag_part(&ctx.settings.id),
            sanitize(name)
        );
        // An event that no master has received yet is in the outbox, which counts as sent.
        self.ctx.call_with("event.fire_master", [json!({"ret": result}), tag.into()], []).map(drop)
    }

    fn find_state(&self, name: &str) -> Result<Box<dyn brine_states::StateFunction>> {
        self.ctx.call_ctx.states.find(name, &self.ctx)
    }

    fn track_effects(&self, chunk: &Chunk, apply: &dyn Fn() -> Outcome) -> Outcome {
        let (mut outcome, effects) = Effects::capture(apply);
        // A file state that fails halfway still reports what it changed.
        if chunk.module == "file" && outcome.has_failed() && !outcome.has_changes() {
            outcome.changes = effects.changes;
        }
        outcome.warnings.extend(effects.warnings);
        outcome
    }

    fn functions_called_by(&self, chunk: &Chunk) -> Vec<String> {
        modules::called_functions(chunk)
    }

    fn check_sources(&self, chunk: &Chunk, open: &dyn Fn(&str) -> Option<Content>) -> Result<()> {
        modules::ensure_no_self_source(chunk, open)
    }
}
