//! The names, ids, keys and chunks that messages are made of.

pub(crate) mod call;
pub(crate) mod chunk;
pub(crate) mod ids;
pub(crate) mod keys;
pub(crate) mod manifest;
pub(crate) mod names;
pub mod packed;
pub mod rotation;
pub mod seal;
