//! The messages between a minion and a master. [`messages`] lists them.

pub mod events;
pub mod files;
pub mod jobs;
pub(crate) mod messages;
pub mod mine;
pub mod pillar;
pub mod plans;
pub mod reactions;
pub mod register;
pub mod resource_states;
