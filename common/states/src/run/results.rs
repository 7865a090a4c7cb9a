//! Builds the return of a run, and sends the results that have `fire_event`.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_runtime::locked::Locked;
use brine_runtime::python;
use brine_sls::pillar;
use brine_wire::value::{Map, Value, json};

use super::decision::StepResult;
use crate::compile::{AbsentListen, Chunk};
use crate::runtime::Runtime;
use crate::time_zone;

/// The maximum number of bytes of a state's name in an event tag. A name can be a whole script.
const MAX_NAME_IN_TAG: usize = 200;

pub(super) struct Results<'a> {
    runtime: &'a dyn Runtime,
    revision: Option<Value>,
    /// By tag, in the order in which the states started. A state that is still running has only its
    /// number.
    entries: &'a Mutex<Map>,
    skipped_numbers: usize,
}

#[derive(Clone)]
pub(super) struct Timer {
    started: Instant,
    /// The local time of day at the start.
    clock: String,
    /// Set if the state ran on its own thread, and so may have ended before it is reported.
    parallel_duration: Option<Duration>,
}

impl<'a> Results<'a> {
    pub(super) fn new(
        runtime: &'a dyn Runtime,
        revision: Option<Value>,
        entries: &'a Mutex<Map>,
    ) -> Self {
        Self { runtime, revision, entries, skipped_numbers: 0 }
    }

    /// Salt numbers each call of a function, so a state that reacts to a watch uses up two numbers.
    pub(super) fn skip_number(&mut self) {
        self.skipped_numbers += 1;
    }

    fn next_number(&self) -> usize {
        self.entries.locked().len() + self.skipped_numbers
    }

    /// Keeps the next position for a state whose result comes later.
    pub(super) fn reserve(&mut self, chunk: &Chunk) {
        let number = self.next_number();
        self.entries.locked().insert(chunk.tag(), number.into());
    }

    /// `name` is the chunk's name after slots are resolved.
    pub(super) fn add(
        &mut self,
        (chunk, name): (&Chunk, &str),
        StepResult { outcome, has_run }: &StepResult,
        timer: &Timer,
    ) {
        // A slot's value may be the secret that `no_log` is meant to hide.
        let name = if chunk.has_flag("no_log") { &chunk.name } else { name };
        let tag = chunk.tag();
        let number = self.entries.locked().get(&tag).and_then(Value::as_u64);
        let number = number.unwrap_or(self.next_number() as u64);
        if let Some(mut result) = self.runtime.earlier_result(&tag).filter(|_| *has_run) {
            result["__run_num__"] = number.into();
            return self.insert(tag, result);
        }
        let duration = timer.parallel_duration.unwrap_or_else(|| timer.started.elapsed());
        let mut result = json!({
            "name": name, "changes": outcome.changes, "result": outcome.result, "comment": outcome.comment,
            "__sls__": (!chunk.sls.is_empty()).then_some(chunk.sls.as_str()), "__run_num__": number,
            "start_time": timer.clock, "duration": duration.as_micros() as f64 / 1000.0,
            "__id__": chunk.id,
        });
        if !has_run {
            result["__state_ran__"] = false.into();
        }
        if timer.parallel_duration.is_some() {
            result["__parallel__"] = true.into();
        }
        if let Some(revision) = &self.revision {
            result["__revision__"] = revision.clone();
        }
        if chunk.has_flag("no_log") {
            ["changes", "comment"].into_iter().for_each(|part| pillar::mask(&mut result[part]));
        }
        let mut warnings = [&*chunk.warnings, &outcome.warnings].concat();
        if let Err(error) = self.fire_event(chunk, name, &result) {
            warnings.push(format!("`fire_event` sent nothing: {error:#}."));
        }
        if !warnings.is_empty() {
            result["warnings"] = warnings.into();
        }
        self.insert(tag, result);
    }

    fn insert(&self, tag: String, mut result: Value) {
        self.runtime.complete_result(&tag, &mut result);
        self.entries.locked().insert(tag, result);
    }

    /// Adds the failure that Salt reports for a `listen` or `listen_in` of an absent state.
    pub(super) fn add_absent(&mut self, AbsentListen { module, name, .. }: &AbsentListen) {
        let result = json!({
            "name": format!("listen_{module}:{name}"), "changes": {}, "result": false,
            "comment": format!("Referenced state {module}: {name} does not exist"),
            "__run_num__": self.next_number(),
        });
        let tag = format!("Listen_Error_|-listen_{name}_|-listen_{module}_|-Listen_Error");
        self.entries.locked().entry(tag).or_insert(result);
    }

    pub(super) fn into_map(self) -> Map {
        std::mem::take(&mut *self.entries.locked())
    }

    fn fire_event(&self, chunk: &Chunk, name: &str, result: &Value) -> Result<()> {
        let name = match chunk.arguments.get("fire_event") {
            _ if self.runtime.is_test() => return Ok(()),
            Some(Value::Bool(true)) => name.to_owned(),
            Some(name) if python::is_true(name) => python::text(name),
            _ => return Ok(()),
        };
        self.runtime.fire_event(&name[..name.floor_char_boundary(MAX_NAME_IN_TAG)], result)
    }
}

impl Timer {
    pub(super) fn start() -> Self {
        let now =
            time_zone::read_within(Duration::from_secs(1)).to_datetime(jiff::Timestamp::now());
        let clock = now.strftime("%H:%M:%S%.6f").to_string();
        Self { started: Instant::now(), clock, parallel_duration: None }
    }

    /// Called on a parallel state's thread when the state ends.
    pub(super) fn stop_parallel(self) -> Self {
        Self { parallel_duration: Some(self.started.elapsed()), ..self }
    }
}
