//! A list of rules: those of one user or group, or the `perms` of a token or a hook.

use std::fmt;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use brine_matchers::{Budget, Nodegroups};
use brine_runtime::yaml::Node;
use brine_wire::value::Value;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::rule::Rule;
use crate::{hosts, syntax};

/// Every member keeps the compiled patterns of every token.
const COMPILED_BYTES: usize = 2 << 20;

/// It is serialized as it was written.
#[derive(Clone, Default)]
pub struct Perms(pub(crate) Arc<[Rule]>);

impl Perms {
    pub fn parse(list: &Value) -> Result<Self> {
        let rules =
            syntax::rules(&Node::from(list), Budget::new(COMPILED_BYTES), &|_| "perms".to_owned());
        rules.map(|rules| Self(rules.into())).map_err(|why| anyhow!("{}", why.problem))
    }

    /// Fails if a rule's target is malformed. Such a rule would admit nothing.
    pub fn check(&self, nodegroups: &Nodegroups) -> Result<()> {
        for rule in self.0.iter() {
            if let Some(Err(why)) = rule.target().map(|text| hosts::parse(text, nodegroups)) {
                return Err(anyhow!("{}: {why}", rule.source));
            }
        }
        Ok(())
    }

    /// Like [`check`](Self::check), for the `perms` that a user gives a token.
    pub(crate) fn check_given(&self, may_test_pillar: bool, nodegroups: &Nodegroups) -> Result<()> {
        let targets = Vec::from_iter(self.0.iter().filter_map(Rule::target));
        // Together they have the limits of one target.
        if !targets.is_empty() {
            let all = format!("( {} )", targets.join(" ) or ( "));
            if let Err(why) = hosts::parse(&all, nodegroups) {
                return Err(anyhow!("the targets in perms: {why}"));
            }
        }
        self.check(nodegroups)?;
        // What the token is refused would show what the pillar holds.
        let tests_pillar =
            |text: &&str| hosts::parse(text, nodegroups).is_ok_and(|it| it.needs_pillar());
        ensure!(
            may_test_pillar || !targets.iter().any(tests_pillar),
            "a target in perms may test pillar only if you may run pillar.items on all your hosts"
        );
        Ok(())
    }

    /// An estimate of the memory that its patterns take.
    pub fn compiled_bytes(&self) -> usize {
        self.0.iter().map(|rule| rule.compiled_bytes).sum()
    }

    pub fn to_value(&self) -> Value {
        self.0.iter().map(|rule| rule.text.clone()).collect()
    }
}

impl PartialEq for Perms {
    fn eq(&self, other: &Self) -> bool {
        self.0.iter().map(|rule| &rule.text).eq(other.0.iter().map(|rule| &rule.text))
    }
}

impl fmt::Debug for Perms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.to_value())
    }
}

impl Serialize for Perms {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.to_value().serialize(to)
    }
}

impl<'de> Deserialize<'de> for Perms {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Self::parse(&Value::deserialize(from)?).map_err(D::Error::custom)
    }
}
