//! Clustering: [`membership`] and peer links, [`raft`] for the state that needs consensus,
//! [`banks`] for bulk data that is eventually consistent, and [`ownership`] of batches and runs.

pub(crate) mod banks;
pub(crate) mod membership;
pub(crate) mod ownership;
pub(crate) mod raft;
