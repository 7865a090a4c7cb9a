//! Orchestration: the state engine on a master.

mod journal;

pub use journal::{ActionKey, CallOutcome, Job, JobOutcome, Journal, Target, Targets, Verdict};
