//! Minions' resources. [`placement`] says which masters own a chunk, the [`registry`] stores and
//! indexes this master's, and [`shards`] copies and queries those of other masters.

pub(crate) mod placement;
pub(crate) mod registry;
pub(crate) mod shards;
