//! The `saltutil.sync_*` runners. The master always uses the file server's current modules, so these
//! only prepare them and report what has changed since they were last called.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use brine_python::{Files, Kind, Pool};
use brine_runtime::config::OneOrMany;
use brine_runtime::daemon::blocking;
use brine_runtime::function::Function;
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::{Need, Runner, RunnerContext};

pub(super) const RUNNERS: &[Runner] = &[
    Runner::of::<SyncKinds<0>>(Need::Named),
    Runner::of::<SyncKinds<1>>(Need::Named),
    Runner::of::<SyncKinds<2>>(Need::Named),
    Runner::of::<SyncKinds<3>>(Need::Named),
    Runner::of::<SyncKinds<4>>(Need::Named),
];

/// Each runner's name and kinds.
const TABLE: [(&str, &[Kind]); 5] = [
    ("saltutil.sync_all", &[Kind::Modules, Kind::Pillar, Kind::Runners, Kind::Utils]),
    ("saltutil.sync_modules", &[Kind::Modules]),
    ("saltutil.sync_pillar", &[Kind::Pillar]),
    ("saltutil.sync_runners", &[Kind::Runners]),
    ("saltutil.sync_utils", &[Kind::Utils]),
];

#[derive(Deserialize)]
struct SyncKinds<const ROW: usize> {
    saltenv: Option<OneOrMany<String>>,
}

impl<const ROW: usize> Function<RunnerContext, ()> for SyncKinds<ROW> {
    const NAME: &'static str = TABLE[ROW].0;
    const HELP: &'static str = "Lists the master's custom modules that have changed since the last \
        sync. Pillar and runners use the current ones without it.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        sync(&run, TABLE[ROW].1, self.saltenv).await
    }
}

async fn sync(
    run: &RunnerContext,
    kinds: &[Kind],
    saltenv: Option<OneOrMany<String>>,
) -> Result<()> {
    let python = &run.master.python;
    let environment = python.sources.environment();
    ensure!(
        saltenv.is_none_or(|OneOrMany(names)| names == [environment]),
        "the master takes its modules from the environment {environment}; see extmod_saltenv"
    );
    let mut all = Map::new();
    for &kind in kinds {
        let (is_enabled, setting) = match kind {
            Kind::Pillar => (python.has_pillar, "`pillar_python: true`"),
            Kind::Runners => (python.has_runners, "`runner_python: true`"),
            _ => (
                python.has_pillar || python.has_runners,
                "`pillar_python: true` or `runner_python: true`",
            ),
        };
        let (files, pool) = (python.read(&[kind]).await?, python.pool.clone());
        let refusal = format!("the master uses {} only with {setting}", kind.directory());
        let mut changed = BTreeSet::new();
        if is_enabled {
            changed = blocking(move || record(&pool, kind, files)).await?;
        } else if !files.is_empty() && kinds.len() == 1 {
            bail!(refusal);
        } else if !files.is_empty() {
            run.sink.warn(refusal).await?;
        }
        all.insert(kind.name(), changed.into_iter().map(Value::from).collect());
    }
    match kinds {
        [only] => run.reply(all.remove(only.name())).await,
        _ => run.reply(Value::from(all)).await,
    }
}

/// Stores the files of one kind as the last synced, and returns the names of the changed modules,
/// such as `runners.deploy`.
fn record(pool: &Pool, kind: Kind, files: Files) -> Result<BTreeSet<String>> {
    let mut all = pool.current()?.read()?;
    let changed = files.iter().filter(|(path, content)| all.get(*path) != Some(*content));
    let name = |path: &str| Some(path.strip_prefix('_')?.strip_suffix(".py")?.replace('/', "."));
    let changed = changed.filter_map(|(path, _)| name(path)).collect();
    all.retain(|path, _| path.split('/').next() != Some(kind.directory()));
    all.extend(files);
    pool.set_current(&pool.store(&all)?).map(|()| changed)
}
