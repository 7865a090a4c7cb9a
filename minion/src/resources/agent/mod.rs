//! The agent: this program, copied to a roster's host and run there over ssh.
//!
//! The managing minion compiles a run and sends it orders in the `protocol`. The agent executes
//! them, and asks its `manager` for files and the pillar.

mod manager;
pub(crate) mod protocol;

pub(crate) use manager::Manager;

/// The only argument with which either of the minion's programs is the agent.
pub(crate) const FLAG: &str = "--agent";

/// The prefixes of the entries in the agent's directory on a host: an installed build, and one that
/// is still being uploaded.
pub(crate) const BUILD_PREFIX: &str = "build-";
pub(crate) const UPLOAD_PREFIX: &str = "upload-";
