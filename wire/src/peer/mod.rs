//! The messages between the masters of a cluster. [`messages`] lists them.

pub mod audit;
pub mod banks;
pub mod cluster;
pub mod history;
pub mod log;
pub mod messages;
pub mod relay;
pub mod shards;
pub mod tokens;
