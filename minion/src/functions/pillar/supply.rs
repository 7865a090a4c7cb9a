//! Where the pillar comes from: a master, or this host's own files. The service keeps the last one
//! in memory, and never on disk.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_common::config::Settings;
use brine_common::locked::Locked;
use brine_common::pillar::{self, Roots, Subject};
use brine_common::render::Gpg;
use brine_common::service::blocking;
use brine_common::settings;
use brine_common::transport::Sender;
use brine_common::tree::LARGEST_BYTES;
use brine_wire::ToMaster;
use brine_wire::pillar::{CompilePillar, PillarReply, Revision};
use brine_wire::value::{Map, Value, text};
use serde::Deserialize;

use crate::functions::reach::{Way, within};
use crate::functions::restrictions::restrictions_in;
use crate::functions::{Host, Origin, Process, grains};
use crate::secrets;
use crate::service::Minion;

/// How long a master that is alive may take, since a whole fleet may be ahead in its queue.
const PATIENCE: Duration = Duration::from_secs(120);

/// A whole pillar, and the commits behind it.
#[derive(Clone)]
pub(in crate::functions) struct Supplied {
    pub(in crate::functions) values: Map,
    pub(in crate::functions) revision: Revision,
}

brine_common::shown_by_name!(FileClient);

settings! {
    struct Choices {
        /// `local` takes pillar and files from this host's own folders, as --local does.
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
    choices: Choices,
    roots: Roots,
}

impl PillarSettings {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        Ok(Self { choices: settings.section()?, roots: Roots::read(settings)? })
    }

    pub(crate) fn environment(&self) -> Option<&str> {
        self.choices.pillarenv.as_deref()
    }

    pub(crate) fn gpg(&self) -> Gpg {
        self.roots.gpg()
    }

    pub(crate) fn is_local(&self) -> bool {
        self.choices.file_client == FileClient::Local
    }

    pub(super) fn masks(&self) -> bool {
        self.choices.pillar_mask_output
    }
}

impl Host {
    /// Whether pillar and files come from this host's own folders.
    pub(in crate::functions) fn has_local_files(&self) -> bool {
        self.is_local() || self.config.pillar.is_local()
    }
}

/// The pillar was asked for and does not compile, which is not the same as having no answer.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Broken(String);

/// The service's pillar. It has none before the first, and after one that did not compile.
#[derive(Clone, Default)]
pub(crate) struct HeldPillar {
    values: Arc<Mutex<Option<Arc<Supplied>>>>,
    /// Those of the last pillar that compiled, so that a fault in a later one lifts none.
    restrictions: Arc<Mutex<Map>>,
    /// Held from asking to keeping, so that an older pillar never replaces a newer.
    turn: Arc<tokio::sync::Mutex<()>>,
    replaced: tokio::sync::watch::Sender<()>,
}

impl HeldPillar {
    /// What the pillar has under a key, or null. `None` while there is no pillar.
    pub(crate) fn part(&self, key: &str) -> Option<Value> {
        Some(self.values().as_ref()?.values.get(key).cloned().unwrap_or_default())
    }

    /// It fetches none.
    pub(in crate::functions) fn kept(&self) -> Option<Arc<Supplied>> {
        self.values().clone()
    }

    pub(in crate::functions) fn restrictions(&self) -> Map {
        self.restrictions.locked().clone()
    }

    /// Tells of each new pillar.
    pub(crate) fn subscribe(&self) -> tokio::sync::watch::Receiver<()> {
        self.replaced.subscribe()
    }

    /// Waits for a first pillar that is on its way. Until then the minion knows no secret to mask.
    pub(crate) async fn await_first(&self) {
        if self.values().is_none() {
            drop(self.turn.lock().await);
        }
    }

    fn values(&self) -> MutexGuard<'_, Option<Arc<Supplied>>> {
        self.values.locked()
    }

    /// The caller has the turn.
    async fn replace(&self, host: &Host) -> Result<Arc<Supplied>> {
        let fetched = fetch(host, None).await.map(Arc::new);
        match &fetched {
            Ok(pillar) => {
                *self.restrictions.locked() = restrictions_in(&pillar.values);
                *self.values() = Some(pillar.clone());
            }
            Err(error) if error.is::<Broken>() => *self.values() = None,
            Err(_) => {}
        }
        self.replaced.send_if_modified(|()| fetched.is_ok());
        fetched
    }
}

/// The service's pillar. One is fetched if it has none, if this is not the service, or if another
/// environment is wanted.
pub(in crate::functions) async fn current(
    host: &Host,
    environment: Option<String>,
) -> Result<Arc<Supplied>> {
    let (Process::Service(Minion { pillar: held, .. }), None, None) =
        (&host.process, &environment, &host.pinned)
    else {
        return fresh(host, environment).await;
    };
    if let Some(values) = held.kept() {
        return Ok(values);
    }
    let _turn = held.turn.lock().await;
    match held.kept() {
        Some(values) => Ok(values),
        None => held.replace(host).await,
    }
}

/// A newly compiled pillar, except within a state run, which has one from start to end.
pub(super) async fn fresh(host: &Host, environment: Option<String>) -> Result<Arc<Supplied>> {
    match (&host.pinned, &environment) {
        (Some(run), None) => Ok(run.pillar.clone()),
        _ => fetch(host, environment).await.map(Arc::new),
    }
}

pub(super) async fn refresh(host: &Host) -> Result<Arc<Supplied>> {
    let Process::Service(Minion { pillar: held, .. }) = &host.process else {
        return fetch(host, None).await.map(Arc::new);
    };
    let _turn = held.turn.lock().await;
    held.replace(host).await
}

/// Has the service's pillar follow a change of grains. That change stands even if this fails.
pub(in crate::functions) async fn follow_grains(host: &Host, wanted: Option<bool>) {
    if wanted != Some(false)
        && matches!(host.process, Process::Service(_))
        && let Err(error) = refresh(host).await
    {
        tracing::warn!("the grains have changed, but {error:#}");
    }
}

/// Runs as a session begins, so that the service has a pillar before its masters go away.
pub(crate) async fn fetch_first_pillar(minion: Minion) {
    if let Err(error) = current(&Host::service(minion, Origin::Itself), None).await {
        tracing::warn!("{error:#}");
    }
}

/// Runs as a session begins. A master whose cache has no pillar of this minion, as after a restore,
/// compiles one for its targets. The service keeps the one that it has.
pub(crate) async fn attend_to_pillar(minion: Minion, master: Sender<ToMaster>) {
    fetch_first_pillar(minion.clone()).await;
    let host = Host::service(minion, Origin::Itself);
    let ask = async {
        let grains = text::encode_map(&grains::current(&host).await?);
        let environment = host.config.pillar.choices.pillarenv.clone();
        let request =
            CompilePillar { grains, environment, is_unusual: false, only_if_uncached: true };
        within(PATIENCE, master.call(request)).await
    };
    if !host.has_local_files()
        && let Err(error) = ask.await
    {
        tracing::debug!("a master may have no pillar for its targets: {error:#}");
    }
}

/// A newly compiled pillar.
async fn fetch(host: &Host, environment: Option<String>) -> Result<Supplied> {
    fetch_for(host, grains::current(host).await?, environment).await
}

pub(in crate::functions) async fn fetch_for(
    host: &Host,
    grains: Map,
    environment: Option<String>,
) -> Result<Supplied> {
    let pillarenv = &host.config.pillar.choices.pillarenv;
    let environment = environment.or(pillarenv.clone());
    let values = if host.has_local_files() {
        let config = host.config.clone();
        let compile = move || {
            let subject = Subject { id: config.id.clone(), grains, environment };
            let nodegroups = config.nodegroups.get();
            pillar::compile(&[config.pillar.roots.open()?], subject, &nodegroups)
        };
        let compiled = blocking(compile).await;
        compiled
            .inspect(|pillar| secrets::learn(pillar.secrets()))
            .map(|it| Supplied { values: it.into_values(), revision: Revision::new() })
            .map_err(|error| Broken(error.to_string()).into())
    } else {
        let (grains, is_unusual) = (text::encode_map(&grains), environment != *pillarenv);
        let request = CompilePillar { grains, environment, is_unusual, only_if_uncached: false };
        host.ask_a_master(move |way| download(way, request.clone())).await
    };
    let values = values.context("there is no pillar")?;
    if let Some(warning) = pillar::warning(&values.values) {
        tracing::warn!("{warning}");
    }
    Ok(values)
}

async fn download(way: Way, request: CompilePillar) -> Result<Supplied> {
    let (mut piece, revision) = match within(PATIENCE, way.sender.call(request)).await? {
        PillarReply::Begun(piece, revision) => (piece, revision),
        PillarReply::Failed(why) => return Err(Broken(why).into()),
        PillarReply::Cached => bail!("it sent no pillar"),
    };
    let (mut json, spans) = (Vec::new(), std::mem::take(&mut piece.secrets));
    loop {
        json.append(&mut piece.json);
        ensure!(json.len() <= LARGEST_BYTES, "it sent more than the limit of 64 MiB");
        let Some(next) = piece.next else { break };
        piece = within(PATIENCE, way.sender.call(next)).await?;
    }
    secrets::learn(pillar::secrets_at(&json, &spans));
    // The parser's own error could quote a value.
    blocking(move || text::decode_map(&json).map(|values| Supplied { values, revision }))
        .await
        .context("it sent what is not a pillar")
}
