//! Gets a pillar from a master, or compiles one from local files.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use brine_matchers::Nodegroups;
use brine_pillar_python::LocalPillar;
use brine_runtime::config::Settings;
use brine_runtime::daemon::blocking;
use brine_runtime::{secrets, settings};
use brine_sls::pillar::{self, Roots, Subject};
use brine_sls::render::Gpg;
use brine_sls::tree::MAX_BYTES;
use brine_transport::{CallError, Sender};
use brine_wire::ToMaster;
use brine_wire::minion::jobs::PartId;
use brine_wire::minion::pillar::{
    CompileJobPillar, CompilePillar, PillarOf, PillarReply, Revision,
};
use brine_wire::minion::resource_states::{CompileResourcePillar, ResourceName};
use brine_wire::value::{Map, text};
use serde::Deserialize;

use super::request::{RequestError, explain_unpinned};
use super::{MasterClient, MasterSession, with_timeout};

/// Timeout for a pillar request. It is long because a whole fleet may be ahead in the master's
/// queue.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);

/// A compiled pillar and the commits it was built from.
#[derive(Clone)]
pub(crate) struct CompiledPillar {
    pub(crate) values: Map,
    pub(crate) revision: Revision,
}

impl AsRef<Map> for CompiledPillar {
    fn as_ref(&self) -> &Map {
        &self.values
    }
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
    local: LocalPillar,
}

impl PillarSettings {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        Ok(Self {
            options: settings.section()?,
            roots: Roots::read(settings)?,
            local: LocalPillar::read(settings)?,
        })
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

    /// Compiles a pillar from this host's `pillar_roots`. Blocks.
    pub(crate) fn compile_locally(
        &self,
        subject: Subject,
        nodegroups: &Arc<Nodegroups>,
    ) -> Result<CompiledPillar, PillarError> {
        let compiled = self.local.compile(&self.roots, subject, nodegroups);
        let compiled =
            compiled.map_err(|error| PillarError::Compile(anyhow!(error.to_string())))?;
        secrets::register(compiled.secrets());
        Ok(CompiledPillar { values: compiled.into_values(), revision: Revision::new() })
    }

    pub(crate) fn masks(&self) -> bool {
        self.options.pillar_mask_output
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum PillarError {
    /// The pillar failed to compile.
    #[error(transparent)]
    Compile(anyhow::Error),
    /// It is not known whether it would compile, as when no master responds.
    #[error(transparent)]
    Unavailable(#[from] anyhow::Error),
}

impl From<RequestError> for PillarError {
    fn from(error: RequestError) -> Self {
        match error {
            RequestError::Rejected(error) => Self::Compile(error),
            RequestError::Failed(error) => Self::Unavailable(error),
        }
    }
}

impl PillarError {
    pub(crate) fn context(self, context: &'static str) -> Self {
        match self {
            Self::Compile(error) => Self::Compile(error.context(context)),
            Self::Unavailable(error) => Self::Unavailable(error.context(context)),
        }
    }
}

/// Asks a master to compile this minion's pillar for targeting, if it has none cached.
pub(crate) async fn announce_grains(
    master: &Sender<ToMaster>,
    grains: &Map,
    settings: &PillarSettings,
) -> Result<()> {
    let (grains, environment) = (text::encode_map(grains), settings.options.pillarenv.clone());
    let request =
        CompilePillar { grains, environment, is_other_environment: false, only_if_uncached: true };
    with_timeout(REQUEST_TIMEOUT, master.call(request)).await.map(drop)
}

/// Asks any one master to compile a pillar, and downloads it. `has_other_grains` means that the
/// grains are not the minion's registered ones, so the master must not keep it for targeting.
pub(crate) async fn download_pillar(
    masters: &MasterClient,
    Subject { grains, environment, .. }: Subject,
    has_other_grains: bool,
    settings: &PillarSettings,
) -> Result<CompiledPillar, PillarError> {
    let (grains, is_other_environment) =
        (text::encode_map(&grains), has_other_grains || environment != settings.options.pillarenv);
    let request =
        CompilePillar { grains, environment, is_other_environment, only_if_uncached: false };
    if let Some(part) = masters.pinned_part {
        return download_pinned(masters, part, PillarOf::Minion(request)).await;
    }
    let download = move |session: MasterSession| {
        let request = request.clone();
        async move {
            let reply = with_timeout(REQUEST_TIMEOUT, session.sender.call(request)).await?;
            download(session, reply).await
        }
    };
    Ok(masters.request_any_or_rejection(download).await?)
}

/// Like [`download_pillar`], for one of this minion's resources.
pub(crate) async fn download_resource_pillar(
    masters: &MasterClient,
    ResourceName { rtype, id, .. }: ResourceName,
    environment: Option<String>,
) -> Result<CompiledPillar, PillarError> {
    // A master compiles one at a time for a minion, and keeps only two large ones for it to read.
    static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = TURN.lock().await;
    let request = CompileResourcePillar { rtype, id, environment };
    if let Some(part) = masters.pinned_part {
        return download_pinned(masters, part, PillarOf::Resource(request)).await;
    }
    let download = move |session: MasterSession| {
        let request = request.clone();
        async move {
            match with_timeout(REQUEST_TIMEOUT, session.sender.call(request)).await {
                Err(error) if matches!(error.downcast_ref(), Some(CallError::Unsupported)) => {
                    bail!("it is of an older release, which has no pillar or states for resources")
                }
                reply => download(session, reply?).await,
            }
        }
    };
    Ok(masters.request_any_or_rejection(download).await?)
}

/// Downloads a pillar that is compiled from the commits of the part's job.
async fn download_pinned(
    masters: &MasterClient,
    part: PartId,
    subject: PillarOf,
) -> Result<CompiledPillar, PillarError> {
    let download = move |session: MasterSession| {
        let request = CompileJobPillar { part, subject: subject.clone() };
        async move {
            let reply = with_timeout(REQUEST_TIMEOUT, session.sender.call(request)).await;
            download(session, reply.map_err(explain_unpinned)?).await
        }
    };
    Ok(masters.request_any_or_rejection(download).await?)
}

/// The inner error is the master's reason why the pillar does not compile.
async fn download(session: MasterSession, reply: PillarReply) -> Result<Result<CompiledPillar>> {
    let (mut piece, revision) = match reply {
        PillarReply::Compiled(piece, revision) => (piece, revision),
        PillarReply::Failed(why) => return Ok(Err(anyhow!(why))),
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
        .map(Ok)
}
