//! The hosts and resources that some rules admit, as targets for the master to resolve.

use std::sync::Arc;

use brine_matchers::{Nodegroups, Target, TargetError, TargetKind, TargetSpec};

use crate::rule::{Rule, Subject};

/// Clauses of compound targets. A host is admitted if every clause has a target that selects it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Hosts(Vec<Vec<Arc<str>>>);

impl Hosts {
    pub fn all() -> Self {
        Self(Vec::new())
    }

    pub fn none() -> Self {
        Self(vec![Vec::new()])
    }

    pub fn is_all(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_none(&self) -> bool {
        self.0.iter().any(Vec::is_empty)
    }

    pub fn clauses(&self) -> &[Vec<Arc<str>>] {
        &self.0
    }

    /// A target that is malformed, such as a token's after its nodegroup was removed, is left out.
    pub fn target(&self, nodegroups: &Nodegroups) -> Target {
        let any_of = |clause: &Vec<Arc<str>>| {
            Target::Or(clause.iter().filter_map(|text| parse(text, nodegroups).ok()).collect())
        };
        Target::And(self.0.iter().map(any_of).collect())
    }

    /// Keeps the hosts that one of `rules` has.
    pub(crate) fn narrow<'a>(&mut self, rules: impl Iterator<Item = &'a Rule>) {
        let mut clause = Vec::new();
        for rule in rules {
            match &rule.subject {
                Subject::AllHosts => return,
                Subject::Hosts(target) => clause.push(target.clone()),
                Subject::Every(_) | Subject::Module(_) => {}
            }
        }
        clause.sort();
        clause.dedup();
        if !self.0.contains(&clause) {
            self.0.push(clause);
        }
    }
}

pub(crate) fn parse(text: &str, nodegroups: &Nodegroups) -> Result<Target, TargetError> {
    Target::parse(&TargetSpec::new(TargetKind::Compound, text), nodegroups)
}
