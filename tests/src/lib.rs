//! Brine's process harness, end-to-end tests, benchmark and demo.

pub mod harness;
pub mod standard_resource;
pub mod supervisor;

// The master's event store, which the simulation compiles, looks for this at the crate's root.
#[cfg(test)]
#[allow(dead_code, reason = "only the running master has backups and vitals")]
#[path = "../../master/src/database.rs"]
mod database;
#[cfg(test)]
mod simulation;
