//! Looks up filters, tests and functions by name.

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
    /// A later table overrides an earlier one.
    pub(crate) fn from_tables(filters: &[Table], tests: &[Table], functions: &[Table]) -> Self {
        let names = |tables: &[Table]| tables.iter().copied().flatten().copied().collect();
        Self { filters: names(filters), tests: names(tests), functions: names(functions) }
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
