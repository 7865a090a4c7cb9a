//! Targets: the parser, and the reference matcher that defines what a target selects.
//!
//! A [`TargetSpec`] is what the operator typed. It parses into a [`Target`], a tree of [`Term`]s,
//! which matches one [`Entity`] at a time. The master's index evaluates the same tree, and must
//! give the same results. `docs/guide/targeting.md` describes the language.

mod budget;
mod compound;
#[cfg(test)]
mod conformance;
mod error;
#[cfg(test)]
mod fuzz;
mod glob;
mod grain;
mod names;
mod path;
mod pattern;
mod per_host;
mod pillar_matches;
mod pillar_terms;
pub mod python_regex;
mod regex;
mod regex_syntax;
mod scopes;
mod spec;
mod subnet;
mod term;
mod top_files;
mod words;

use brine_wire::value::Map;
use brine_wire::{MinionId, ResourceType};

pub use budget::Budget;
pub use error::{MatchError, TargetError};
pub use grain::{GrainTest, Tail};
pub use names::Names;
pub use path::{KEY_DELIMITER, PAIR_FIELDS, first_step, list_index, pair, value_at, walk};
pub use pattern::Pattern;
pub use pillar_matches::PillarMatches;
pub use regex::compile_anywhere;
pub use regex_syntax::WordBoundary;
pub use spec::{Nodegroups, TargetKind, TargetSpec};
pub use subnet::Subnet;
pub use term::{IdScope, Term, Test};
pub use words::{QUOTES, compound_words};

/// A minion or one resource. Each is matched on its own, and inherits nothing.
#[derive(Debug, Clone, Copy)]
pub struct Entity<'a> {
    pub id: &'a str,
    /// [`ResourceType::minion`] for a minion.
    pub rtype: &'a ResourceType,
    /// The minion that manages the resource, or the minion itself.
    pub minion: &'a MinionId,
    /// `None` if they are not known.
    pub grains: Option<&'a Map>,
    /// `None` if unknown. A resource then fails every pillar test.
    pub pillar: Option<&'a Map>,
}

impl<'a> Entity<'a> {
    /// An entity whose pillar is unknown.
    pub fn new(
        id: &'a str,
        rtype: &'a ResourceType,
        minion: &'a MinionId,
        grains: Option<&'a Map>,
    ) -> Self {
        Self { id, rtype, minion, grains, pillar: None }
    }
}

/// A well-formed target, with its nodegroups expanded.
#[derive(Debug, Clone)]
pub enum Target {
    Term(Term),
    Not(Box<Target>),
    And(Vec<Target>),
    Or(Vec<Target>),
}

impl Target {
    pub fn parse(spec: &TargetSpec, nodegroups: &Nodegroups) -> Result<Self, TargetError> {
        let text = spec.text.as_str();
        let delimiter = spec.delimiter.as_deref().unwrap_or(KEY_DELIMITER);
        let budget = &mut budget::Budget::default();
        let test = match spec.kind {
            TargetKind::Compound => return compound::parse(text, nodegroups),
            TargetKind::Nodegroup => return compound::parse_nodegroup(text, nodegroups),
            TargetKind::Glob => Test::glob(text, budget),
            TargetKind::List => Ok(Test::list(text)),
            TargetKind::Pcre => Test::regex(text, budget),
            TargetKind::Grain => GrainTest::glob(text, delimiter, budget).map(Test::Grain),
            TargetKind::GrainPcre => GrainTest::regex(text, delimiter, budget).map(Test::Grain),
            TargetKind::Pillar => GrainTest::glob(text, delimiter, budget).map(Test::Pillar),
            TargetKind::PillarPcre => GrainTest::regex(text, delimiter, budget).map(Test::Pillar),
            TargetKind::Ipcidr => Subnet::parse(text).map(Test::Subnet),
            // Only the master can run the query, and it does so only for its own users.
            TargetKind::Query => Err(error::SpanError::new(
                0..text.len(),
                "a query can be the target only of a job, a runner or a reaction on the master",
            )),
        };
        let test = test.map_err(|span_error| TargetError::new(text, span_error))?;
        Ok(Self::Term(Term { text: text.to_owned(), test }))
    }

    /// Whether the target selects `entity`, or `None` if that depends on unknown grains or pillar.
    pub fn matches(&self, entity: &Entity<'_>) -> Result<Option<bool>, MatchError> {
        let (parts, decisive) = match self {
            Self::Term(term) => return term.test.matches(entity),
            Self::Not(inner) => return Ok(inner.matches(entity)?.map(|matched| !matched)),
            Self::And(parts) => (parts, false),
            Self::Or(parts) => (parts, true),
        };
        let mut answer = Some(!decisive);
        for part in parts {
            match part.matches(entity)? {
                Some(matched) if matched == decisive => return Ok(Some(decisive)),
                Some(_) => {}
                None => answer = None,
            }
        }
        Ok(answer)
    }

    /// Restricts each literal id that names a minion to that minion, anywhere in the target. A
    /// resource with the same id then fails that term, and so passes its negation.
    pub fn reserve_minion_ids(&mut self, is_minion: &impl Fn(&str) -> bool) {
        self.for_each_term_mut(&mut |term| {
            if let Test::Ids(ids) = &mut term.test {
                for (_, id_scope) in ids.iter_mut().filter(|(id, _)| is_minion(id)) {
                    *id_scope = IdScope::MinionOnly;
                }
            }
        });
    }

    /// Whether a non-negated term selects this entity by its exact id or by `T@`.
    pub fn names(&self, id: &str, rtype: &ResourceType) -> bool {
        self.names_when(true, id, rtype)
    }

    /// The terms, from left to right.
    pub fn terms(&self) -> Vec<&Term> {
        match self {
            Self::Term(term) => vec![term],
            Self::Not(inner) => inner.terms(),
            Self::And(parts) | Self::Or(parts) => parts.iter().flat_map(Self::terms).collect(),
        }
    }

    fn for_each_term_mut(&mut self, change: &mut impl FnMut(&mut Term)) {
        match self {
            Self::Term(term) => change(term),
            Self::Not(inner) => inner.for_each_term_mut(change),
            Self::And(parts) | Self::Or(parts) => {
                parts.iter_mut().for_each(|part| part.for_each_term_mut(change));
            }
        }
    }

    fn names_when(&self, wanted: bool, id: &str, rtype: &ResourceType) -> bool {
        match self {
            Self::Term(term) => wanted && term.test.names(id, rtype),
            Self::Not(inner) => inner.names_when(!wanted, id, rtype),
            Self::And(parts) | Self::Or(parts) => {
                parts.iter().any(|part| part.names_when(wanted, id, rtype))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use brine_wire::value::{Value, json};

    use super::*;

    pub(crate) fn compound(text: &str) -> Target {
        Target::parse(&TargetSpec::new(TargetKind::Compound, text), &Nodegroups::default()).unwrap()
    }

    /// Matches the entity `type:id`, which the minion `edge-1` manages.
    fn evaluate(target: &Target, name: &str, grains: Option<Value>) -> Option<bool> {
        let (rtype, id) = name.split_once(':').unwrap();
        let (rtype, minion) = (rtype.parse().unwrap(), "edge-1".parse().unwrap());
        let grains = grains.as_ref().and_then(Value::as_object);
        target.matches(&Entity::new(id, &rtype, &minion, grains)).unwrap()
    }

    #[test]
    fn unknown_grains_match_neither_a_test_nor_its_negation() {
        for (text, expected) in [
            ("G@os:x", None),
            ("not G@os:x", None),
            ("not S@10.0.0.0/8", None),
            ("G@os:x and edge-*", None),
            ("G@os:x or edge-*", Some(true)),
            ("G@os:x and core-*", Some(false)),
            ("not ( G@os:x and core-* )", Some(true)),
        ] {
            assert_eq!(evaluate(&compound(text), "minion:edge-1", None), expected, "{text}");
        }
    }

    #[test]
    fn an_unknown_pillar_matches_neither_a_test_nor_its_negation_and_a_resource_has_none() {
        assert_eq!(evaluate(&compound("not I@a:b"), "minion:edge-1", Some(json!({}))), None);
        assert_eq!(evaluate(&compound("not J@a:.*"), "vm:a", Some(json!({"a": 1}))), Some(true));
    }

    #[test]
    fn precomputed_matches_agree_with_the_pillar() {
        let mut target = compound("I@a:x and not ( J;@b;y+ or edge-2 )");
        for (pillar, expected) in [(json!({"a": "x"}), true), (json!({"a": "x", "b": "yy"}), false)]
        {
            let (mut pillar_matches, mut resolved) = (PillarMatches::default(), target.clone());
            pillar_matches
                .evaluate(&target, "edge-1".parse().unwrap(), pillar.as_object().unwrap())
                .unwrap();
            resolved.resolve_pillar(&pillar_matches.into());
            assert_eq!(evaluate(&resolved, "minion:edge-1", None), Some(expected), "{pillar}");
        }
        target.resolve_pillar(&PillarMatches::default().into());
        assert_eq!(evaluate(&target, "minion:edge-1", None), None);
    }

    #[test]
    fn the_type_minion_is_the_minions_and_a_manager_brings_its_resources() {
        let selects = |text| {
            ["minion:edge-1", "vm:a"].map(|name| evaluate(&compound(text), name, None).unwrap())
        };
        assert_eq!(selects("T@minion"), [true, false]);
        assert_eq!(selects("T@vm"), [false, true]);
        assert_eq!(selects("M@edge-*"), [true, true]);
        assert_eq!(selects("M@a"), [false, false]);
    }

    #[test]
    fn a_literal_id_of_a_minion_is_that_minion_alone_in_any_position() {
        let selects = |text| {
            let mut target = compound(text);
            target.reserve_minion_ids(&|id| id == "edge-1");
            ["minion:edge-1", "vm:edge-1", "vm:a"]
                .map(|name| evaluate(&target, name, None).unwrap())
        };
        assert_eq!(selects("edge-1"), [true, false, false]);
        assert_eq!(selects("L@a,edge-1"), [true, false, true]);
        assert_eq!(selects("not edge-1"), [false, true, true]);
        assert_eq!(selects("edge-[1]"), [true, true, false]);
        assert_eq!(selects("T@vm:edge-1"), [false, true, false]);
    }

    #[test]
    fn only_an_exact_id_or_a_type_that_is_asked_for_names_a_resource() {
        let names = |text| compound(text).names("a", &"vm".parse().unwrap());
        for text in ["a", "L@b,a", "T@vm and G@x:y", "T@vm:a", "not ( not a )"] {
            assert!(names(text), "{text}");
        }
        for text in ["a*", "E@a", "T@disk or *", "T@vm:b or *", "* or not T@vm"] {
            assert!(!names(text), "{text}");
        }
    }

    #[test]
    fn escapes_in_a_grain_regex_keep_their_case() {
        let selects = |text| evaluate(&compound(text), "vm:a", Some(json!({"os": "Debian"})));
        assert_eq!(selects(r"P@os:\D\S+N\Z"), Some(true));
        assert_eq!(selects(r"P@os:\W"), Some(false));
        assert_eq!(selects("P@os:(?P<First>D)EB"), Some(true));
    }

    #[test]
    fn a_regex_that_exceeds_its_budget_is_an_error_even_under_not() {
        let (rtype, minion) = (ResourceType::minion(), "m".parse().unwrap());
        let id = "a".repeat(60);
        let entity = Entity::new(&id, &rtype, &minion, None);
        let error = compound(r"not E@(a|aa)+\1b").matches(&entity).unwrap_err();
        assert!(error.to_string().contains("backtrack"), "{error}");
    }
}
