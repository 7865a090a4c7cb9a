//! Brine's process harness, end-to-end tests, benchmark and demo.

pub mod harness;
pub mod standard_resource;
pub mod supervisor;

// The simulation compiles the master's event store, which expects these modules at the crate root.
#[cfg(test)]
#[allow(dead_code, reason = "only the running master has backups")]
#[path = "../../master/src/database/mod.rs"]
mod database;
#[cfg(test)]
#[allow(dead_code, reason = "only the running master has a reserve")]
#[path = "../../master/src/reserve.rs"]
mod reserve;
#[cfg(test)]
mod simulation;
#[cfg(test)]
#[allow(dead_code, reason = "only the running master reports its status")]
#[path = "../../master/src/writes.rs"]
mod writes;
