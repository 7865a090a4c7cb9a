//! The file server and pillar, and the git mirrors that both read.

pub(crate) mod files;
pub(crate) mod git;
pub(crate) mod pillar;
pub(crate) mod python;
