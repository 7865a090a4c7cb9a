//! Jinja's built-in filters, tests and functions. Each submodule has a table of its own.

mod functions;
mod numbers;
mod pprint;
mod predicates;
mod sequences;
mod strings;

use std::collections::HashMap;

use crate::{Builtin, Error, Result};

pub type Table = &'static [(&'static str, Builtin)];

type Names = HashMap<&'static str, Builtin, foldhash::fast::RandomState>;

/// The filters, tests and functions available to a template.
pub struct Dialect {
    filters: Names,
    tests: Names,
    functions: Names,
}

impl Dialect {
    /// Combines the built-ins with these tables, which override built-ins of the same name.
    pub fn new(filters: &[Table], tests: Table, functions: Table) -> Self {
        let names = |builtin: &[Table], more: &[Table]| {
            builtin.iter().chain(more).copied().flatten().copied().collect()
        };
        Self {
            filters: names(&[numbers::FILTERS, sequences::FILTERS, strings::FILTERS], filters),
            tests: names(&[predicates::TESTS], &[tests]),
            functions: names(&[functions::FUNCTIONS], &[functions]),
        }
    }

    pub fn filter(&self, name: &str) -> Result<Builtin> {
        self.filters
            .get(name)
            .copied()
            .ok_or_else(|| Error::new(format!("filter {name} is unknown")))
    }

    pub fn test(&self, name: &str) -> Result<Builtin> {
        self.tests.get(name).copied().ok_or_else(|| Error::new(format!("test {name} is unknown")))
    }

    pub(crate) fn function(&self, name: &str) -> Option<Builtin> {
        self.functions.get(name).copied()
    }
}
