//! Shows a run's steps and waves on standard error as they go, and how the run has ended.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use brine_orchestration::rollout::{Phase, RolloutProgress, WaveProgress};
use brine_runtime::output::{Format, Printer};
use brine_runtime::spelling::counted;
use brine_runtime::terminal::sanitize;
use brine_wire::value::from_value;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::stored_run::Ended;
use crate::automation::runs::{RunStatus, RunView, StepStatus, StepView};

const TICK: Duration = Duration::from_millis(200);

/// The most targets that a line names.
const MAX_NAMED: usize = 8;

/// The most lines of a failed step's comment.
const MAX_COMMENT_LINES: usize = 30;

/// Each change is a line. A terminal also has a last line, which says what is running now.
pub(super) struct RunDisplay {
    is_quiet: bool,
    /// Made with the first view, so that it starts no thread before then.
    status_line: Option<ProgressBar>,
    /// The run's status and reason, as last shown.
    run: Option<(RunStatus, Option<String>)>,
    steps: BTreeMap<usize, ShownStep>,
}

#[derive(Default)]
struct ShownStep {
    status: Option<StepStatus>,
    /// Each wave, by whether it is of the rollback and by its number, and whether its end was shown.
    waves: BTreeMap<(bool, usize), bool>,
    problems: usize,
    waiting: Option<String>,
}

impl RunDisplay {
    pub(super) fn new(printer: &Printer) -> Self {
        let is_quiet = printer.format() == Some(Format::Quiet);
        Self { is_quiet, status_line: None, run: None, steps: BTreeMap::new() }
    }

    pub(super) fn show(&mut self, view: &RunView) {
        if self.is_quiet {
            return;
        }
        let (mut lines, mut running) = (self.run_lines(view), Vec::new());
        for (index, step) in view.steps.iter().enumerate() {
            let rollout = from_value::<RolloutProgress>(step.progress.clone()).ok();
            let heading = format!("[{}/{}] {}", index + 1, view.steps.len(), step.id);
            self.steps.entry(index).or_default().update(
                &heading,
                step,
                rollout.as_ref(),
                &mut lines,
            );
            if step.status == StepStatus::Running {
                running.push(heading + &rollout.as_ref().map(activity).unwrap_or_default());
            }
        }
        let status_line = self.status_line.get_or_insert_with(status_line);
        if running.is_empty() {
            running.push(view.summary.status.as_str().into());
        }
        status_line.set_message(sanitize(&running.join("; ")).into_owned());
        status_line.suspend(|| lines.iter().for_each(|line| eprintln!("{}", sanitize(line))));
    }

    /// Prints the run's return, and then what has failed.
    pub(super) fn finish(
        self,
        ended: Result<Ended>,
        print: impl FnOnce(&Ended) -> Result<ExitCode>,
    ) -> Result<ExitCode> {
        if let Some(line) = self.status_line {
            line.finish_and_clear();
        }
        let ended = ended?;
        let status = print(&ended)?;
        for line in ended.view.iter().flat_map(closing_lines) {
            eprintln!("{}", sanitize(&line));
        }
        Ok(status)
    }

    fn run_lines(&mut self, view: &RunView) -> Vec<String> {
        let (summary, mut lines) = (&view.summary, Vec::new());
        let now = (summary.status, summary.reason.clone());
        let (status, reason) = self.run.replace(now).unwrap_or_else(|| {
            let (steps, test) = (counted(view.steps.len() as u64, "step"), summary.test);
            let mode = if test { ", test=True" } else { "" };
            lines.push(format!("Run {}: {}, {steps}{mode}", summary.jid, summary.name));
            (RunStatus::Running, None)
        });
        match (status, summary.status) {
            (RunStatus::Running, RunStatus::Paused) => lines.push(format!(
                "The run is paused, once its current steps or waves end. Resume it with: {}",
                resume_command(view)
            )),
            (RunStatus::Paused, RunStatus::Running) => lines.push("The run is resumed.".into()),
            _ => {}
        }
        if reason != summary.reason && !summary.status.has_ended() {
            lines.extend(summary.reason.iter().map(|reason| format!("Waiting: {reason}")));
        }
        lines
    }
}

impl ShownStep {
    fn update(
        &mut self,
        heading: &str,
        step: &StepView,
        rollout: Option<&RolloutProgress>,
        lines: &mut Vec<String>,
    ) {
        if step.status == StepStatus::Pending {
            *self = Self::default();
            return;
        }
        let is_running = step.status == StepStatus::Running;
        if is_running && self.status != Some(step.status) {
            *self = Self::default();
            lines.push(format!("{heading}: {} started", step.fun));
        }
        if let Some(rollout) = rollout {
            let changes = self.rollout_lines(rollout).into_iter();
            lines.extend(changes.map(|line| format!("{heading}:   {line}")));
        }
        if self.status.replace(step.status) != Some(step.status) && !is_running {
            lines.push(format!("{heading}: {}", word(step.status)));
        }
    }

    fn rollout_lines(&mut self, rollout: &RolloutProgress) -> Vec<String> {
        let mut problems = Vec::from_iter(rollout.problems.iter().skip(self.problems));
        self.problems = rollout.problems.len();
        let mut lines = Vec::new();
        for wave in &rollout.waves {
            let (name, key) = (wave_name(wave), (wave.is_rollback, wave.number));
            let had_ended = self.waves.insert(key, wave.has_ended);
            if had_ended.is_none() {
                let ids = Vec::from_iter(wave.targets.iter().map(|it| it.id.as_str()));
                lines.push(format!("{name}: {}", named(&ids, wave.size)));
            }
            if had_ended == Some(true) {
                continue;
            }
            let has_failed =
                |id: &str| wave.targets.iter().any(|it| it.id == id && it.phase == Phase::Failed);
            let own = problems
                .extract_if(.., |it| it.is_rollback == wave.is_rollback && has_failed(&it.id));
            lines.extend(own.map(|it| format!("{}: {}", it.id, it.reason)));
            if wave.has_ended {
                lines.push(match wave.failed {
                    0 => format!("{name} succeeded"),
                    failed => format!("{name} failed on {failed} of {}", wave.size),
                });
            }
        }
        lines.extend(problems.iter().map(|it| format!("{}: {}", it.id, it.reason)));
        if std::mem::replace(&mut self.waiting, rollout.waiting.clone()) != rollout.waiting {
            lines.extend(rollout.waiting.iter().map(|reason| format!("waiting: {reason}")));
        }
        lines
    }
}

fn status_line() -> ProgressBar {
    let line = ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr());
    let style = ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}");
    line.set_style(style.expect("the template is well-formed"));
    if !line.is_hidden() {
        line.enable_steady_tick(TICK);
    }
    line
}

/// What a rollout is doing now.
fn activity(rollout: &RolloutProgress) -> String {
    let mut text = format!(": {} of {} done", rollout.done, rollout.total);
    if rollout.failed > 0 {
        text += &format!(", {} failed", rollout.failed);
    }
    let Some(wave) = rollout.waves.last().filter(|wave| !wave.has_ended) else { return text };
    text += &format!(", {}", wave_name(wave));
    let phases = [
        (Phase::Draining, "draining"),
        (Phase::Applying, "applying to"),
        (Phase::Checking, "checking"),
        (Phase::Restoring, "restoring"),
    ];
    for (phase, verb) in phases {
        let in_phase = wave.targets.iter().filter(|it| it.phase == phase);
        let ids = Vec::from_iter(in_phase.map(|it| it.id.as_str()));
        if !ids.is_empty() {
            text += &format!(" {verb} {}", named(&ids, ids.len()));
        }
    }
    text
}

/// What has failed and where, and how to go on. Nothing for a run that has succeeded.
fn closing_lines(view: &RunView) -> Vec<String> {
    let summary = &view.summary;
    let ending = match summary.status {
        RunStatus::Failed => "failed",
        RunStatus::Cancelled => "was cancelled",
        RunStatus::Running | RunStatus::Paused | RunStatus::Succeeded => return Vec::new(),
    };
    let reason = summary.reason.as_ref().map_or(".".into(), |reason| format!(": {reason}"));
    let mut lines = vec![String::new(), format!("Run {} {ending}{reason}", summary.jid)];
    for step in &view.steps {
        if matches!(step.status, StepStatus::Failed | StepStatus::Unknown | StepStatus::Cancelled) {
            let file =
                if step.sls.is_empty() { String::new() } else { format!(" in {}", step.sls) };
            lines.push(format!("  {} ({}{file}): {}", step.id, step.fun, word(step.status)));
            // A rollout's comment names its targets, and its jobs include those of its hooks.
            if step.progress.is_null() {
                for (heading, ids) in [("Failed on", &step.failed), ("Unknown on", &step.unknown)] {
                    let ids = Vec::from_iter(ids.iter().map(String::as_str));
                    lines.extend(
                        (!ids.is_empty())
                            .then(|| format!("    {heading}: {}", named(&ids, ids.len()))),
                    );
                }
            }
            lines
                .extend(step.comment.lines().take(MAX_COMMENT_LINES).map(|it| format!("    {it}")));
        }
    }
    let skipped = view
        .steps
        .iter()
        .filter(|it| matches!(it.status, StepStatus::Skipped | StepStatus::Pending));
    let skipped = Vec::from_iter(skipped.map(|step| step.id.as_str()));
    if !skipped.is_empty() {
        lines.push(format!("  Not run: {}", named(&skipped, skipped.len())));
    }
    if !summary.test {
        lines.push(format!("Resume it with: {}", resume_command(view)));
    }
    lines
}

fn resume_command(view: &RunView) -> String {
    format!("brine-run state.orchestrate_resume {}", view.summary.jid)
}

fn wave_name(wave: &WaveProgress) -> String {
    format!("{}wave {}", if wave.is_rollback { "rollback " } else { "" }, wave.number)
}

/// The first of `count` names.
fn named(names: &[&str], count: usize) -> String {
    let shown = &names[..names.len().min(MAX_NAMED)];
    match count - shown.len() {
        0 => shown.join(", "),
        _ if shown.is_empty() => counted(count as u64, "target"),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

fn word(status: StepStatus) -> &'static str {
    match status {
        StepStatus::Pending => "pending",
        StepStatus::Running => "running",
        StepStatus::Succeeded => "succeeded",
        StepStatus::Failed => "failed",
        StepStatus::Unknown => "outcome unknown",
        StepStatus::Skipped => "skipped",
        StepStatus::Cancelled => "cancelled",
    }
}
