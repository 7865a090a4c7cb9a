//! The inputs that are fixed for a whole state run: one master, one pillar, and one commit of the
//! files. Every function that the run calls uses them.

use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, anyhow, ensure};
use brine_matchers::Nodegroups;
use brine_runtime::locked::Locked;
use brine_sls::data;
use brine_wire::minion::pillar::Revision;
use brine_wire::value::{Map, Value, json};

use super::{BlockingContext, CallContext, grains, opts, pillar};
use crate::client::{CallOrigin, CompiledPillar, FileServer};

/// Maximum attempts when commits keep arriving between opening the files and compiling the pillar.
const MAX_ATTEMPTS: usize = 10;

pub(crate) struct RunSnapshot {
    pub(crate) files: FileServer,
    /// The file environment that the run is restricted to, if any.
    pub(crate) saltenv: Option<String>,
    /// Whether the run is in test mode.
    pub(crate) test: bool,
    /// The minion's settings, with the run's `test`, `saltenv` and `pillarenv`.
    pub(crate) settings: Map,
    /// Replaced only by `reload_pillar`.
    pillar: Mutex<Arc<CompiledPillar>>,
    /// The commits of every pillar of the run.
    pillar_revision: Revision,
    pillarenv: Option<String>,
    /// The call's `pillar` argument.
    overrides: Map,
    /// Cached grains. Cleared when they change, and reloaded on demand.
    grains: Mutex<Option<Arc<Map>>>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum SnapshotError {
    #[error("no state was run: {0:#}")]
    NoPillar(anyhow::Error),
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

impl BlockingContext {
    /// Returns a copy of this context with a new snapshot. `overrides` is merged over the pillar.
    pub(crate) fn with_snapshot(
        &self,
        saltenv: Option<String>,
        pillarenv: Option<&str>,
        overrides: &Map,
        test: Option<bool>,
    ) -> Result<Self, SnapshotError> {
        for _ in 0..MAX_ATTEMPTS {
            let files = self.open_files()?;
            let mut ctx = self.call_ctx.clone();
            (ctx.origin, ctx.session) = (CallOrigin::Internal, files.session());
            let grains = self.wait(grains::current(&ctx))?;
            let fetch = pillar::fetch_for(&ctx, grains.clone(), pillarenv.map(str::to_owned));
            let mut pillar =
                self.wait(async { Ok(fetch.await?) }).map_err(SnapshotError::NoPillar)?;
            if files.shares_a_remote_with(&pillar.revision) && files.has_new_commits()? {
                continue;
            }
            merge_overrides(&mut pillar, overrides);
            let has_test_flag = |values: &Map| values["test"] == true;
            let test = test.unwrap_or(
                ctx.settings.states.test || has_test_flag(&pillar.values) || has_test_flag(&grains),
            );
            let mut settings = opts::settings(&ctx);
            settings.extend([("test", json!(test)), ("saltenv", json!(saltenv))]);
            settings.extend(pillarenv.map(|name| ("pillarenv", name.into())));
            ctx.snapshot = Some(Arc::new(RunSnapshot {
                files,
                saltenv,
                test,
                settings,
                pillar_revision: pillar.revision.clone(),
                pillar: Mutex::new(Arc::new(pillar)),
                pillarenv: pillarenv.map(str::to_owned),
                overrides: overrides.clone(),
                grains: Mutex::new(Some(Arc::new(grains))),
            }));
            return Ok(Self { call_ctx: ctx, cancellation: self.cancellation.clone() });
        }
        Err(anyhow!("new commits keep arriving while the pillar is compiled, so no state was run")
            .into())
    }

    /// Replaces the run's pillar with one that its master compiles for the current grains. A master
    /// compiles only from its latest commits, so this fails if they are no longer the run's.
    pub(crate) fn reload_pillar(&self) -> Result<()> {
        let run = self.call_ctx.snapshot.as_ref().context("no state run is in progress")?;
        let grains = Map::clone(&*self.grains()?);
        let fetch = pillar::fetch_for(&self.call_ctx, grains, run.pillarenv.clone());
        let mut pillar = self.wait(async { Ok(fetch.await?) })?;
        ensure!(
            pillar.revision == run.pillar_revision,
            "the pillar has a new commit, and a run uses only one; apply the states again"
        );
        merge_overrides(&mut pillar, &run.overrides);
        *run.pillar.locked() = Arc::new(pillar);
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
