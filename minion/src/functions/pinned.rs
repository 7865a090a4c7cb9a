//! What stays the same from the start of a state run to its end: one master, one pillar, and one
//! commit of the files. Every function that the run calls sees these.

use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, bail};
use brine_common::data;
use brine_common::locked::Locked;
use brine_common::target::Nodegroups;
use brine_wire::pillar::Revision;
use brine_wire::value::{Map, Value, json};

use super::cp::FileServer;
use super::pillar::{self, Supplied};
use super::{Host, Origin, Work, config, grains};

/// How often a run begins again because a commit landed between its pillar and its files.
const ATTEMPTS: usize = 10;

pub(crate) struct Pinned {
    pub(crate) files: FileServer,
    /// The only environment of files that the run was asked to use.
    pub(crate) saltenv: Option<String>,
    /// Whether the run is in test mode.
    pub(crate) test: bool,
    /// The minion's, with the run's `test`, `saltenv` and `pillarenv`.
    pub(crate) settings: Map,
    pub(super) pillar: Arc<Supplied>,
    /// Empty until they are needed, and again after a change.
    grains: Mutex<Option<Arc<Map>>>,
}

/// Marks an error as the pillar's.
#[derive(Debug, thiserror::Error)]
#[error("no state was run")]
pub(crate) struct NoPillar;

impl Work {
    /// The same work with all that pinned. `overrides` is laid over the pillar.
    pub(crate) fn pin(
        &self,
        saltenv: Option<String>,
        pillarenv: Option<&str>,
        overrides: &Map,
        test: Option<bool>,
    ) -> Result<Self> {
        for _ in 0..ATTEMPTS {
            let files = FileServer::open(self)?;
            let mut host = self.host.clone();
            (host.origin, host.way) = (Origin::Itself, files.way());
            let grains = self.wait(grains::current(&host))?;
            let fetch = pillar::fetch_for(&host, grains.clone(), pillarenv.map(str::to_owned));
            let mut pillar = self.wait(fetch).context(NoPillar)?;
            if files.shares_a_remote_with(&pillar.revision) && files.has_moved()? {
                continue;
            }
            for (key, value) in overrides {
                data::merge(pillar.values.entry(key).or_insert(Value::Null), value.clone());
            }
            let says_test = |values: &Map| values["test"] == true;
            let test = test.unwrap_or(
                host.config.states.test || says_test(&pillar.values) || says_test(&grains),
            );
            let mut settings = config::settings(&host);
            settings.extend([("test", json!(test)), ("saltenv", json!(saltenv))]);
            settings.extend(pillarenv.map(|name| ("pillarenv", name.into())));
            let (pillar, grains) = (Arc::new(pillar), Mutex::new(Some(Arc::new(grains))));
            host.pinned = Some(Arc::new(Pinned { files, saltenv, test, settings, pillar, grains }));
            return Ok(Self { host, waiter: self.waiter.clone() });
        }
        bail!("commits keep landing while the pillar is compiled, so no state was run")
    }

    /// A setting, or else a grain, or else a key of the pillar, as `config.option` gives it.
    pub(crate) fn option(&self, name: &str) -> Result<Value> {
        Ok(self.call_with("config.option", [name.into()], [])?.value)
    }

    /// They are the same `Arc` for as long as a run has not changed them.
    pub(crate) fn grains(&self) -> Result<Arc<Map>> {
        if let Some(known) = self.host.pinned.as_ref().and_then(|run| run.kept_grains().clone()) {
            return Ok(known);
        }
        let grains = Arc::new(self.wait(grains::current(&self.host))?);
        if let Some(run) = &self.host.pinned {
            *run.kept_grains() = Some(grains.clone());
        }
        Ok(grains)
    }
}

impl Pinned {
    pub(crate) fn pillar(&self) -> &Map {
        &self.pillar.values
    }

    pub(crate) fn pillar_revision(&self) -> &Revision {
        &self.pillar.revision
    }

    pub(crate) fn forget_grains(&self) {
        *self.kept_grains() = None;
    }

    pub(super) fn kept_grains(&self) -> MutexGuard<'_, Option<Arc<Map>>> {
        self.grains.locked()
    }
}

impl Host {
    /// Within a state run they are the master's, if it has any.
    pub(super) fn nodegroups(&self) -> Nodegroups {
        let served = self.pinned.as_ref().and_then(|run| run.files.nodegroups());
        served.unwrap_or(&self.config.nodegroups.get()).clone()
    }
}
