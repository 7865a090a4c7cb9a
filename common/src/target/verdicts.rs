//! What the pillar terms of a target say of each minion, for a judge that has no pillars.

use std::collections::BTreeMap;
use std::sync::Arc;

use brine_wire::MinionId;
use brine_wire::value::Map;
use serde::{Deserialize, Serialize};

use super::{GrainTest, MatchError, Target, Term, Test};

/// For each minion whose pillar is known, the answer to each pillar term from left to right.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Verdicts(BTreeMap<MinionId, Vec<bool>>);

impl Verdicts {
    pub fn judge(
        &mut self,
        target: &Target,
        minion: MinionId,
        pillar: &Map,
    ) -> Result<(), MatchError> {
        let answers = target.pillar_tests(true).into_iter().map(|(test, _)| test.matches(pillar));
        self.0.insert(minion, answers.collect::<Result<_, _>>()?);
        Ok(())
    }

    /// Gives the minion the answers that do most to have it selected, or else most to have it not.
    pub fn suppose(&mut self, target: &Target, minion: MinionId, in_favour: bool) {
        let answers = target.pillar_tests(in_favour).into_iter().map(|(_, answer)| answer);
        self.0.insert(minion, answers.collect());
    }

    pub fn knows(&self, minion: &MinionId) -> bool {
        self.0.contains_key(minion)
    }

    /// The answer to the pillar term at this place.
    pub fn of(&self, minion: &MinionId, place: usize) -> Option<bool> {
        self.0.get(minion)?.get(place).copied()
    }
}

impl Target {
    pub fn needs_pillar(&self) -> bool {
        !self.pillar_tests(true).is_empty()
    }

    /// Replaces each pillar term by its verdicts, which must have been made for this target.
    pub fn settle_pillar(&mut self, verdicts: &Arc<Verdicts>) {
        let mut place = 0;
        self.change_terms(&mut |term| {
            if matches!(term.test, Test::Pillar(_)) {
                term.test = Test::Judged(verdicts.clone(), place);
                place += 1;
            }
        });
    }

    /// Those that it was settled with.
    pub fn verdicts(&self) -> Option<&Arc<Verdicts>> {
        self.terms().into_iter().find_map(|term| match &term.test {
            Test::Judged(verdicts, _) => Some(verdicts),
            _ => None,
        })
    }

    /// From left to right, each with the answer that leads the whole towards `wanted`.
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
