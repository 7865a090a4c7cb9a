//! Brine's minion daemon and its one-shot command. The binaries are the only public interface.

mod beacons;
#[doc(hidden)]
pub mod cli;
mod config;
mod daemon;
mod filesystem;
mod grains;
mod inventory;
mod jobs;
mod link;
mod modules;
mod orders;
mod resources;
mod schedule;
mod sources;
mod states;
mod system;
