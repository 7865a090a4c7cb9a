//! Orchestration: the state engine on a master.
//!
//! A `request` is compiled once into an `orchestration`, with the `inputs` that the master's `host`
//! supplies. Executing it calls the `steps`, each of which acts through its `step` handle on the
//! `journal`. Executing it again over the same journal continues the run.

mod compile_error;
mod earlier_steps;
mod fleet;
mod functions;
mod host;
mod inputs;
mod journal;
mod local;
mod orchestration;
mod request;
pub mod rollout;
mod runtime;
pub mod salt_arguments;
mod step;
mod steps;
mod untrusted_pillar;

pub use compile_error::CompileError;
pub use fleet::{Fleet, Hold, PlanUnits};
pub use host::{ActionKind, EventReader, Host, LogEntry, OrchestrationSettings, Trust};
pub use journal::{ActionKey, CallOutcome, Job, JobOutcome, Journal, Target, Targets, Verdict};
pub use orchestration::{Orchestration, StepInfo, answer, compile, return_of, show};
pub use request::{Request, STARTERS, starts_run, takes_files};
pub use step::Step;
