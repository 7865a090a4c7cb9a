//! What a run's status shows of a rollout.

use serde::{Deserialize, Serialize};

use super::ledger::Phase;

/// These keep the progress within what a run stores of it.
const MAX_WAVES: usize = 500;
const MAX_TARGETS: usize = 2000;
const MAX_PROBLEMS: usize = 100;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RolloutProgress {
    pub total: usize,
    pub done: usize,
    pub failed: usize,
    pub rolled_back: usize,
    pub max_failures: usize,
    /// What holds up the next wave.
    pub waiting: Option<String>,
    /// The latest waves that have started.
    pub waves: Vec<WaveProgress>,
    /// The first failures.
    pub problems: Vec<Problem>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct WaveProgress {
    /// From 1, and from 1 again in the rollback.
    pub number: usize,
    pub is_rollback: bool,
    pub size: usize,
    pub failed: usize,
    pub has_ended: bool,
    /// It may be cut short in a large rollout.
    pub targets: Vec<TargetProgress>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TargetProgress {
    pub id: String,
    pub phase: Phase,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Problem {
    pub id: String,
    pub reason: String,
    pub is_rollback: bool,
}

impl RolloutProgress {
    pub(super) fn set_waves(&mut self, waves: &[WaveProgress]) {
        let mut room = MAX_TARGETS;
        let shown = waves.iter().rev().take(MAX_WAVES).map(|wave| {
            let targets = Vec::from_iter(wave.targets.iter().take(room).cloned());
            room -= targets.len();
            WaveProgress { targets, ..*wave }
        });
        self.waves = shown.collect();
        self.waves.reverse();
    }

    pub(super) fn set_problems(&mut self, problems: &[Problem]) {
        self.problems = problems.iter().take(MAX_PROBLEMS).cloned().collect();
    }
}
