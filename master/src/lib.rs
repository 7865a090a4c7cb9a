//! Brine's master daemon and its clients. The binaries are the only public interface.

mod backup;
mod banks;
mod chunks;
mod cluster;
#[doc(hidden)]
pub mod commands;
mod config;
mod consensus;
mod control;
mod data_dir;
mod database;
mod disk;
mod events;
mod files;
mod git;
mod index;
mod inquiry;
mod jobs;
mod keys;
mod mine;
mod pillar;
mod plans;
mod reactor;
mod registry;
mod reserve;
mod runners;
mod service;
mod sessions;
mod shards;
mod stamp;
mod store_id;
mod table;
mod targeting;
mod vitals;
mod worker;
mod writes;
