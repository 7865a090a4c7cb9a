//! The requests of clients.

pub(crate) mod backup;
pub(crate) mod request;
pub(crate) mod runners;
pub(crate) mod status;
