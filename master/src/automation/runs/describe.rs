//! Makes the views of a run from its record.

use std::collections::{BTreeMap, BTreeSet};

use brine_runtime::clock::Timestamp;
use brine_wire::value::{Value, text};

use super::record::{ActionKind, Record, StepRecord, StoredVerdict};
use super::view::{RunStatus, RunSummary, RunView, StepStatus, StepView};
use crate::audit::masked;
use crate::inventory::history::format_time;

/// The most jobs and targets that a step's view lists.
const MAX_LISTED: usize = 100;

const MAX_NAME_CHARS: usize = 200;

/// By tag, what each step in progress shows.
pub(super) type Progress = BTreeMap<String, Value>;

/// The start of a text, without its secrets.
pub(super) fn shown(text: &str, max_chars: usize) -> String {
    masked(&text.into()).as_str().unwrap_or_default().chars().take(max_chars).collect()
}

impl Record {
    pub(super) fn summary(&self) -> RunSummary {
        let keyword = self.call.kwargs.iter().find(|(name, _)| name == "mods").map(|it| &it.1);
        let takes_files = brine_orchestration::takes_files(&self.call.function);
        let name = match keyword.or(self.call.args.first()).map(|it| &it.value) {
            Some(Value::String(files)) if takes_files => files.clone(),
            Some(Value::Array(files)) if takes_files => {
                Vec::from_iter(files.iter().filter_map(Value::as_str)).join(",")
            }
            _ => self.order.first().map(|step| step.id.clone()).unwrap_or_default(),
        };
        let steps = self.order.iter().filter_map(|step| self.steps.get(&step.tag));
        RunSummary {
            jid: self.jid.to_string(),
            status: self.status,
            fun: self.call.function.clone(),
            name: shown(&name, MAX_NAME_CHARS),
            user: self.principal.user().into_owned(),
            test: self.test,
            master: self.master.clone(),
            started: format_time(self.started.0),
            ended: self.end.as_ref().map(|end| format_time(end.time.0)),
            steps_total: self.order.len() as u32,
            steps_ended: steps.filter(|step| step.end.is_some()).count() as u32,
            reason: self.end.as_ref().and_then(|end| end.reason.clone()),
        }
    }

    /// `hold` is what holds the run up.
    pub(super) fn view(&self, progress: &Progress, hold: Option<String>) -> RunView {
        let mut steps = Vec::from_iter(self.order.iter().map(|step| {
            let names = [&step.id, &step.function, &step.name, &step.sls].map(String::as_str);
            self.step_view(&step.tag, names, progress)
        }));
        // The engine adds a step for each `listen` that fires.
        let listed = BTreeSet::from_iter(self.order.iter().map(|step| &step.tag));
        for (tag, step) in &self.steps {
            if step.started.is_some()
                && !listed.contains(tag)
                && let [module, id, name, function] = Vec::from_iter(tag.split("_|-"))[..]
            {
                let function = format!("{module}.{function}");
                steps.push(self.step_view(tag, [id, &function, name, ""], progress));
            }
        }
        let mut summary = self.summary();
        summary.reason = summary.reason.take().or(hold.filter(|_| self.end.is_none()));
        RunView { summary, steps }
    }

    fn step_view(
        &self,
        tag: &str,
        [id, fun, name, sls]: [&str; 4],
        progress: &Progress,
    ) -> StepView {
        let unstarted = StepRecord::default();
        let step = self.steps.get(tag).unwrap_or(&unstarted);
        let has_stopped = step.end.is_some() || self.end.is_some();
        let (mut jobs, mut failed, mut unknown) =
            (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        for action in step.actions.values().filter_map(|attempts| attempts.last()) {
            if !matches!(&action.kind, ActionKind::Job(_, targets) if targets.is_empty()) {
                jobs.insert(action.jid);
            }
            if has_stopped || !action.is_open {
                unknown.extend(action.undecided());
            }
            let failures = action.verdicts.iter().filter(|(_, verdict)| {
                matches!(
                    verdict,
                    StoredVerdict::Failed(..)
                        | StoredVerdict::NotRun(_)
                        | StoredVerdict::CalledOff(_)
                )
            });
            failed.extend(failures.map(|(label, _)| label.as_str()));
        }
        let status = match (&step.end, step.started) {
            (None, None) => StepStatus::Pending,
            (Some(_), None) => StepStatus::Skipped,
            (None, Some(_)) if !has_stopped => StepStatus::Running,
            (None, Some(_)) if self.status == RunStatus::Cancelled => StepStatus::Cancelled,
            (None, Some(_)) => StepStatus::Unknown,
            (Some(end), _) if !end.has_failed => StepStatus::Succeeded,
            (Some(end), _) if end.is_cancelled => StepStatus::Cancelled,
            _ if unknown.is_empty() => StepStatus::Failed,
            _ => StepStatus::Unknown,
        };
        let progress = match step.end.as_ref().map(|end| &end.progress) {
            Some(last) => {
                last.as_ref().and_then(|json| text::decode(json).ok()).as_ref().map(masked)
            }
            None => progress.get(tag).filter(|_| step.started.is_some()).map(masked),
        };
        let time = |time: Timestamp| format_time(time.0);
        let listed = |labels: BTreeSet<&str>| -> Vec<String> {
            labels.into_iter().take(MAX_LISTED).map(String::from).collect()
        };
        let older_jobs = jobs.len().saturating_sub(MAX_LISTED);
        StepView {
            id: shown(id, MAX_NAME_CHARS),
            fun: fun.into(),
            name: shown(name, MAX_NAME_CHARS),
            sls: sls.into(),
            status,
            started: step.started.map(time),
            ended: step.end.as_ref().map(|end| time(end.time)),
            comment: step.end.as_ref().map(|end| end.comment.clone()).unwrap_or_default(),
            jobs: jobs.iter().skip(older_jobs).map(ToString::to_string).collect(),
            failed: listed(failed),
            unknown: listed(unknown),
            progress: progress.unwrap_or_default(),
        }
    }
}
