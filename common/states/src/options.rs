//! The settings and the keyword arguments of `state.*`.

use anyhow::{Result, ensure};
use brine_runtime::config::OneOrMany;
use brine_runtime::python;
use brine_wire::value::{Map, Value};
use serde::Deserialize;

brine_runtime::settings! {
    pub struct StateSettings {
        /// The only file server environment to use. The default is base, or all environments for a
        /// highstate.
        saltenv: Option<String> = None,
        /// Take the pillar from the environment that the files come from.
        pillarenv_from_saltenv: bool = false,
        /// Run states in test mode, unless a call says test=False.
        test: bool = false,
        /// End a run at the first state that fails.
        failhard: bool = false,
        /// Queue a run behind one that is in progress, unless a call says queue=False.
        state_queue: bool = false,
        /// The most states with `parallel` that run at once. 0 means 64.
        state_max_parallel: usize = 0,
    }
}

/// The keyword arguments of `state.*`.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Options {
    pub test: Option<bool>,
    /// Merged over the pillar.
    pub pillar: Map,
    saltenv: Option<String>,
    pillarenv: Option<String>,
    pub(crate) exclude: OneOrMany<Value>,
    pub(crate) failhard: Option<bool>,
    queue: Option<Value>,
    /// Run even if another run is in progress.
    pub concurrent: bool,
    pub(crate) mock: bool,
    pub(crate) terse: bool,
    /// Overrides `terse` and `state_data`.
    #[serde(skip)]
    pub returns_unchanged: bool,
    /// The only SLS names to take from the top file, if there are any.
    pub(crate) whitelist: OneOrMany<String>,
    /// Replaces `state_top`.
    #[serde(skip)]
    pub top_file: Option<String>,
    /// Replaces what the top files select, as `state.show_top` returns it.
    #[serde(skip)]
    pub top_selection: Option<Vec<(String, Vec<String>)>>,
    /// If true, later jobs get the Python that this run syncs.
    pub sync_mods: Value,
    /// `state.check` lets the tree's Python do anything.
    pub(crate) trust_python: bool,
    /// Ignored: it matters only with `cache`.
    #[serde(rename = "cache_name")]
    _cache_name: Value,
    cache: bool,
    force: bool,
    state_events: bool,
}

impl Options {
    /// Rejects the options that are supported only when off.
    pub fn check(&self) -> Result<()> {
        ensure!(!self.cache, "`cache` is not supported; every run compiles the current files");
        ensure!(!self.force, "`force` is not supported; no state runs without a whole pillar");
        ensure!(!self.state_events, "`state_events` is not supported; use `fire_event` on a state");
        Ok(())
    }

    /// Whether the run waits for one that is in progress.
    pub fn queues(&self, settings: &StateSettings) -> bool {
        self.queue.as_ref().map_or(settings.state_queue, python::is_true)
    }

    /// The file environment that the call or the settings choose, if any.
    pub fn saltenv(&self, settings: &StateSettings) -> Option<String> {
        self.saltenv.clone().or_else(|| settings.saltenv.clone())
    }

    /// The pillar environment that the run asks for, if any.
    pub fn pillarenv(&self, settings: &StateSettings) -> Option<String> {
        let saltenv = self.saltenv(settings).filter(|_| settings.pillarenv_from_saltenv);
        self.pillarenv.clone().or(saltenv)
    }
}
