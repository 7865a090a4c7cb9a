//! Stores and replicates inventories. [`placement`] maps each chunk to the masters that own it, the
//! [`registry`] stores and indexes the local chunks, and [`shards`] copies and queries those on
//! other masters. [`history`] reads their past versions.

pub(crate) mod history;
pub(crate) mod placement;
pub(crate) mod registry;
pub(crate) mod shards;
