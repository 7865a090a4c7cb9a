//! One state run for one resource.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use brine_runtime::function::Return;
use brine_runtime::python;
use brine_states::{CompiledRun, Options, Selection, StateCommand, StateError, execute};

use super::driver::DriverRemote;
use super::host::{HostRemote, failure};
use super::runtime::ResourceRuntime;
use crate::exec::resource::Remote;
use crate::exec::{BlockingContext, CallContext, PILLAR_FAILURE, RunRequest, SnapshotError};
use crate::resources::BackendKind;
use crate::states::lock::ResourceLock;
use crate::states::runtime::{HostRuntime, not_run};

/// Neither the job's target nor a top file names the resource, so it is skipped.
#[derive(Debug, thiserror::Error)]
#[error("no top file names this resource")]
pub(super) struct NotInTop;

/// Runs a state command for the resource of `ctx`.
pub(in crate::states) async fn run_command(
    command: StateCommand,
    options: Options,
    ctx: CallContext,
) -> Result<Return> {
    let takes_lock = command.applies_states() && !options.concurrent;
    let queue = takes_lock.then(|| options.queues(&ctx.settings.states));
    let lock = match lock(&ctx, queue).await {
        Ok(lock) => lock,
        Err(error) => return Ok(not_run(vec![format!("{error:#}")], 1)),
    };
    let work = move |ctx: &BlockingContext| {
        // The thread owns the lock, because it outlives a killed job.
        let _lock = lock;
        match run(ctx, &command, options, queue) {
            Err(error) if !error.is::<NotInTop>() => {
                let is_pillar = matches!(error.downcast_ref(), Some(SnapshotError::NoPillar(_)));
                let messages = match error.downcast::<StateError>() {
                    Ok(error) => error.into_messages(),
                    Err(error) => vec![format!("{error:#}")],
                };
                Ok(not_run(messages, if is_pillar { PILLAR_FAILURE } else { 1 }))
            }
            outcome => outcome,
        }
    };
    ctx.blocking(work).await
}

/// Applies a run that the managing minion has compiled. The lock here outlasts a lost connection.
pub(crate) async fn apply_as_agent(
    run: CompiledRun,
    queue: Option<bool>,
    ctx: CallContext,
) -> Result<Return> {
    let lock = lock(&ctx, queue).await?;
    let work = move |ctx: &BlockingContext| {
        let _lock = lock;
        run.apply(Arc::new(HostRuntime::new(ctx.clone())?))
    };
    ctx.blocking(work).await
}

async fn lock(ctx: &CallContext, queue: Option<bool>) -> Result<Option<ResourceLock>> {
    let (Some(name), Some(queue)) = (ctx.resource_name(), queue) else { return Ok(None) };
    ResourceLock::acquire(&ctx.settings.paths, name, queue).await.map(Some)
}

/// The top files are evaluated before the resource is touched.
fn run(
    ctx: &BlockingContext,
    command: &StateCommand,
    mut options: Options,
    queue: Option<bool>,
) -> Result<Return> {
    let settings = &ctx.call_ctx.settings.states;
    let managed = ctx.call_ctx.managed().context("the call is for no resource")?;
    let request = RunRequest {
        saltenv: command.saltenv(&options, settings),
        pillarenv: options.pillarenv(settings),
        overrides: options.pillar.clone(),
        test: options.test,
    };
    let runtime = Arc::new(ResourceRuntime::new(ctx.with_snapshot(&request)?)?);
    let mut has_states = !matches!(command, StateCommand::ShowTop | StateCommand::ShowUsage);
    if matches!(command.selection(), None | Some(Selection::Top)) {
        let top = execute(&StateCommand::ShowTop, &options, settings, runtime.clone())?.value;
        let selected = top.as_object().into_iter().flatten().map(|(environment, names)| {
            let names = names.as_array().into_iter().flatten().map(python::text);
            (environment.to_string(), names.collect())
        });
        let selected: Vec<(String, Vec<String>)> = selected.collect();
        if selected.is_empty() && !managed.is_named {
            bail!(NotInTop);
        }
        if selected.is_empty() && command.applies_states() {
            bail!("no top file gives {} any state; only a target with T@ can", managed.name);
        }
        has_states &= !selected.is_empty();
        options.top_selection = Some(selected);
    }
    if has_states {
        let remote: Box<dyn Remote> = match &managed.backend.kind {
            BackendKind::Ssh(_) => match HostRemote::for_run(&runtime.ctx, &request, queue) {
                Ok(host) => Box::new(host),
                Err(error) => return Ok(failure(error)),
            },
            BackendKind::Driver(_) | BackendKind::Inventory => Box::new(DriverRemote),
        };
        managed.remote.get_or_init(|| remote);
    }
    Ok(execute(command, &options, settings, runtime)?)
}
