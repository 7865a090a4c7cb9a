//! The inputs that are fixed for a whole state run: one master, one pillar, and one commit of the
//! files. Every function that the run calls uses them.

use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, anyhow, ensure};
use brine_matchers::Nodegroups;
use brine_runtime::locked::Locked;
use brine_sls::data;
use brine_wire::minion::pillar::Revision;
use brine_wire::value::{Map, Value, json};

use super::python::DataVersion;
use super::{BlockingContext, CallContext, grains, opts, pillar, python};
use crate::client::{CallOrigin, CompiledPillar, FileServer};
use crate::grains::CustomGrains;

/// Maximum attempts when commits keep arriving between opening the files and compiling the pillar.
const MAX_ATTEMPTS: usize = 10;

pub(crate) struct RunSnapshot {
    pub(crate) files: Arc<FileServer>,
    /// The file environment that the run is restricted to, if any.
    pub(crate) saltenv: Option<String>,
    /// Whether the run is in test mode.
    pub(crate) test: bool,
    /// The minion's settings, with the run's `test`, `saltenv` and `pillarenv`.
    pub(crate) settings: Map,
    /// The environments that the run has synced its Python from.
    pub(crate) code_environments: Vec<String>,
    pub(super) version: DataVersion,
    /// Replaced only by `reload_pillar`.
    pillar: Mutex<Arc<CompiledPillar>>,
    /// The commits of every pillar of the run.
    pillar_revision: Revision,
    pillarenv: Option<String>,
    /// The call's `pillar` argument.
    overrides: Map,
    /// Cached grains. Cleared when they change, and reloaded on demand.
    grains: Mutex<Option<Arc<Map>>>,
    custom_grains: Mutex<Option<CustomGrains>>,
}

/// What a call says about its run.
#[derive(Clone, Default)]
pub(crate) struct RunRequest {
    pub(crate) saltenv: Option<String>,
    pub(crate) pillarenv: Option<String>,
    /// Merged over the pillar.
    pub(crate) overrides: Map,
    pub(crate) test: Option<bool>,
}

pub(crate) struct RunInputs {
    pub(crate) files: Arc<FileServer>,
    pub(crate) grains: Map,
    pub(crate) pillar: CompiledPillar,
    /// What the run's own `_grains` gave. `None` if the minion's grains apply as they are.
    pub(crate) custom_grains: Option<CustomGrains>,
    pub(crate) code_environments: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum SnapshotError {
    #[error("no state was run: {0:#}")]
    NoPillar(anyhow::Error),
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

type OpenSnapshot<'a> =
    dyn FnMut(&BlockingContext, Arc<FileServer>) -> Result<BlockingContext, SnapshotError> + 'a;

impl BlockingContext {
    /// Returns a copy of this context with a new snapshot, which has the Python and the grains that
    /// the minion has now.
    pub(crate) fn with_snapshot(&self, request: &RunRequest) -> Result<Self, SnapshotError> {
        self.with_one_commit(&mut |ctx, files| {
            let grains = ctx.wait(grains::current(&ctx.call_ctx))?;
            let pillar = ctx.compile_pillar(request, grains.clone(), false)?;
            let (custom_grains, code_environments) = Default::default();
            let inputs = RunInputs { files, grains, pillar, custom_grains, code_environments };
            Ok(ctx.with_inputs(request, inputs))
        })
    }

    /// Opens the files, and calls `open` with them and a context that uses only their master. It
    /// returns a context with a snapshot, and is called again if its pillar is of a later commit.
    pub(crate) fn with_one_commit(
        &self,
        open: &mut OpenSnapshot<'_>,
    ) -> Result<Self, SnapshotError> {
        for _ in 0..MAX_ATTEMPTS {
            let (files, mut ctx) = (Arc::new(self.open_files()?), self.clone());
            (ctx.call_ctx.origin, ctx.call_ctx.session) = (CallOrigin::Internal, files.session());
            let ctx = open(&ctx, files.clone())?;
            let run = ctx.call_ctx.snapshot.as_ref().context("the run has no files")?;
            let may_differ = ctx.call_ctx.pinned_part.is_none()
                && files.shares_a_remote_with(&run.pillar_revision);
            if !(may_differ && files.has_new_commits()?) {
                return Ok(ctx);
            }
        }
        Err(anyhow!("new commits keep arriving while the pillar is compiled, so no state was run")
            .into())
    }

    /// See [`pillar::fetch_for`].
    pub(crate) fn compile_pillar(
        &self,
        request: &RunRequest,
        grains: Map,
        has_other_grains: bool,
    ) -> Result<CompiledPillar, SnapshotError> {
        let pillarenv = request.pillarenv.clone();
        let fetch = pillar::fetch_for(&self.call_ctx, grains, has_other_grains, pillarenv);
        self.wait(async { Ok(fetch.await?) }).map_err(SnapshotError::NoPillar)
    }

    pub(crate) fn with_inputs(&self, request: &RunRequest, inputs: RunInputs) -> Self {
        let RunRequest { saltenv, pillarenv, overrides, test } = request.clone();
        let RunInputs { files, grains, mut pillar, custom_grains, code_environments } = inputs;
        let mut ctx = self.call_ctx.clone();
        merge_overrides(&mut pillar, &overrides);
        let has_test_flag = |values: &Map| values["test"] == true;
        let test = test.unwrap_or(
            ctx.settings.states.test || has_test_flag(&pillar.values) || has_test_flag(&grains),
        );
        let mut settings = opts::settings(&ctx);
        settings.extend([("test", json!(test)), ("saltenv", json!(saltenv))]);
        settings.extend(pillarenv.as_deref().map(|name| ("pillarenv", name.into())));
        ctx.snapshot = Some(Arc::new(RunSnapshot {
            files,
            saltenv,
            test,
            settings,
            code_environments,
            version: DataVersion::new(),
            pillar_revision: pillar.revision.clone(),
            pillar: Mutex::new(Arc::new(pillar)),
            pillarenv,
            overrides,
            grains: Mutex::new(Some(Arc::new(grains))),
            custom_grains: Mutex::new(custom_grains),
        }));
        Self { call_ctx: ctx, cancellation: self.cancellation.clone() }
    }

    /// Makes the run read its grains again, and runs its `_grains` again.
    pub(crate) fn reload_grains(&self) -> Result<()> {
        let run = self.call_ctx.snapshot.as_ref().context("no state run is in progress")?;
        if let Some(last) = run.custom_grains() {
            let new = python::grains::collect(self, self.call_ctx.python().code(), &last)?;
            *run.custom_grains.locked() = Some(new);
        }
        run.invalidate_grains();
        Ok(())
    }

    /// Replaces the run's pillar with one that its master compiles for the current grains. A master
    /// compiles only from its latest commits, so this fails if they are no longer the run's.
    pub(crate) fn reload_pillar(&self) -> Result<()> {
        let run = self.call_ctx.snapshot.as_ref().context("no state run is in progress")?;
        let grains = Map::clone(&*self.grains()?);
        let saved = self.call_ctx.settings.grains.custom()?;
        let has_other_grains = run.custom_grains().is_some_and(|own| own.code != saved.code);
        let fetch =
            pillar::fetch_for(&self.call_ctx, grains, has_other_grains, run.pillarenv.clone());
        let mut pillar = self.wait(async { Ok(fetch.await?) })?;
        ensure!(
            pillar.revision == run.pillar_revision,
            "the pillar has a new commit, and a run uses only one; apply the states again"
        );
        merge_overrides(&mut pillar, &run.overrides);
        *run.pillar.locked() = Arc::new(pillar);
        run.version.change();
        Ok(())
    }

    /// Returns the grains. Within a run, this is the same `Arc` until they change.
    pub(crate) fn grains(&self) -> Result<Arc<Map>> {
        if let Some(cached) =
            self.call_ctx.snapshot.as_ref().and_then(|run| run.cached_grains().clone())
        {
            return Ok(cached);
        }
        let grains = Arc::new(self.wait(grains::current(&self.call_ctx))?);
        if let Some(run) = &self.call_ctx.snapshot {
            *run.cached_grains() = Some(grains.clone());
        }
        Ok(grains)
    }
}

fn merge_overrides(pillar: &mut CompiledPillar, overrides: &Map) {
    for (key, value) in overrides {
        data::merge(pillar.values.entry(key).or_insert(Value::Null), value.clone());
    }
}

impl RunSnapshot {
    pub(crate) fn pillar(&self) -> Arc<CompiledPillar> {
        self.pillar.locked().clone()
    }

    pub(crate) fn pillar_revision(&self) -> &Revision {
        &self.pillar_revision
    }

    pub(crate) fn invalidate_grains(&self) {
        *self.cached_grains() = None;
        self.version.change();
    }

    pub(crate) fn custom_grains(&self) -> Option<CustomGrains> {
        self.custom_grains.locked().clone()
    }

    pub(crate) fn cached_grains(&self) -> MutexGuard<'_, Option<Arc<Map>>> {
        self.grains.locked()
    }
}

impl CallContext {
    /// Returns the master's nodegroups during a state run, if it has any, and otherwise the
    /// minion's.
    pub(crate) fn nodegroups(&self) -> Nodegroups {
        let served = self.snapshot.as_ref().and_then(|run| run.files.nodegroups());
        served.unwrap_or(&self.settings.nodegroups.get()).clone()
    }
}
