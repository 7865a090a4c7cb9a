//! What has happened in a round of a rollout, as its progress and as its result.

use brine_runtime::spelling::counted;
use brine_states::Outcome;
use brine_wire::value::{Map, Value, json};

use super::action::Role;
use super::ledger::{Phase, Standing};
use super::progress::{Problem, RolloutProgress, WaveProgress};
use crate::journal::Target;

/// The most targets that a sentence of the comment names. The changes have them all.
const MAX_NAMED: usize = 20;

pub(super) enum Ending {
    Finished,
    /// Too many targets have failed.
    Stopped,
    /// Then too many have failed in the rollback.
    RollbackStopped,
    Interrupted(String),
}

/// Targets are given by their index.
#[derive(Default)]
pub(super) struct Report {
    pub(super) targets: Vec<Target>,
    pub(super) standings: Vec<Standing>,
    pub(super) max_failures: usize,
    /// How many targets have failed, apart from the rollback.
    pub(super) failures: usize,
    /// Whether targets are taken out of service by a hook.
    drains: bool,
    waves: Vec<WaveProgress>,
    /// The targets of the last wave, until it ends.
    current: Vec<usize>,
    problems: Vec<Problem>,
    returns: Map,
    rollback_returns: Map,
}

impl Report {
    pub(super) fn new(
        targets: Vec<Target>,
        standings: Vec<Standing>,
        max_failures: usize,
        drains: bool,
    ) -> Self {
        Self { targets, standings, max_failures, drains, ..Self::default() }
    }

    /// `pass` is the change or the rollback.
    pub(super) fn fail(&mut self, index: usize, pass: Role, mut reason: String) {
        self.standings[index].phase = Phase::Failed;
        let is_rollback = pass == Role::Rollback;
        match is_rollback {
            true => reason.insert_str(0, "in the rollback, "),
            false => self.failures += 1,
        }
        self.problems.push(Problem { id: self.targets[index].label.clone(), reason, is_rollback });
    }

    pub(super) fn add_return(&mut self, index: usize, role: Role, value: Value) {
        let returns = match role {
            Role::Change => &mut self.returns,
            Role::Rollback => &mut self.rollback_returns,
            _ => return,
        };
        returns.insert(self.targets[index].label.as_str(), value);
    }

    pub(super) fn begin_wave(&mut self, wave: &[usize], progress: WaveProgress) {
        self.current = wave.to_vec();
        self.waves.push(progress);
    }

    pub(super) fn end_wave(&mut self) {
        let current = std::mem::take(&mut self.current);
        if let Some(wave) = self.waves.last_mut() {
            update(wave, &current, &self.standings);
            wave.has_ended = true;
        }
    }

    pub(super) fn progress(&self, waiting: Option<&str>) -> RolloutProgress {
        let mut progress = RolloutProgress {
            total: self.targets.len(),
            done: self.labels(|it| it.phase == Phase::Done).len(),
            failed: self.failures,
            rolled_back: self.labels(|it| it.phase == Phase::RolledBack).len(),
            max_failures: self.max_failures,
            waiting: waiting.map(String::from),
            ..RolloutProgress::default()
        };
        progress.set_waves(&self.waves);
        progress.set_problems(&self.problems);
        if let Some(wave) = progress.waves.last_mut().filter(|wave| !wave.has_ended) {
            update(wave, &self.current, &self.standings);
        }
        progress
    }

    pub(super) fn preview(&self, function: &str, waves: &[Vec<usize>]) -> Outcome {
        let labels = |wave: &Vec<usize>| {
            Vec::from_iter(wave.iter().map(|&it| self.targets[it].label.as_str()))
        };
        let waves = Vec::from_iter(waves.iter().map(labels));
        let count = counted(waves.iter().map(Vec::len).sum::<usize>() as u64, "target");
        let mut lines = vec![format!(
            "{function} would run on {count}, in {}.",
            counted(waves.len() as u64, "wave")
        )];
        for (number, wave) in (1..).zip(&waves) {
            lines.push(format!("Wave {number}: {}", wave.join(", ")));
        }
        lines.extend(self.problem_lines());
        let would_stop = self.failures > self.max_failures;
        if would_stop {
            lines.insert(0, format!("The rollout would not start: {}.", self.over_budget()));
        }
        let outcome = Outcome::would_change(lines.join("\n"), json!({"waves": waves}));
        Outcome { result: would_stop.then_some(false), ..outcome }
    }

    pub(super) fn outcome(&self, ending: &Ending) -> Outcome {
        let done = self.labels(|it| it.phase == Phase::Done);
        let waves = self.waves.iter().filter(|wave| !wave.is_rollback);
        let waves = Vec::from_iter(
            waves.map(|it| Value::from_iter(it.targets.iter().map(|it| it.id.as_str()))),
        );
        let is_success = matches!(ending, Ending::Finished) && !done.is_empty();
        let mut lines = vec![match ending {
            Ending::Finished => format!(
                "Rolled out to {} of {}, in {}.",
                done.len(),
                counted(self.targets.len() as u64, "target"),
                counted(waves.len() as u64, "wave")
            ),
            Ending::Stopped => format!("The rollout stopped: {}.", self.over_budget()),
            Ending::RollbackStopped => format!(
                "The rollout stopped: {}. The rollback stopped too, before it took more targets out \
                 of service.",
                self.over_budget()
            ),
            Ending::Interrupted(why) => format!("The rollout was interrupted: {why}"),
        }];
        lines.extend(self.problem_lines());
        let mut changes = Map::new();
        let lists = [
            ("rolled_back", "Rolled back", self.labels(|it| it.phase == Phase::RolledBack)),
            ("changed", "May have the change", self.labels(|it| it.is_touched && !is_success)),
            ("out_of_service", "May be out of service", self.labels(|it| it.is_out && self.drains)),
            (
                "not_reached",
                "Not reached",
                self.labels(|it| it.phase == Phase::Pending && !it.is_touched),
            ),
            ("skipped", "Skipped", self.labels(|it| it.phase == Phase::Skipped)),
        ];
        for (key, heading, labels) in lists.into_iter().filter(|(.., labels)| !labels.is_empty()) {
            let named = labels[..labels.len().min(MAX_NAMED)].join(", ");
            lines.push(format!("{heading}: {named}{}", more(labels.len())));
            changes.insert(key, labels.into());
        }
        if waves.is_empty() && self.rollback_returns.is_empty() {
            changes = Map::new();
        } else {
            let mut failed = Map::new();
            for Problem { id, reason, .. } in &self.problems {
                failed.entry(id).or_insert_with(|| reason.as_str().into());
            }
            changes.insert("waves", waves.into());
            let maps =
                [("failed", &failed), ("ret", &self.returns), ("rollback", &self.rollback_returns)];
            let maps = maps.into_iter().filter(|(_, map)| !map.is_empty());
            changes.extend(maps.map(|(key, map)| (key, Value::from(map.clone()))));
        }
        Outcome { result: Some(is_success), ..Outcome::changed(lines.join("\n"), changes) }
    }

    fn over_budget(&self) -> String {
        let failed = counted(self.failures as u64, "target");
        format!("{failed} failed, and max_failures allows {}", self.max_failures)
    }

    fn problem_lines(&self) -> Vec<String> {
        let named = self.problems.iter().take(MAX_NAMED);
        let lines = named.map(|Problem { id, reason, .. }| format!("{id}: {reason}"));
        let rest = more(self.problems.len());
        lines.chain((!rest.is_empty()).then(|| rest.trim().to_owned())).collect()
    }

    fn labels(&self, is_wanted: impl Fn(&Standing) -> bool) -> Vec<&str> {
        let wanted = self.targets.iter().zip(&self.standings).filter(|(_, it)| is_wanted(it));
        wanted.map(|(target, _)| target.label.as_str()).collect()
    }
}

fn update(wave: &mut WaveProgress, indices: &[usize], standings: &[Standing]) {
    for (target, &index) in wave.targets.iter_mut().zip(indices) {
        target.phase = standings[index].phase;
    }
    wave.failed = indices.iter().filter(|&&index| standings[index].phase == Phase::Failed).count();
}

fn more(count: usize) -> String {
    if count > MAX_NAMED { format!(" and {} more", count - MAX_NAMED) } else { String::new() }
}
