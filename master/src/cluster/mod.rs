//! What masters share: their [`membership`], then [`raft`] for the few facts that need one answer,
//! and [`banks`] for replicated rows.

pub(crate) mod banks;
pub(crate) mod membership;
pub(crate) mod raft;
