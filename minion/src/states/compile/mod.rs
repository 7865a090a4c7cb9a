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
pub(super) use chunk::Chunk;
pub(super) use high::HighState;
pub(super) use plan::{Plan, Step};
pub(super) use requisites::{RequisiteKind, is_requisite};
pub(super) use sls::Sls;

pub(super) trait SlsSource {
    /// Lists the SLS names of an environment.
    fn names(&self, environment: &str) -> Result<Vec<String>>;

    /// Hints that these SLS files will be rendered soon.
    fn prefetch_sls(&self, environment: &str, names: &[String]);

    /// Renders an SLS. Returns its path and data, or `None` if it does not exist.
    fn render(&self, environment: &str, sls: &str) -> Result<Option<(TreePath, Arc<Value>)>>;
}

/// All the errors that keep a state tree from compiling.
#[derive(Debug, Default, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub(crate) struct CompileErrors(pub(crate) Vec<String>);

impl CompileErrors {
    fn record<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.0.push(format!("{error:#}"))).ok()
    }

    fn into_result<T>(self, value: T) -> Result<T> {
        if self.0.is_empty() { Ok(value) } else { Err(self.into()) }
    }
}
