//! Jinja's built-in filters, tests and functions. Each submodule has a table of its own.

mod functions;
mod numbers;
mod pprint;
mod predicates;
mod sequences;
mod strings;
mod wrap;

pub use numbers::{parse_float, parse_whole};
pub use wrap::Wrapper;

use crate::{Dialect, Table};

impl Dialect {
    /// Combines the built-ins with these tables, which override built-ins of the same name.
    pub fn new(filters: &[Table], tests: Table, functions: Table) -> Self {
        let filters = [&[numbers::FILTERS, sequences::FILTERS, strings::FILTERS], filters].concat();
        Self::from_tables(&filters, &[predicates::TESTS, tests], &[functions::FUNCTIONS, functions])
    }
}
