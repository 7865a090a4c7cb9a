//! Brine's master daemon and its clients. The binaries are the only public interface.

mod api;
mod automation;
#[doc(hidden)]
pub mod cli;
mod cluster;
mod config;
mod content;
mod data_dir;
mod disk;
mod events;
mod inventory;
mod jobs;
mod metrics;
mod mine;
mod minions;
mod query;
mod server;
mod stamp;
mod store_id;
