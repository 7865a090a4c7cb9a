//! The functions that are the same in every template and in a job.

use brine_jinja::Builtin;

use super::{hashutil, matching, merges, network, paths, random, slsutil};

/// It reads the host only by calling other functions.
pub struct PortableFunction {
    pub name: &'static str,
    pub help: &'static str,
    /// The names, with spaces between them. In a job, one that ends in `!` gets its argument as it
    /// was typed.
    pub(super) parameters: &'static str,
    pub(super) run: Builtin,
}

pub(super) const fn function(
    name: &'static str,
    parameters: &'static str,
    help: &'static str,
    run: Builtin,
) -> PortableFunction {
    PortableFunction { name, help, parameters, run }
}

impl PortableFunction {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        const ALL: [&[PortableFunction]; 7] = [
            hashutil::FUNCTIONS,
            matching::FUNCTIONS,
            merges::FUNCTIONS,
            network::FUNCTIONS,
            paths::FUNCTIONS,
            random::FUNCTIONS,
            slsutil::FUNCTIONS,
        ];
        ALL.into_iter().flatten()
    }

    pub(in crate::template) fn find(name: &str) -> Option<&'static Self> {
        Self::all().find(|function| function.name == name)
    }

    pub fn parameters(&self) -> Vec<&'static str> {
        self.parameters.split_whitespace().map(|name| name.trim_end_matches('!')).collect()
    }

    pub(in crate::template) fn takes_text(&self, parameter: &str) -> bool {
        self.parameters.split_whitespace().any(|name| name.strip_suffix('!') == Some(parameter))
    }
}
