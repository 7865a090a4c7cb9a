//! The command lines of the minion's two programs.

mod agent;
pub mod call;
pub mod minion;
