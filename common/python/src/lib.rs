//! Runs a file tree's own Python, and Salt's modules, in worker processes.
//!
//! A [`Pool`] stores a tree's files as [`Code`], and keeps idle workers. A job or a state run has a
//! [`Session`], whose requests block. While one lasts, Python calls back through a [`Host`].
//!
//! The worker's source is in `worker/`, and the `salt` package for hosts without Salt in `shim/`.

mod code;
mod error;
mod function;
mod interpreter;
mod lists;
mod output;
mod pool;
mod session;
mod store;
#[cfg(test)]
mod tests;
mod worker;

pub use code::Code;
pub use error::{Error, Failure};
pub use function::{Function, Kind, Origin, Parameter};
pub use lists::{NameLists, module_name};
pub use pool::{Pool, PythonSettings};
pub use session::{Grains, Host, Request, Script, Session};
pub use store::Files;
