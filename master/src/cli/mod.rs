//! The command lines of the master's five programs.

pub mod brine;
mod connection;
pub mod cp;
mod interrupt;
mod job;
pub mod key;
pub mod master;
pub mod run;
mod run_display;
mod statement;
mod stored_run;
mod target_flags;
mod waves;
