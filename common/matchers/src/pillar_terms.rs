//! Evaluates a target's pillar terms in advance, and replaces them with the results.

use std::sync::Arc;

use brine_wire::MinionId;
use brine_wire::value::Map;

use super::{GrainTest, MatchError, PillarMatches, Target, Term, Test};

impl PillarMatches {
    pub fn evaluate(
        &mut self,
        target: &Target,
        minion: MinionId,
        pillar: &Map,
    ) -> Result<(), MatchError> {
        let answers = target.pillar_tests(true).into_iter().map(|(test, _)| test.matches(pillar));
        self.insert(minion, answers.collect::<Result<_, _>>()?);
        Ok(())
    }

    /// Records the results that most favour selecting the minion or, if `should_match` is false,
    /// excluding it.
    pub fn assume(&mut self, target: &Target, minion: MinionId, should_match: bool) {
        let answers = target.pillar_tests(should_match).into_iter().map(|(_, answer)| answer);
        self.insert(minion, answers.collect());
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
