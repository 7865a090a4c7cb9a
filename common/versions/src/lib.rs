//! The orders of version numbers.

pub mod debian;
pub mod general;
pub mod rpm;
