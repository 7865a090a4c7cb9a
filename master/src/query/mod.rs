//! Resolves targets to minions and resources. [`fleet`] is the entry point for a running master,
//! and [`targeting`] evaluates a target on a snapshot of the index.

pub(crate) mod change_filter;
pub(crate) mod fleet;
pub(crate) mod targeting;
