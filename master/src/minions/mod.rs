//! Minions' keys, and which minions are connected.

pub(crate) mod keys;
pub(crate) mod sessions;
