//! Operations on the cluster that involve the data of several components.

pub(crate) mod removal;
pub(crate) mod status;
