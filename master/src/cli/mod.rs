//! The command lines of the master's four programs.

pub mod brine;
mod interrupt;
mod job;
pub mod key;
pub mod master;
pub mod run;
mod target_flags;
