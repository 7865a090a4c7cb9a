//! SQL over a snapshot of the index. SQLite runs the statement, after it has been rewritten so that
//! cells which are text compare as their author means.
//!
//! ```text
//! syntax    parses the statement
//! rewrite   resolves its names in the catalog, and gives each operand the form that its use needs.
//!           Each mention of a table becomes a scan, with the conditions on one column as filters
//! engine    applies the filters, and serves the scans to SQLite as virtual tables
//! ```

mod budget;
mod catalog;
mod datum;
mod engine;
mod error;
mod plan;
mod rewrite;
mod syntax;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use budget::Limits;
pub use catalog::{ColumnSchema, TableSchema, Tables, schema};
pub use engine::Sink;
pub use error::Error;
pub use syntax::{Mentions, mentions};

/// Runs one `SELECT` on the calling thread, and returns its warnings.
pub fn query(
    tables: &Tables,
    sql: &str,
    limits: &Limits,
    cancel: &Arc<AtomicBool>,
    sink: &mut dyn Sink,
) -> Result<Vec<String>, Error> {
    let budget = Arc::new(budget::Budget::new(*limits, cancel.clone()));
    stacker::grow(syntax::STACK_BYTES, || {
        let plan = rewrite::plan(tables, sql, &budget)?;
        engine::run(&tables.snapshot, plan, &budget, sink)
    })
}
