//! Compiles SLS files into a plan. It reads only its [`SlsSource`], and has no side effects.
//!
//! `sls` parses each file into `declaration`s. `high` collects them with their includes, and
//! `reconcile` applies `extend`, `use` and `exclude`. Each declaration becomes one `chunk` per
//! name. The chunks' `requisites` form a graph, which `order` sorts into the `plan`.

mod chunk;
mod declaration;
mod high;
mod order;
mod plan;
mod reconcile;
mod requisites;
mod sls;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::Result;
use brine_sls::tree::TreePath;
use brine_wire::value::Value;

pub use chunk::Chunk;
pub(crate) use high::HighState;
pub(crate) use plan::{Plan, Step};
pub(crate) use requisites::{AbsentListen, RequisiteKind, is_requisite};
pub(crate) use sls::Sls;

pub(crate) trait SlsSource {
    /// Lists the SLS names of an environment.
    fn names(&self, environment: &str) -> Result<Vec<String>>;

    /// Hints that these SLS files will be rendered soon.
    fn prefetch_sls(&self, environment: &str, names: &[String]);

    /// Renders an SLS. Returns its path and data, or `None` if it does not exist.
    fn render(&self, environment: &str, sls: &str) -> Result<Option<(TreePath, Arc<Value>)>>;
}
