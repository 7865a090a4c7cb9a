//! Clustering: [`membership`] and peer links, [`raft`] for the state that needs consensus, and
//! [`banks`] for bulk data that is eventually consistent.

pub(crate) mod banks;
pub(crate) mod membership;
pub(crate) mod raft;
