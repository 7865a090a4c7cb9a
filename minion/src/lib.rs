//! Brine's minion service and its one-shot command. The binaries are the only interface.

#[doc(hidden)]
pub mod commands;
mod config;
mod filesystem;
mod functions;
mod grains;
mod inventory;
mod jobs;
mod link;
mod outbox;
mod resources;
mod service;
mod sources;
mod states;
