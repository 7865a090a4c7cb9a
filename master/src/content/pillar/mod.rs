//! Compiles each minion's pillar on request, and sends it in pieces.

mod cache;
mod slots;
mod snapshots;
mod transfers;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use brine_matchers::{Nodegroups, PillarMatches, Target};
use brine_pillar_python::{Api, Environment, PILLAR_KINDS, PillarPythonSettings, PythonRun};
use brine_runtime::config::Settings;
use brine_runtime::daemon::blocking;
use brine_runtime::locked::Locked;
use brine_runtime::reloadable::Reloadable;
use brine_runtime::settings;
use brine_sls::pillar::{self, Pillar, PillarError, Roots, Subject};
use brine_sls::render::Gpg;
use brine_transport::Responder;
use brine_wire::minion::pillar::{CompilePillar, PillarPiece, PillarReply, ReadPillar, Revision};
use brine_wire::value::{Value, text};
use brine_wire::{Epoch, MinionId, limits};
pub(crate) use cache::cache_key;

use super::git::{Commits, GitView, Remotes};
use super::python::MasterPython;
use crate::cluster::banks::Bank;
use crate::cluster::membership::SyncDigest;
use crate::minions::keys::Epochs;
use cache::{CachedPillar, MAX_CACHED_BYTES, TargetingCache};
use slots::{Slot, SlotGuard, Slots};
use snapshots::{PillarSnapshot, PillarSnapshots};
use transfers::Transfers;

/// The name of the cache key's file, in the PKI directory.
pub(crate) const CACHE_KEY_FILE: &str = "pillar.key";

settings! {
    struct PillarOptions {
        /// Send a minion only the file and line of a render error, since the details may reveal
        /// other minions' data.
        pillar_safe_render_error: bool = true,
        /// Keep each minion's last pillar on disk, encrypted, so that targets can match it.
        minion_data_cache: bool = true,
        /// How many minions' pillars may run code at once. Each takes one Python process.
        pillar_python_workers: u16 = 8,
    }
}

pub(crate) struct PillarSettings {
    roots: Roots,
    options: PillarOptions,
    pub(crate) code: PillarPythonSettings,
}

impl PillarSettings {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        let options: PillarOptions = settings.section()?;
        if options.pillar_python_workers == 0 {
            return Err(settings.invalid("pillar_python_workers", "it must be at least 1"));
        }
        Ok(Self {
            roots: Roots::read(settings)?,
            options,
            code: PillarPythonSettings::read(settings)?,
        })
    }
}

/// It compiles from the given commits, or else from the latest.
#[derive(Clone)]
pub(crate) struct Pillars(Arc<PillarsInner>, Option<GitViews>);

struct PillarsInner {
    snapshots: PillarSnapshots,
    git: Remotes,
    nodegroups: Reloadable<Nodegroups>,
    options: PillarOptions,
    code: PillarPythonSettings,
    python: MasterPython,
    /// It is weak because the master that it refers to holds these pillars.
    api: OnceLock<Weak<dyn Api>>,
    slots: Slots,
    /// Serializes each minion's requests, so that one minion cannot starve the others.
    minion_locks: Mutex<HashMap<MinionId, Weak<tokio::sync::Mutex<()>>>>,
    transfers: Transfers,
    cache: Option<TargetingCache>,
}

/// What one attempt at a compilation works with.
struct Attempt {
    git: Result<GitViews>,
    slot: Arc<Slot>,
    requested_at: Instant,
}

#[derive(Clone)]
struct GitViews {
    pillar: Arc<GitView>,
    /// The file server's, if the pillar may use its code.
    files: Option<Arc<GitView>>,
}

impl Pillars {
    pub(crate) fn start(
        PillarSettings { roots, options, code }: PillarSettings,
        git: Remotes,
        python: MasterPython,
        nodegroups: Reloadable<Nodegroups>,
        (bank, sync_digest, epochs): (&Bank, &SyncDigest, Epochs),
    ) -> Result<Self> {
        let cache =
            options.minion_data_cache.then(|| TargetingCache::start(bank, sync_digest, epochs));
        if cache.is_none() {
            bank.clear()?;
        }
        Ok(Self(
            Arc::new(PillarsInner {
                snapshots: PillarSnapshots::new(roots),
                git,
                nodegroups,
                slots: Slots::new(options.pillar_python_workers.into()),
                options,
                code,
                python,
                api: OnceLock::new(),
                minion_locks: Mutex::default(),
                transfers: Transfers::default(),
                cache,
            }),
            None,
        ))
    }

    /// The pillars as of these commits. They are not cached for targeting.
    pub(crate) async fn at(&self, commits: &Commits) -> Result<Self> {
        let files =
            if self.0.code.is_enabled { self.0.python.git_at(commits).await? } else { None };
        let pillar = self.0.git.view_at(commits).await?;
        Ok(Self(self.0.clone(), Some(GitViews { pillar, files })))
    }

    pub(crate) fn gpg(&self) -> Gpg {
        self.0.snapshots.roots.gpg()
    }

    /// Lets the pillars' code call runners, for as long as `api` lives.
    pub(crate) fn connect(&self, api: &Arc<dyn Api>) {
        self.0.api.get_or_init(|| Arc::downgrade(api));
    }

    /// Compiles a pillar for the operator, who may see errors in full.
    pub(crate) async fn show(&self, subject: Subject) -> Result<Pillar, PillarError> {
        let compile = move |inner: &PillarsInner, attempt| inner.compile(subject.clone(), attempt);
        self.in_slot(Instant::now(), compile).await.0.map(|(pillar, _)| pillar)
    }

    /// Runs `compile` on a blocking thread. If it comes to need a Python worker and none is free, it
    /// runs again once one is, so that its wait holds up no other pillar.
    async fn in_slot<T: Send + 'static>(
        &self,
        requested_at: Instant,
        compile: impl Fn(&PillarsInner, Attempt) -> T + Send + Sync + 'static,
    ) -> (T, SlotGuard) {
        let (compile, mut needs_worker) = (Arc::new(compile), self.0.code.has_modules());
        loop {
            let guard = self.0.slots.acquire(needs_worker).await;
            let git = match self.1.clone() {
                Some(pinned) => Ok(pinned),
                None => self.0.git_views().await,
            };
            let slot = guard.slot.clone();
            let (inner, compile) = (self.0.clone(), compile.clone());
            let outcome =
                blocking(move || compile(&inner, Attempt { git, slot, requested_at })).await;
            if !guard.slot.must_wait() {
                return (outcome, guard);
            }
            needs_worker = true;
        }
    }

    /// Evaluates the target's pillar terms against the pillar last sent to each minion.
    /// The pillars of the minions that `among` rejects count as unknown.
    pub(crate) async fn evaluate(
        &self,
        target: &Target,
        among: impl Fn(&MinionId) -> bool + Send + Sync + 'static,
    ) -> Result<PillarMatches> {
        let disabled = "a target cannot match pillar while minion_data_cache is false";
        self.0.cache.as_ref().context(disabled)?.evaluate(target, Arc::new(among)).await
    }

    pub(crate) fn serve(
        &self,
        minion: &MinionId,
        epoch: Epoch,
        request: CompilePillar,
        responder: Responder,
    ) {
        let (pillars, minion) = (self.clone(), minion.clone());
        tokio::spawn(async move {
            responder.finish::<CompilePillar>(pillars.for_minion(minion, epoch, request).await);
        });
    }

    pub(crate) fn serve_more(&self, minion: &MinionId, request: ReadPillar, responder: Responder) {
        responder.finish::<ReadPillar>(self.0.transfers.piece(minion, request));
    }

    /// Holds the minion's lock until the pillar is cached, so that an older pillar never overwrites
    /// a newer one.
    pub(crate) async fn for_minion(
        &self,
        id: MinionId,
        epoch: Epoch,
        request: CompilePillar,
    ) -> Result<PillarReply> {
        let (lock, requested_at) = (self.minion_lock(&id), Instant::now());
        let _guard = lock.lock().await;
        let cache =
            self.0.cache.as_ref().filter(|_| !request.is_other_environment && self.1.is_none());
        if request.only_if_uncached {
            match cache {
                Some(cache) if !cache.has(&id, epoch).await? => {}
                _ => return Ok(PillarReply::Cached),
            }
        }
        let is_wanted = !request.only_if_uncached;
        let (minion, is_cached) = (id.clone(), cache.is_some());
        let compile = move |inner: &PillarsInner, attempt| {
            let compiled = inner.compile(subject(minion.clone(), &request)?, attempt);
            let compiled = compiled.map(|(pillar, revision)| {
                let secrets = pillar.secret_spans().to_vec();
                (pillar.into_json(), secrets, revision)
            });
            let entry =
                compiled.as_ref().ok().filter(|_| is_cached).map(|it| CachedPillar::encode(&it.0));
            anyhow::Ok((compiled, entry.unwrap_or_default()))
        };
        let (outcome, permit) = self.in_slot(requested_at, compile).await;
        let (compiled, entry) = outcome?;
        let reply = match compiled {
            Ok(_) if !is_wanted => PillarReply::Cached,
            Ok((json, secrets, revision)) => {
                let first = self.0.transfers.begin(&id, json).await?;
                PillarReply::Compiled(PillarPiece { secrets, ..first }, revision)
            }
            Err(error) => self.failure(error),
        };
        if let Some(cache) = cache {
            let _reservation = cache.reserve(&entry).await?;
            drop(permit);
            cache.store(&id, epoch, entry).await?;
        }
        Ok(reply)
    }

    /// Compiles the pillar of one of the minion's resources. It is not cached, so no target can
    /// match it.
    pub(crate) async fn for_resource(
        &self,
        minion: &MinionId,
        subject: Subject,
    ) -> Result<PillarReply> {
        let (lock, requested_at) = (self.minion_lock(minion), Instant::now());
        let _guard = lock.lock().await;
        let compile = move |inner: &PillarsInner, attempt| inner.compile(subject.clone(), attempt);
        let (outcome, _permit) = self.in_slot(requested_at, compile).await;
        let (pillar, revision) = match outcome {
            Ok(compiled) => compiled,
            Err(error) => return Ok(self.failure(error)),
        };
        let secrets = pillar.secret_spans().to_vec();
        let first = self.0.transfers.begin(minion, pillar.into_json()).await?;
        Ok(PillarReply::Compiled(PillarPiece { secrets, ..first }, revision))
    }

    /// What a minion is told about an error.
    fn failure(&self, error: PillarError) -> PillarReply {
        PillarReply::Failed(match error {
            PillarError::File { .. } | PillarError::Code { .. }
                if self.0.options.pillar_safe_render_error =>
            {
                let (location, command) = (error.for_minion(), "brine-run pillar.show_pillar");
                format!("{location}; the master's log or `{command}` says which")
            }
            _ => error.to_string(),
        })
    }

    fn minion_lock(&self, minion: &MinionId) -> Arc<tokio::sync::Mutex<()>> {
        let mut minion_locks = self.0.minion_locks.locked();
        if let Some(lock) = minion_locks.get(minion).and_then(Weak::upgrade) {
            return lock;
        }
        if minion_locks.len() == minion_locks.capacity() {
            minion_locks.retain(|_, lock| lock.strong_count() > 0);
        }
        let lock = Arc::default();
        minion_locks.insert(minion.clone(), Arc::downgrade(&lock));
        lock
    }
}

impl PillarsInner {
    /// Blocks on the disk.
    fn compile(
        &self,
        subject: Subject,
        Attempt { git, slot, requested_at }: Attempt,
    ) -> Result<(Pillar, Revision), PillarError> {
        let (snapshot, gpg) =
            (self.snapshots.opened_after(requested_at), self.snapshots.roots.gpg());
        let rules = &self.snapshots.roots.rules;
        let from_git = git.and_then(|GitViews { pillar, files }| {
            let environment = subject.environment.as_deref();
            Ok((pillar.pillar(environment, &rules.top, &gpg, &rules.jinja)?, files))
        });
        let from_git = from_git.map_err(|why| PillarError::General(format!("{why:#}")));
        let id = subject.id.clone();
        let pillar = from_git.and_then(|((git_sources, revision), files)| {
            let stages = self.code.stages(snapshot.roots.clone()?, git_sources);
            let nodegroups = self.nodegroups.get();
            let pillar = match self.code.is_enabled {
                true => self.python_run(&snapshot, files, slot.clone())?.compile(
                    &stages,
                    subject,
                    &nodegroups,
                    rules,
                ),
                false => pillar::compile(&stages, subject, &nodegroups, rules, None),
            };
            Ok((pillar?, revision))
        });
        let warnings = match &pillar {
            Ok((pillar, _)) => [
                pillar.warning().map(str::to_owned),
                (self.cache.is_some() && pillar.json_bytes() > MAX_CACHED_BYTES)
                    .then(|| "the pillar is over 4 MiB, so no target can match it".into()),
            ],
            Err(_) if slot.must_wait() => [None, None],
            Err(error) => [Some(format!("there is no pillar: {error}")), None],
        };
        for warning in warnings.into_iter().flatten().filter(|it| snapshot.should_log(it)) {
            tracing::warn!("for minion {id}, {}", warning.replace('\n', "  "));
        }
        pillar
    }

    /// Blocks on the disk.
    fn python_run(
        &self,
        snapshot: &PillarSnapshot,
        files: Option<Arc<GitView>>,
        slot: Arc<Slot>,
    ) -> Result<PythonRun, PillarError> {
        let code =
            snapshot.code(files, |git| self.python.code(git, PILLAR_KINDS)).map_err(|why| {
                PillarError::Code { what: "the pillar's code".into(), problem: format!("{why:#}") }
            })?;
        let environment = Environment {
            pool: self.python.pool.clone(),
            options: self.python.options.clone(),
            api: self.api.get().and_then(Weak::upgrade),
            supervisor: Some(slot),
            timeout: Some(self.code.timeout),
            is_runner: false,
        };
        Ok(PythonRun::new(environment, code))
    }

    /// A remote that serves both the pillar and its code has the same commit in both views.
    async fn git_views(&self) -> Result<GitViews> {
        loop {
            let pillar = self.git.view().await?;
            if !self.code.is_enabled {
                return Ok(GitViews { pillar, files: None });
            }
            let files = self.python.git().await?;
            if Arc::ptr_eq(&pillar, &self.git.view().await?) {
                return Ok(GitViews { pillar, files });
            }
        }
    }
}

fn subject(id: MinionId, request: &CompilePillar) -> Result<Subject> {
    let CompilePillar { grains, environment, .. } = request;
    // The limit applies to the packed form. JSON escapes can make the text up to six times as
    // large.
    ensure!(
        grains.len() <= 6 * limits::RECORD_BYTES,
        "the grains are larger than the limit of 1 MiB"
    );
    let grains = text::decode(grains).context("the grains are not JSON")?;
    ensure!(grains.depth() <= limits::DEPTH, "the grains are nested too deeply");
    let Value::Object(grains) = grains else { anyhow::bail!("the grains are not a map") };
    Ok(Subject::minion(id, grains, environment.clone()))
}
