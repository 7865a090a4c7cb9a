//! Gets the pillar from a master or from local files. The daemon caches the latest one in memory,
//! never on disk.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::config::Settings;
use brine_runtime::daemon::blocking;
use brine_runtime::locked::Locked;
use brine_runtime::{secrets, settings};
use brine_sls::pillar::{self, Roots, Subject};
use brine_sls::render::Gpg;
use brine_sls::tree::MAX_BYTES;
use brine_transport::Sender;
use brine_wire::ToMaster;
use brine_wire::minion::pillar::{CompilePillar, PillarReply, Revision};
use brine_wire::value::{Map, Value, text};
use serde::Deserialize;

use crate::daemon::Minion;
use crate::modules::request::{MasterSession, with_timeout};
use crate::modules::restrictions::restrictions_in;
use crate::modules::{CallContext, Origin, Process, grains};

/// Timeout for a pillar request. It is long because a whole fleet may be ahead in the master's
/// queue.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);

/// A compiled pillar and the commits it was built from.
#[derive(Clone)]
pub(in crate::modules) struct CompiledPillar {
    pub(in crate::modules) values: Map,
    pub(in crate::modules) revision: Revision,
}

brine_runtime::shown_by_name!(FileClient);

settings! {
    struct PillarOptions {
        /// `local` reads pillar and files from this host's own directories, as --local does.
        file_client: FileClient = FileClient::Remote,
        /// The only pillar environment to use. The default is all of them, merged.
        pillarenv: Option<String> = None,
        /// Show pillar values as asterisks, unless a call says unmask=True.
        pillar_mask_output: bool = true,
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum FileClient {
    Remote,
    Local,
}

pub(crate) struct PillarSettings {
    options: PillarOptions,
    roots: Roots,
}

impl PillarSettings {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        Ok(Self { options: settings.section()?, roots: Roots::read(settings)? })
    }

    pub(crate) fn environment(&self) -> Option<&str> {
        self.options.pillarenv.as_deref()
    }

    pub(crate) fn gpg(&self) -> Gpg {
        self.roots.gpg()
    }

    pub(crate) fn is_local(&self) -> bool {
        self.options.file_client == FileClient::Local
    }

    pub(super) fn masks(&self) -> bool {
        self.options.pillar_mask_output
    }
}

impl CallContext {
    /// Whether pillar and files come from local directories.
    pub(in crate::modules) fn has_local_files(&self) -> bool {
        self.is_local() || self.config.pillar.is_local()
    }
}

/// The pillar failed to compile, as opposed to the master not responding.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct CompileFailed(String);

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
    pub(in crate::modules) fn get(&self) -> Option<Arc<CompiledPillar>> {
        self.values().clone()
    }

    pub(in crate::modules) fn restrictions(&self) -> Map {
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
        let fetched = fetch(ctx, None).await.map(Arc::new);
        match &fetched {
            Ok(pillar) => {
                *self.restrictions.locked() = restrictions_in(&pillar.values);
                *self.values() = Some(pillar.clone());
            }
            Err(error) if error.is::<CompileFailed>() => *self.values() = None,
            Err(_) => {}
        }
        self.replaced.send_if_modified(|()| fetched.is_ok());
        fetched
    }
}

/// Returns the daemon's cached pillar. Fetches one if the cache is empty, if this is not the
/// daemon, or if a specific environment is requested.
pub(in crate::modules) async fn current(
    ctx: &CallContext,
    environment: Option<String>,
) -> Result<Arc<CompiledPillar>> {
    let (Process::Daemon(Minion { pillar: cache, .. }), None, None) =
        (&ctx.process, &environment, &ctx.snapshot)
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
pub(super) async fn fresh(
    ctx: &CallContext,
    environment: Option<String>,
) -> Result<Arc<CompiledPillar>> {
    match (&ctx.snapshot, &environment) {
        (Some(run), None) => Ok(run.pillar.clone()),
        _ => fetch(ctx, environment).await.map(Arc::new),
    }
}

pub(super) async fn refresh(ctx: &CallContext) -> Result<Arc<CompiledPillar>> {
    let Process::Daemon(Minion { pillar: cache, .. }) = &ctx.process else {
        return fetch(ctx, None).await.map(Arc::new);
    };
    let _guard = cache.fetch_lock.lock().await;
    cache.replace(ctx).await
}

/// Refreshes the daemon's pillar after the grains change. A failure is only logged, and does not
/// undo the change.
pub(in crate::modules) async fn refresh_after_grains_change(
    ctx: &CallContext,
    wanted: Option<bool>,
) {
    if wanted != Some(false)
        && matches!(ctx.process, Process::Daemon(_))
        && let Err(error) = refresh(ctx).await
    {
        tracing::warn!("the grains have changed, but {error:#}");
    }
}

/// Fills the cache when a session starts, so that the daemon still has a pillar if its masters go
/// offline.
pub(crate) async fn fetch_first_pillar(minion: Minion) {
    if let Err(error) = current(&CallContext::daemon(minion, Origin::Internal), None).await {
        tracing::warn!("{error:#}");
    }
}

/// Runs when a session starts. Asks the master to compile this minion's pillar for targeting if it
/// has none cached, as after a restore. The daemon keeps its own cached pillar.
pub(crate) async fn sync_pillar(minion: Minion, master: Sender<ToMaster>) {
    fetch_first_pillar(minion.clone()).await;
    let ctx = CallContext::daemon(minion, Origin::Internal);
    let send = async {
        let grains = text::encode_map(&grains::current(&ctx).await?);
        let environment = ctx.config.pillar.options.pillarenv.clone();
        let request =
            CompilePillar { grains, environment, is_unusual: false, only_if_uncached: true };
        with_timeout(REQUEST_TIMEOUT, master.call(request)).await
    };
    if !ctx.has_local_files()
        && let Err(error) = send.await
    {
        tracing::debug!("a master may have no pillar for its targets: {error:#}");
    }
}

/// Compiles a pillar for the current grains.
async fn fetch(ctx: &CallContext, environment: Option<String>) -> Result<CompiledPillar> {
    fetch_for(ctx, grains::current(ctx).await?, environment).await
}

pub(in crate::modules) async fn fetch_for(
    ctx: &CallContext,
    grains: Map,
    environment: Option<String>,
) -> Result<CompiledPillar> {
    let pillarenv = &ctx.config.pillar.options.pillarenv;
    let environment = environment.or(pillarenv.clone());
    let values = if ctx.has_local_files() {
        let config = ctx.config.clone();
        let compile = move || {
            let subject = Subject { id: config.id.clone(), grains, environment };
            let nodegroups = config.nodegroups.get();
            pillar::compile(&[config.pillar.roots.open()?], subject, &nodegroups)
        };
        let compiled = blocking(compile).await;
        compiled
            .inspect(|pillar| secrets::register(pillar.secrets()))
            .map(|it| CompiledPillar { values: it.into_values(), revision: Revision::new() })
            .map_err(|error| CompileFailed(error.to_string()).into())
    } else {
        let (grains, is_unusual) = (text::encode_map(&grains), environment != *pillarenv);
        let request = CompilePillar { grains, environment, is_unusual, only_if_uncached: false };
        ctx.request_any(move |session| download(session, request.clone())).await
    };
    let values = values.context("there is no pillar")?;
    if let Some(warning) = pillar::warning(&values.values) {
        tracing::warn!("{warning}");
    }
    Ok(values)
}

async fn download(session: MasterSession, request: CompilePillar) -> Result<CompiledPillar> {
    let (mut piece, revision) =
        match with_timeout(REQUEST_TIMEOUT, session.sender.call(request)).await? {
            PillarReply::Begun(piece, revision) => (piece, revision),
            PillarReply::Failed(why) => return Err(CompileFailed(why).into()),
            PillarReply::Cached => bail!("it sent no pillar"),
        };
    let (mut json, spans) = (Vec::new(), std::mem::take(&mut piece.secrets));
    loop {
        json.append(&mut piece.json);
        ensure!(json.len() <= MAX_BYTES, "it sent more than the limit of 64 MiB");
        let Some(next) = piece.next else { break };
        piece = with_timeout(REQUEST_TIMEOUT, session.sender.call(next)).await?;
    }
    secrets::register(pillar::secrets_at(&json, &spans));
    // The parser's own error could quote a value.
    blocking(move || text::decode_map(&json).map(|values| CompiledPillar { values, revision }))
        .await
        .context("it sent an invalid pillar")
}
