//! Precomputed results of a target's pillar terms, for matching where the pillars are not
//! available.

use std::collections::BTreeMap;
use std::sync::Arc;

use brine_wire::MinionId;
use brine_wire::value::Map;
use serde::{Deserialize, Serialize};

use super::{GrainTest, MatchError, Target, Term, Test};

/// For each minion with a known pillar, the result of each pillar term from left to right.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct PillarMatches(BTreeMap<MinionId, Vec<bool>>);

impl PillarMatches {
    pub fn evaluate(
        &mut self,
        target: &Target,
        minion: MinionId,
        pillar: &Map,
    ) -> Result<(), MatchError> {
        let answers = target.pillar_tests(true).into_iter().map(|(test, _)| test.matches(pillar));
        self.0.insert(minion, answers.collect::<Result<_, _>>()?);
        Ok(())
    }

    /// Records the results that most favour selecting the minion or, if `should_match` is false,
    /// excluding it.
    pub fn assume(&mut self, target: &Target, minion: MinionId, should_match: bool) {
        let answers = target.pillar_tests(should_match).into_iter().map(|(_, answer)| answer);
        self.0.insert(minion, answers.collect());
    }

    pub fn contains(&self, minion: &MinionId) -> bool {
        self.0.contains_key(minion)
    }

    /// The result of the pillar term at `index`.
    pub fn get(&self, minion: &MinionId, index: usize) -> Option<bool> {
        self.0.get(minion)?.get(index).copied()
    }
}

impl Target {
    pub fn needs_pillar(&self) -> bool {
        !self.pillar_tests(true).is_empty()
    }

    /// Replaces each pillar term with its precomputed results, which must have been computed for
    /// this target.
    pub fn resolve_pillar(&mut self, pillar_matches: &Arc<PillarMatches>) {
        let mut index = 0;
        self.for_each_term_mut(&mut |term| {
            if matches!(term.test, Test::Pillar(_)) {
                term.test = Test::PillarResult(pillar_matches.clone(), index);
                index += 1;
            }
        });
    }

    /// The results passed to [`resolve_pillar`](Self::resolve_pillar).
    pub fn pillar_matches(&self) -> Option<&Arc<PillarMatches>> {
        self.terms().into_iter().find_map(|term| match &term.test {
            Test::PillarResult(pillar_matches, _) => Some(pillar_matches),
            _ => None,
        })
    }

    /// The pillar tests from left to right, each with the result that pushes the whole target
    /// towards `wanted`.
    fn pillar_tests(&self, wanted: bool) -> Vec<(&GrainTest, bool)> {
        match self {
            Self::Term(Term { test: Test::Pillar(test), .. }) => vec![(test, wanted)],
            Self::Term(_) => Vec::new(),
            Self::Not(inner) => inner.pillar_tests(!wanted),
            Self::And(parts) | Self::Or(parts) => {
                parts.iter().flat_map(|part| part.pillar_tests(wanted)).collect()
            }
        }
    }
}
