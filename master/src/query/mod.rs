//! Resolves targets to minions and resources.

pub(crate) mod fleet;
pub(crate) mod targeting;
