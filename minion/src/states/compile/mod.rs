//! Turns SLS files into a plan. It reads nothing but its [`Sources`], and changes nothing.
//!
//! Each `sls` gives `declaration`s, which are gathered with their includes as the `high` data and
//! then `amend`ed by one another. Each declaration becomes one `chunk` for each of its names. The
//! `requisites` of the chunks make a graph, which is put in `order` as the `plan`.

mod amend;
mod chunk;
mod declaration;
mod high;
mod order;
mod plan;
mod requisites;
mod sls;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::Result;
use brine_common::tree::TreePath;
use brine_wire::value::Value;
pub(super) use chunk::Chunk;
pub(super) use high::High;
pub(super) use plan::{Plan, Step};
pub(super) use requisites::{Kind, is_requisite};
pub(super) use sls::Sls;

pub(super) trait Sources {
    /// Every SLS name of an environment.
    fn names(&self, environment: &str) -> Result<Vec<String>>;

    /// Says that these will be rendered soon.
    fn expect(&self, environment: &str, names: &[String]);

    /// The file of an SLS and its data, or `None` if there is no such SLS.
    fn render(&self, environment: &str, sls: &str) -> Result<Option<(TreePath, Arc<Value>)>>;
}

/// All that keeps a tree from compiling.
#[derive(Debug, Default, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub(crate) struct Faults(pub(crate) Vec<String>);

impl Faults {
    fn note<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.0.push(format!("{error:#}"))).ok()
    }

    fn or<T>(self, value: T) -> Result<T> {
        if self.0.is_empty() { Ok(value) } else { Err(self.into()) }
    }
}
