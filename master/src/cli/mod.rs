//! The command lines of the master's five programs.

pub mod brine;
pub mod cp;
mod interrupt;
mod job;
pub mod key;
pub mod master;
pub mod run;
mod statement;
mod target_flags;
