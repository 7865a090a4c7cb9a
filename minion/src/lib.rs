//! Brine's minion daemon and its one-shot command. The binaries are the only public interface.
//!
//! Each module uses only those before it: `grains`, `resources`, `client`, `exec`, `states`,
//! `modules`, `jobs`, `automation`, `daemon`, `cli`.

mod automation;
#[doc(hidden)]
pub mod cli;
mod client;
mod daemon;
mod exec;
mod grains;
mod jobs;
mod modules;
mod resources;
mod states;
