//! Minions' [`keys`] and [`sessions`], and what needs both or the cluster: [`replication`] of keys
//! and inventories, refreshing inventory [`sources`], and [`rotation`] of the master key.

pub(crate) mod keys;
pub(crate) mod replication;
pub(crate) mod rotation;
pub(crate) mod sessions;
pub(crate) mod sources;
