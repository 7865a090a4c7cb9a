//! Brine's minion daemon and its one-shot command. The binaries are the only public interface.

mod beacons;
#[doc(hidden)]
pub mod commands;
mod config;
mod filesystem;
mod functions;
mod grains;
mod inventory;
mod jobs;
mod keyed_semaphore;
mod link;
mod orders;
mod outbox;
mod resources;
mod schedule;
mod secrets;
mod service;
mod sources;
mod states;
mod system;
