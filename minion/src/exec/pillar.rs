//! The pillar of a call, and the masking of its secrets. The daemon caches the latest pillar in
//! memory, never on disk.

use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Result;
use brine_python::Kind;
use brine_runtime::daemon::blocking;
use brine_runtime::locked::Locked;
use brine_runtime::secrets;
use brine_sls::pillar::{self, Subject};
use brine_transport::Sender;
use brine_wire::value::{Map, Value};
use brine_wire::{Call, ToMaster};

use super::restrictions::restrictions_in;
use super::{CallContext, DaemonHandles, Process, grains};
use crate::client::{
    CallOrigin, CompiledPillar, PillarError, announce_grains, download_pillar,
    download_resource_pillar,
};
use crate::resources::agent::Manager;
use crate::resources::agent::protocol::{PillarAnswer, Question};

/// The daemon's cached pillar. It is empty until the first fetch, and after a compile failure.
#[derive(Clone, Default)]
pub(crate) struct PillarCache {
    values: Arc<Mutex<Option<Arc<CompiledPillar>>>>,
    /// The restrictions of the last pillar that compiled, so that a later compile failure does not
    /// lift them.
    restrictions: Arc<Mutex<Map>>,
    /// Held from the request until the result is stored, so that an older pillar never replaces a
    /// newer one.
    fetch_lock: Arc<tokio::sync::Mutex<()>>,
    replaced: tokio::sync::watch::Sender<()>,
}

impl PillarCache {
    /// Returns the value of a top-level key, or null if it is missing. `None` if no pillar is
    /// cached.
    pub(crate) fn get_key(&self, key: &str) -> Option<Value> {
        Some(self.values().as_ref()?.values.get(key).cloned().unwrap_or_default())
    }

    /// Returns the cached pillar without fetching.
    pub(crate) fn get(&self) -> Option<Arc<CompiledPillar>> {
        self.values().clone()
    }

    pub(crate) fn restrictions(&self) -> Map {
        self.restrictions.locked().clone()
    }

    /// Returns a receiver that is notified of each new pillar.
    pub(crate) fn subscribe(&self) -> tokio::sync::watch::Receiver<()> {
        self.replaced.subscribe()
    }

    /// Waits for a first fetch that is in progress. Until it ends, the minion does not know which
    /// secrets to mask.
    pub(crate) async fn await_first(&self) {
        if self.values().is_none() {
            drop(self.fetch_lock.lock().await);
        }
    }

    fn values(&self) -> MutexGuard<'_, Option<Arc<CompiledPillar>>> {
        self.values.locked()
    }

    /// Fetches a pillar and caches it. The caller must hold `fetch_lock`.
    async fn replace(&self, ctx: &CallContext) -> Result<Arc<CompiledPillar>> {
        // The cached pillar outlives the job that asks for it, so it has the latest commits.
        let mut ctx = ctx.clone();
        ctx.pinned_part = None;
        let fetched = fetch(&ctx, None).await.map(Arc::new);
        match &fetched {
            Ok(pillar) => {
                *self.restrictions.locked() = restrictions_in(&pillar.values);
                *self.values() = Some(pillar.clone());
            }
            Err(PillarError::Compile(_)) => *self.values() = None,
            Err(PillarError::Unavailable(_)) => {}
        }
        self.replaced.send_if_modified(|()| fetched.is_ok());
        Ok(fetched?)
    }
}

/// Returns the daemon's cached pillar. Fetches one if the cache is empty, if this is not the
/// daemon, or if a specific environment is requested.
pub(crate) async fn current(
    ctx: &CallContext,
    environment: Option<String>,
) -> Result<Arc<CompiledPillar>> {
    let (Process::Daemon(DaemonHandles { pillar: cache, .. }), None, None, None) =
        (&ctx.process, &environment, &ctx.snapshot, &ctx.resource)
    else {
        return fresh(ctx, environment).await;
    };
    if let Some(values) = cache.get() {
        return Ok(values);
    }
    let _guard = cache.fetch_lock.lock().await;
    match cache.get() {
        Some(values) => Ok(values),
        None => cache.replace(ctx).await,
    }
}

/// Returns a newly compiled pillar, except in a state run, which uses one pillar throughout.
pub(crate) async fn fresh(
    ctx: &CallContext,
    environment: Option<String>,
) -> Result<Arc<CompiledPillar>> {
    match (&ctx.snapshot, &environment) {
        (Some(run), None) => Ok(run.pillar()),
        _ => Ok(Arc::new(fetch(ctx, environment).await?)),
    }
}

pub(crate) async fn refresh(ctx: &CallContext) -> Result<Arc<CompiledPillar>> {
    let Process::Daemon(DaemonHandles { pillar: cache, .. }) = &ctx.process else {
        return Ok(Arc::new(fetch(ctx, None).await?));
    };
    let _guard = cache.fetch_lock.lock().await;
    cache.replace(ctx).await
}

/// Refreshes the daemon's pillar after the grains change. A failure is only logged, and does not
/// undo the change.
pub(crate) async fn refresh_after_grains_change(ctx: &CallContext, wanted: Option<bool>) {
    if wanted != Some(false)
        && matches!(ctx.process, Process::Daemon(_))
        && let Err(error) = refresh(ctx).await
    {
        tracing::warn!("the grains have changed, but {error:#}");
    }
}

/// Fills the cache when a session starts, so that the daemon still has a pillar if its masters go
/// offline.
pub(crate) async fn fetch_first(ctx: CallContext) {
    if let Err(error) = current(&ctx, None).await {
        tracing::warn!("{error:#}");
    }
}

/// Runs when a session starts. Asks the master to compile this minion's pillar for targeting if it
/// has none cached, as after a restore. The daemon keeps its own cached pillar.
pub(crate) async fn sync(ctx: CallContext, master: Sender<ToMaster>) {
    fetch_first(ctx.clone()).await;
    let send = async {
        announce_grains(&master, &grains::current(&ctx).await?, &ctx.settings.pillar).await
    };
    if !ctx.has_local_files()
        && let Err(error) = send.await
    {
        tracing::debug!("a master may have no pillar for its targets: {error:#}");
    }
}

/// Compiles a pillar for the current grains.
async fn fetch(
    ctx: &CallContext,
    environment: Option<String>,
) -> Result<CompiledPillar, PillarError> {
    fetch_for(ctx, grains::current(ctx).await?, false, environment).await
}

/// `has_other_grains` means that `grains` come from code that the minion has not synced for its jobs.
pub(crate) async fn fetch_for(
    ctx: &CallContext,
    grains: Map,
    has_other_grains: bool,
    environment: Option<String>,
) -> Result<CompiledPillar, PillarError> {
    if ctx.is_collecting_grains() {
        return Ok(CompiledPillar { values: Map::new(), revision: Default::default() });
    }
    let settings = ctx.settings.clone();
    let environment = environment.or(settings.pillar.environment().map(Into::into));
    let subject = match ctx.managed() {
        Some(it) => {
            Subject::resource(it.name.clone(), it.record.grains(&it.name.rtype), environment)?
        }
        None => Subject::minion(settings.id.clone(), grains, environment),
    };
    let compiled = match (ctx.on_host(), subject.resource.clone()) {
        (Some(host), _) => {
            let manager = host.manager.clone();
            Ok(blocking(move || pillar_of_agent(&manager, subject.environment)).await?)
        }
        _ if ctx.has_local_files() => {
            blocking(move || settings.pillar.compile_locally(subject, &settings.nodegroups.get()))
                .await
        }
        (_, Some(name)) => download_resource_pillar(&ctx.client(), name, subject.environment).await,
        (_, None) => {
            download_pillar(&ctx.client(), subject, has_other_grains, &settings.pillar).await
        }
    };
    let compiled = compiled.map_err(|error| error.context("there is no pillar"))?;
    if let Some(warning) = pillar::warning(&compiled.values) {
        tracing::warn!("{warning}");
    }
    Ok(compiled)
}

fn pillar_of_agent(manager: &Manager, environment: Option<String>) -> Result<CompiledPillar> {
    let (PillarAnswer { values, revision, secrets }, _) =
        manager.ask(Question::Pillar { environment })?;
    secrets::register(secrets);
    Ok(CompiledPillar { values, revision })
}

/// Salt's retcode for a pillar failure.
pub(crate) const PILLAR_FAILURE: i32 = 5;

/// Whether to mask pillar values. By default, only returns that a user will see are masked.
pub(crate) fn is_masked(ctx: &CallContext, unmask: Option<bool>) -> bool {
    let by_default = ctx.settings.pillar.masks() && !matches!(ctx.origin, CallOrigin::Internal);
    unmask.map_or(by_default, |unmask| !unmask)
}

pub(crate) fn takes_unmask(call: &Call) -> bool {
    ["pillar.get", "pillar.item", "pillar.items", "config.get", "config.merge", "config.option"]
        .contains(&&*call.function)
}

/// Masks gpg-decrypted values in a call's return, unless the call asked to see them. Returns
/// whether any were masked.
pub(crate) async fn mask_secrets(value: &mut Value, call: &Call, ctx: &CallContext) -> bool {
    let unmask = call.kwargs.iter().any(|(name, it)| name == "unmask" && it.value == true);
    // When a user calls them, these functions do their own masking, unless it is turned off.
    let masks_itself = || {
        !matches!(ctx.origin, CallOrigin::Internal)
            && ctx.is_surely_builtin(Kind::Modules, &call.function)
    };
    let is_exempt =
        takes_unmask(call) && (unmask || !ctx.settings.pillar.masks() || masks_itself());
    if is_exempt || value.is_boolean() {
        return false;
    }
    // `brine-call` output stays on this host, so it need not wait for a master that may be hung.
    if let Process::Daemon(daemon) = &ctx.process
        && ctx.snapshot.is_none()
        && !matches!(ctx.origin, CallOrigin::Call)
    {
        daemon.pillar.await_first().await;
    }
    secrets::mask(value)
}
