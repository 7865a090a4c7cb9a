//! Compiles each minion's pillar when it asks, and hands it over in pieces.

mod editions;
mod transfers;

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use brine_common::config::Settings;
use brine_common::pillar::{self, Pillar, PillarError, Roots, Subject};
use brine_common::service::blocking;
use brine_common::target::Nodegroups;
use brine_common::transport::Responder;
use brine_common::{data, settings};
use brine_wire::pillar::{CompilePillar, PillarReply, ReadPillar, Revision};
use brine_wire::{MinionId, limits};
use editions::Editions;
use serde_json::Value;
use tokio::sync::Semaphore;
use transfers::Transfers;

use crate::git::Remotes;

settings! {
    struct ErrorSettings {
        /// Tell a minion only the file and line of a fault, since the rest may tell of others.
        pillar_safe_render_error: bool = true,
    }
}

pub(crate) struct PillarSettings {
    roots: Roots,
    errors: ErrorSettings,
}

impl PillarSettings {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        Ok(Self { roots: Roots::read(settings)?, errors: settings.section()? })
    }
}

#[derive(Clone)]
pub(crate) struct Pillars(Arc<Shared>);

struct Shared {
    editions: Editions,
    git: Remotes,
    nodegroups: Arc<Nodegroups>,
    errors: ErrorSettings,
    /// One for each core. Those who wait are bounded by the transport, which counts their requests.
    turns: Semaphore,
    /// A minion waits for a turn with one request at a time, so that it cannot crowd out the rest.
    lines: Mutex<HashMap<MinionId, Weak<tokio::sync::Mutex<()>>>>,
    transfers: Transfers,
}

impl Pillars {
    pub(crate) fn new(settings: PillarSettings, git: Remotes, nodegroups: Arc<Nodegroups>) -> Self {
        Self(Arc::new(Shared {
            editions: Editions::new(settings.roots),
            git,
            nodegroups,
            errors: settings.errors,
            turns: Semaphore::new(std::thread::available_parallelism().map_or(1, NonZero::get)),
            lines: Mutex::default(),
            transfers: Transfers::default(),
        }))
    }

    /// For the operator, who may see all of an error.
    pub(crate) async fn show(&self, subject: Subject) -> Result<Pillar, PillarError> {
        let asked = Instant::now();
        let _turn = self.0.turns.acquire().await;
        self.compile(subject, asked).await.map(|(pillar, _)| pillar)
    }

    pub(crate) fn serve(&self, minion: &MinionId, request: CompilePillar, responder: Responder) {
        let (pillars, minion, asked) = (self.clone(), minion.clone(), Instant::now());
        tokio::spawn(async move {
            responder.finish::<CompilePillar>(pillars.answer(minion, request, asked).await);
        });
    }

    pub(crate) fn serve_more(&self, minion: &MinionId, request: ReadPillar, responder: Responder) {
        responder.finish::<ReadPillar>(self.0.transfers.piece(minion, request));
    }

    async fn answer(
        &self,
        id: MinionId,
        request: CompilePillar,
        asked: Instant,
    ) -> Result<PillarReply> {
        let line = self.line(&id);
        let _place = line.lock().await;
        let _turn = self.0.turns.acquire().await;
        let minion = id.clone();
        let subject = blocking(move || subject(minion, request)).await?;
        Ok(match self.compile(subject, asked).await {
            Ok((pillar, revision)) => {
                let json = blocking(move || pillar.into_json()).await;
                PillarReply::Begun(self.0.transfers.begin(&id, json).await?, revision)
            }
            Err(error @ PillarError::File { .. }) if self.0.errors.pillar_safe_render_error => {
                let (place, more) = (error.for_minion(), "brine-run pillar.show_pillar");
                PillarReply::Failed(format!("{place}; the master's log or `{more}` says which"))
            }
            Err(error) => PillarReply::Failed(error.to_string()),
        })
    }

    async fn compile(
        &self,
        subject: Subject,
        asked: Instant,
    ) -> Result<(Pillar, Revision), PillarError> {
        let (shared, git) = (self.0.clone(), self.0.git.view().await);
        blocking(move || {
            let (edition, gpg) = (shared.editions.since(asked), shared.editions.roots.gpg());
            let from_git = git.and_then(|git| git.pillar(subject.environment.as_deref(), &gpg));
            let from_git = from_git.map_err(|why| PillarError::Whole(format!("{why:#}")));
            let pillar = from_git.and_then(|(later, revision)| {
                let sources = [edition.sources.clone()?, later].concat();
                Ok((pillar::compile(&sources, &subject, &shared.nodegroups)?, revision))
            });
            let complaint = match &pillar {
                Ok((pillar, _)) => pillar::warning(pillar.values()).map(str::to_owned),
                Err(error) => Some(format!("there is no pillar: {error}")),
            };
            if let Some(complaint) = complaint.filter(|complaint| edition.is_news(complaint)) {
                tracing::warn!("for minion {}, {complaint}", subject.id);
            }
            pillar
        })
        .await
    }

    fn line(&self, minion: &MinionId) -> Arc<tokio::sync::Mutex<()>> {
        let mut lines = self.0.lines.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(line) = lines.get(minion).and_then(Weak::upgrade) {
            return line;
        }
        if lines.len() == lines.capacity() {
            lines.retain(|_, line| line.strong_count() > 0);
        }
        let line = Arc::default();
        lines.insert(minion.clone(), Arc::downgrade(&line));
        line
    }
}

fn subject(id: MinionId, CompilePillar { grains, environment }: CompilePillar) -> Result<Subject> {
    // The limit is on the packed form, which JSON's escapes can outgrow.
    ensure!(
        grains.len() <= 6 * limits::RECORD_BYTES,
        "the grains are larger than the limit of 1 MiB"
    );
    let grains: Value = serde_json::from_str(&grains).context("the grains are not JSON")?;
    ensure!(data::depth(&grains) <= limits::DEPTH, "the grains are nested too deeply");
    let Value::Object(grains) = grains else { anyhow::bail!("the grains are not a map") };
    Ok(Subject { id, grains, environment })
}
