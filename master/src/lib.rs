//! Brine's master daemon and its clients. The binaries are the only public interface.
//!
//! Each module uses only those on the lines above it:
//!
//! ```text
//! data_dir, metrics
//! cluster      membership, then raft and banks
//! events       the event log
//! audit        the audit log
//! tokens       the API's tokens
//! inventory    minions' resources
//! minions      keys and sessions
//! content      files and pillar
//! query        resolves targets
//! mine, jobs
//! automation   the reactor and plans
//! api          the requests of clients
//! server       startup, and the dispatch of what minions and peers send
//! cli          the commands
//! ```

// The future of a request nests more deeply than the default allows.
#![recursion_limit = "256"]

mod api;
mod audit;
mod automation;
#[doc(hidden)]
pub mod cli;
mod cluster;
mod content;
mod data_dir;
mod events;
mod http;
mod inventory;
mod jobs;
mod metrics;
mod mine;
mod minions;
mod query;
mod server;
mod tokens;
