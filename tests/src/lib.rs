//! Brine's process harness, end-to-end tests, benchmark and demo.

pub mod harness;
pub mod standard_resource;
pub mod supervisor;

#[cfg(test)]
mod simulation;
