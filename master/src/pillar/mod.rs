//! Compiles each minion's pillar when it asks, and hands it over in pieces.

mod cache;
mod editions;
mod transfers;

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use brine_common::config::Settings;
use brine_common::live::Live;
use brine_common::locked::Locked;
use brine_common::pillar::{self, Pillar, PillarError, Roots, Subject};
use brine_common::service::blocking;
use brine_common::target::{Nodegroups, Target, Verdicts};
use brine_common::transport::Responder;
use brine_common::{data, settings};
use brine_wire::pillar::{CompilePillar, PillarPiece, PillarReply, ReadPillar, Revision};
use brine_wire::value::{Value, text};
use brine_wire::{Epoch, MinionId, limits};
pub(crate) use cache::cache_key;
use cache::{CACHED_BYTES, Cache, Entry};
use editions::Editions;
use tokio::sync::Semaphore;
use transfers::Transfers;

use crate::banks::Bank;
use crate::cluster::Catalog;
use crate::git::{GitView, Remotes};
use crate::keys::Epochs;

/// In the directory of keys.
pub(crate) const CACHE_KEY_FILE: &str = "pillar.key";

settings! {
    struct Choices {
        /// Tell a minion only the file and line of a fault, since the rest may tell of others.
        pillar_safe_render_error: bool = true,
        /// Keep each minion's last pillar on disk, encrypted, so that targets can match it.
        minion_data_cache: bool = true,
    }
}

pub(crate) struct PillarSettings {
    roots: Roots,
    choices: Choices,
}

impl PillarSettings {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        Ok(Self { roots: Roots::read(settings)?, choices: settings.section()? })
    }
}

#[derive(Clone)]
pub(crate) struct Pillars(Arc<Shared>);

struct Shared {
    editions: Editions,
    git: Remotes,
    nodegroups: Live<Nodegroups>,
    choices: Choices,
    /// One for each core. Those who wait are bounded by the transport, which counts their requests.
    turns: Semaphore,
    /// A minion waits for a turn with one request at a time, so that it cannot crowd out the rest.
    lines: Mutex<HashMap<MinionId, Weak<tokio::sync::Mutex<()>>>>,
    transfers: Transfers,
    cache: Option<Cache>,
}

impl Pillars {
    pub(crate) fn start(
        PillarSettings { roots, choices }: PillarSettings,
        git: Remotes,
        nodegroups: Live<Nodegroups>,
        (bank, catalog, epochs): (&Bank, &Catalog, Epochs),
    ) -> Result<Self> {
        let cache = choices.minion_data_cache.then(|| Cache::start(bank, catalog, epochs));
        if cache.is_none() {
            bank.clear()?;
        }
        Ok(Self(Arc::new(Shared {
            editions: Editions::new(roots),
            git,
            nodegroups,
            choices,
            turns: Semaphore::new(std::thread::available_parallelism().map_or(1, NonZero::get)),
            lines: Mutex::default(),
            transfers: Transfers::default(),
            cache,
        })))
    }

    /// For the operator, who may see all of an error.
    pub(crate) async fn show(&self, subject: Subject) -> Result<Pillar, PillarError> {
        let asked = Instant::now();
        let _turn = self.0.turns.acquire().await;
        let (shared, git) = (self.0.clone(), self.0.git.view().await);
        blocking(move || shared.compile(subject, git, asked).map(|(pillar, _)| pillar)).await
    }

    /// What the target's pillar terms say of the pillar that each minion was last given.
    pub(crate) async fn judge(&self, target: &Target) -> Result<Verdicts> {
        let off = "a target cannot match pillar while minion_data_cache is false";
        self.0.cache.as_ref().context(off)?.judge(target).await
    }

    pub(crate) fn serve(
        &self,
        minion: &MinionId,
        epoch: Epoch,
        request: CompilePillar,
        responder: Responder,
    ) {
        let (pillars, minion, asked) = (self.clone(), minion.clone(), Instant::now());
        tokio::spawn(async move {
            responder.finish::<CompilePillar>(pillars.answer(minion, epoch, request, asked).await);
        });
    }

    pub(crate) fn serve_more(&self, minion: &MinionId, request: ReadPillar, responder: Responder) {
        responder.finish::<ReadPillar>(self.0.transfers.piece(minion, request));
    }

    /// The minion keeps its place until the cache has the pillar, so an older one never comes later.
    async fn answer(
        &self,
        id: MinionId,
        epoch: Epoch,
        request: CompilePillar,
        asked: Instant,
    ) -> Result<PillarReply> {
        let line = self.line(&id);
        let _place = line.lock().await;
        let cache = self.0.cache.as_ref().filter(|_| !request.is_unusual);
        if request.only_if_uncached {
            match cache {
                Some(cache) if !cache.has(&id, epoch).await? => {}
                _ => return Ok(PillarReply::Cached),
            }
        }
        let is_wanted = !request.only_if_uncached;
        let turn = self.0.turns.acquire().await;
        let (shared, git) = (self.0.clone(), self.0.git.view().await);
        let (minion, is_cached) = (id.clone(), cache.is_some());
        let (compiled, entry) = blocking(move || {
            let compiled = shared.compile(subject(minion, request)?, git, asked);
            let compiled = compiled.map(|(pillar, revision)| {
                let secrets = pillar.secret_spans().to_vec();
                (pillar.into_json(), secrets, revision)
            });
            let entry = compiled.as_ref().ok().filter(|_| is_cached).map(|it| Entry::of(&it.0));
            anyhow::Ok((compiled, entry.unwrap_or_default()))
        })
        .await?;
        let reply = match compiled {
            Ok(_) if !is_wanted => PillarReply::Cached,
            Ok((json, secrets, revision)) => {
                let first = self.0.transfers.begin(&id, json).await?;
                PillarReply::Begun(PillarPiece { secrets, ..first }, revision)
            }
            Err(error @ PillarError::File { .. }) if self.0.choices.pillar_safe_render_error => {
                let (place, more) = (error.for_minion(), "brine-run pillar.show_pillar");
                PillarReply::Failed(format!("{place}; the master's log or `{more}` says which"))
            }
            Err(error) => PillarReply::Failed(error.to_string()),
        };
        if let Some(cache) = cache {
            let _room = cache.room_for(&entry).await?;
            drop(turn);
            cache.keep(&id, epoch, entry).await?;
        }
        Ok(reply)
    }

    fn line(&self, minion: &MinionId) -> Arc<tokio::sync::Mutex<()>> {
        let mut lines = self.0.lines.locked();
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

impl Shared {
    /// It uses the disk.
    fn compile(
        &self,
        subject: Subject,
        git: Result<Arc<GitView>>,
        asked: Instant,
    ) -> Result<(Pillar, Revision), PillarError> {
        let (edition, gpg) = (self.editions.since(asked), self.editions.roots.gpg());
        let from_git = git.and_then(|git| git.pillar(subject.environment.as_deref(), &gpg));
        let from_git = from_git.map_err(|why| PillarError::Whole(format!("{why:#}")));
        let id = subject.id.clone();
        let pillar = from_git.and_then(|(later, revision)| {
            let sources = [edition.sources.clone()?, later].concat();
            Ok((pillar::compile(&sources, subject, &self.nodegroups.get())?, revision))
        });
        let complaints = match &pillar {
            Ok((pillar, _)) => [
                pillar.warning().map(str::to_owned),
                (self.cache.is_some() && pillar.json_bytes() > CACHED_BYTES)
                    .then(|| "the pillar is over 4 MiB, so no target can match it".into()),
            ],
            Err(error) => [Some(format!("there is no pillar: {error}")), None],
        };
        for complaint in complaints.into_iter().flatten().filter(|it| edition.is_news(it)) {
            tracing::warn!("for minion {id}, {}", complaint.replace('\n', "  "));
        }
        pillar
    }
}

fn subject(id: MinionId, request: CompilePillar) -> Result<Subject> {
    let CompilePillar { grains, environment, .. } = request;
    // The limit is on the packed form, which JSON's escapes can outgrow.
    ensure!(
        grains.len() <= 6 * limits::RECORD_BYTES,
        "the grains are larger than the limit of 1 MiB"
    );
    let grains = text::decode(&grains).context("the grains are not JSON")?;
    ensure!(data::depth(&grains) <= limits::DEPTH, "the grains are nested too deeply");
    let Value::Object(grains) = grains else { anyhow::bail!("the grains are not a map") };
    Ok(Subject { id, grains, environment })
}
