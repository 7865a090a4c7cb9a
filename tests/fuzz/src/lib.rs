//! Generated inputs for unit tests. It uses no other crate of Brine, so any of them can use it.

pub mod golden;
mod mutator;
mod samples;

pub use mutator::Mutator;
pub use samples::samples;
