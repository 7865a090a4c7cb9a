//! The resources that this minion manages.
//!
//! `readers` parse files, commands' output and rosters into records, `url` gets pages for them,
//! and `host` lists what the minion's own host has. `sources` are the configured readers, one for
//! each type, and `inventory` registers their records with the masters. `backends` runs a function
//! on resources, through a `driver`, `ssh` or a `builtin` function. `selection` resolves a target
//! without a master. The `agent` is what ssh runs on a host when a shell is not enough.

pub(crate) mod agent;
mod backends;
mod builtin;
pub(crate) mod driver;
mod host;
pub(crate) mod inventory;
pub(crate) mod readers;
pub(crate) mod resource;
pub(crate) mod selection;
pub(crate) mod sources;
pub(crate) mod ssh;
mod url;

pub(crate) use backends::{Backend, BackendKind, Backends};
pub(crate) use ssh::ReadPurpose;
