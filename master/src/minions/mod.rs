//! Minions' [`keys`] and [`sessions`], the [`replication`] of keys and inventories from peers,
//! refreshes of inventory [`sources`], and [`rotation`] of the master key.

pub(crate) mod keys;
pub(crate) mod replication;
pub(crate) mod rotation;
pub(crate) mod sessions;
pub(crate) mod sources;
