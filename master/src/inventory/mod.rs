//! Minions' resources: stored and indexed by the [`registry`], and placed on a ring by [`shards`].

pub(crate) mod registry;
pub(crate) mod shards;
