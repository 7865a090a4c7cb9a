//! The command lines of the minion's two programs.

pub mod call;
pub mod minion;
