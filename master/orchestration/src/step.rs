//! The handle through which a step acts, and what the steps of a run share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use brine_matchers::TargetSpec;
use brine_runtime::clock::Timestamp;
use brine_runtime::locked::Locked;
use brine_wire::Call;
use brine_wire::minion::jobs::Jid;
use brine_wire::value::{Value, from_value, to_value};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::host::Host;
use crate::inputs::Inputs;
use crate::journal::{ActionKey, CallOutcome, Job, JobOutcome, Journal, Targets};

/// The place of the events that a wait has used, each with the id that it answered for.
const CONSUMED: &str = "consumed";

/// The place of the changes that `no_log` hides in a step's result.
pub(crate) const HIDDEN_CHANGES: &str = "changes";

/// One execution of a run, or its compilation.
pub(crate) struct Execution {
    pub(crate) inputs: Arc<Inputs>,
    /// `None` while the run is compiled.
    pub(crate) journal: Option<Arc<dyn Journal>>,
    /// By tag, the results of the steps that have ended.
    pub(crate) results: Mutex<BTreeMap<String, Value>>,
    /// By tag, the jid of each step's latest action.
    pub(crate) jids: Mutex<BTreeMap<String, Jid>>,
}

/// A step of a run. A `place` names an action or a value within one attempt of the step.
#[derive(Clone)]
pub struct Step(Arc<StepInner>);

struct StepInner {
    execution: Arc<Execution>,
    tag: String,
    attempt: AtomicU32,
    unnamed_places: AtomicU32,
}

impl Execution {
    pub(crate) fn new(inputs: Arc<Inputs>, journal: Option<Arc<dyn Journal>>) -> Arc<Self> {
        Arc::new(Self { inputs, journal, results: Mutex::default(), jids: Mutex::default() })
    }
}

impl Step {
    pub(crate) fn new(execution: Arc<Execution>, tag: &str) -> Self {
        let (attempt, unnamed_places) = Default::default();
        Self(Arc::new(StepInner { execution, tag: tag.into(), attempt, unnamed_places }))
    }

    pub fn journal(&self) -> &dyn Journal {
        self.0.execution.journal.as_deref().expect("a step is applied only in a run")
    }

    pub fn host(&self) -> &dyn Host {
        &*self.0.execution.inputs.host
    }

    /// Computes a value, unless an earlier execution has. An error is not remembered.
    pub fn remember<T: Serialize + DeserializeOwned>(
        &self,
        place: &str,
        compute: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let key = self.key(place);
        if let Some(recorded) = self.journal().recorded(&key) {
            return Ok(from_value(recorded)?);
        }
        let value = compute()?;
        self.journal().record(&key, to_value(&value)?)?;
        Ok(value)
    }

    /// Like [`remember`](Self::remember), but also remembers an error. If the computation
    /// `has_effects`, one that was interrupted is not repeated.
    pub(crate) fn perform<T: Serialize + DeserializeOwned>(
        &self,
        place: &str,
        has_effects: bool,
        compute: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let outcome = self.remember(place, || {
            self.journal().check()?;
            ensure!(
                !has_effects || self.journal().start_once(&self.key(&format!("{place}/start")))?,
                "its outcome is unknown, since the master stopped while it ran"
            );
            Ok(match compute() {
                Ok(value) => (Some(value), None),
                Err(error) => (None, Some(format!("{error:#}"))),
            })
        });
        let (value, error): (Option<T>, Option<String>) = outcome?;
        value.ok_or_else(|| anyhow!(error.unwrap_or_default()))
    }

    /// What the target selected when the step first asked.
    pub fn targets(
        &self,
        place: &str,
        spec: &TargetSpec,
        call: &Call,
        subset: Option<u64>,
    ) -> Result<Targets> {
        self.remember(place, || {
            // A subset is recorded for the whole run, so that no retry or resume draws other hosts.
            let of_run = kept("", &format!("{}/{place}", self.0.tag));
            if let Some(drawn) = self.journal().recorded(&of_run) {
                return Ok(from_value(drawn)?);
            }
            let targets = self.journal().targets(spec, call, subset)?;
            if subset.is_some() && !targets.found.is_empty() {
                self.journal().record(&of_run, to_value(&targets)?)?;
            }
            Ok(targets)
        })
    }

    pub fn job(&self, place: &str, job: &Job) -> Result<JobOutcome> {
        self.journal().job(&self.key(place), job)
    }

    pub fn runner(&self, place: &str, call: &Call) -> Result<CallOutcome> {
        self.journal().runner(&self.key(place), call)
    }

    pub fn wheel(&self, place: &str, call: &Call) -> Result<CallOutcome> {
        self.journal().wheel(&self.key(place), call)
    }

    /// Sleeps until `length` after the step first came here.
    pub fn sleep(&self, place: &str, length: Duration) -> Result<()> {
        let start = self.remember(place, || Ok(Timestamp::now()))?;
        self.journal().sleep(length.saturating_sub(Timestamp::now().since(start)))
    }

    pub fn progress(&self, progress: Value) {
        self.journal().progress(&self.0.tag, progress);
    }

    pub(crate) fn execution(&self) -> &Arc<Execution> {
        &self.0.execution
    }

    /// Whether this stands for the run itself.
    pub(crate) fn is_whole_run(&self) -> bool {
        self.0.tag.is_empty()
    }

    pub(crate) fn begin_attempt(&self) {
        self.0.attempt.fetch_add(1, Ordering::Relaxed);
    }

    /// The place of the engine's next guard, slot or delay, whose order is always the same.
    pub(crate) fn next_place(&self) -> String {
        format!("engine/{}", self.0.unnamed_places.fetch_add(1, Ordering::Relaxed))
    }

    /// Sets the `__jid__` of the step's result.
    pub(crate) fn report_jid(&self, jid: Jid) {
        self.0.execution.jids.locked().insert(self.0.tag.clone(), jid);
    }

    /// Stores a value for later steps.
    pub(crate) fn keep(&self, place: &str, value: Value) -> Result<()> {
        self.journal().record(&kept(&self.0.tag, place), value)
    }

    pub(crate) fn consume(&self, events: &[(String, String)]) -> Result<()> {
        self.keep(CONSUMED, to_value(events)?)
    }

    /// What the steps that have succeeded have [consumed](Self::consume).
    pub(crate) fn consumed(&self) -> Result<BTreeSet<(String, String)>> {
        let mut all = BTreeSet::new();
        for (tag, result) in self.0.execution.results.locked().iter() {
            let recorded = self.journal().recorded(&kept(tag, CONSUMED));
            if let Some(events) = recorded.filter(|_| result["result"] == true) {
                all.extend(from_value::<Vec<(String, String)>>(events)?);
            }
        }
        Ok(all)
    }

    /// The result of the step with this id, including the changes that `no_log` hides.
    pub(crate) fn result_of(&self, id: &str) -> Result<Value> {
        let results = self.0.execution.results.locked();
        let mut found = results.iter().filter(|(_, result)| result["__id__"] == id);
        let (tag, result) = found.next().with_context(|| {
            format!("no step `{id}` has ended; check the id, and `require` that step")
        })?;
        ensure!(found.next().is_none(), "several steps have the id `{id}`");
        let mut result = result.clone();
        if let Some(changes) = self.journal().recorded(&kept(tag, HIDDEN_CHANGES)) {
            result["changes"] = changes;
        }
        Ok(result)
    }

    fn key(&self, place: &str) -> ActionKey {
        let attempt = self.0.attempt.load(Ordering::Relaxed);
        ActionKey { step: self.0.tag.clone(), attempt, place: place.into() }
    }
}

fn kept(tag: &str, place: &str) -> ActionKey {
    ActionKey { step: tag.into(), attempt: 0, place: place.into() }
}
