//! The [`Journal`] of a run that this master owns. The engine's threads block on it, while the
//! actions run as tasks.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use brine_matchers::TargetSpec;
use brine_orchestration::{ActionKey, CallOutcome, Job, JobOutcome, Journal, Targets, Verdict};
use brine_runtime::clock::Timestamp;
use brine_runtime::locked::Locked;
use brine_wire::Call;
use brine_wire::value::{Value, text};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::calls::Callee;
use super::describe::shown;
use super::record::{Entry, StepEnd, StoredVerdict};
use super::run::{MAX_COMMENT_CHARS, Mode, Run};
use super::store::MAX_PROGRESS_BYTES;
use crate::jobs::TargetsRequest;

pub(super) struct RunJournal {
    pub(super) run: Arc<Run>,
    pub(super) runtime: Handle,
}

impl RunJournal {
    fn block_on<T: Send + 'static>(
        &self,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (reply, outcome) = oneshot::channel();
        self.runtime.spawn(async move { drop(reply.send(task.await)) });
        outcome.blocking_recv().context("the master is stopping")?
    }

    fn call(&self, callee: Callee, key: &ActionKey, call: &Call) -> Result<CallOutcome> {
        let (run, key, call) = (self.run.clone(), key.clone(), call.clone());
        let (jid, verdict) = self.block_on(async move { run.call(callee, key, call).await })?;
        Ok(CallOutcome { jid, verdict: verdict.decode()? })
    }
}

impl Journal for RunJournal {
    fn check(&self) -> Result<()> {
        self.run.check()
    }

    fn sleep(&self, length: Duration) -> Result<()> {
        let run = self.run.clone();
        self.block_on(async move {
            let _ = timeout(length, run.stopped()).await;
            run.check()
        })
    }

    fn wait_while_paused(&self) -> Result<()> {
        if self.run.current_mode() == Mode::Paused {
            let mut mode = self.run.mode.subscribe();
            self.block_on(async move {
                mode.wait_for(|mode| *mode != Mode::Paused).await?;
                anyhow::Ok(())
            })?;
        }
        self.run.check()
    }

    fn result(&self, step: &str) -> Option<Value> {
        let state = self.run.state.locked();
        let step = state.record.steps.get(step).filter(|step| step.started.is_some())?;
        text::decode(&step.end.as_ref()?.result).ok()
    }

    fn begin_step(&self, step: &str) -> Result<()> {
        let has_started =
            self.run.state.locked().record.steps.get(step).is_some_and(|it| it.started.is_some());
        match has_started {
            true => self.run.check()?,
            false => self.wait_while_paused()?,
        }
        self.run.append(Entry::BeginStep(step.into(), Timestamp::now()));
        Ok(())
    }

    fn end_step(&self, step: &str, result: &Value) {
        let (has_started, progress) = {
            let mut state = self.run.state.locked();
            let has_started = state.record.steps.get(step).is_some_and(|it| it.started.is_some());
            (has_started, state.progress.remove(step))
        };
        let is_cancelled = self.run.check().is_err();
        if is_cancelled && !has_started {
            return;
        }
        let comment = match &result["comment"] {
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        let progress = progress.as_ref().map(text::encode);
        let end = StepEnd {
            time: Timestamp::now(),
            has_failed: result["result"] == false,
            is_cancelled,
            comment: shown(&comment, MAX_COMMENT_CHARS),
            result: text::encode(result),
            progress: progress.filter(|json| json.len() <= MAX_PROGRESS_BYTES),
        };
        self.run.append(Entry::EndStep(step.into(), end));
    }

    fn progress(&self, step: &str, progress: Value) {
        let mut state = self.run.state.locked();
        state.progress.insert(step.into(), progress);
        state.has_new_progress = true;
        self.run.changed.send_replace(());
    }

    fn recorded(&self, key: &ActionKey) -> Option<Value> {
        text::decode(self.run.state.locked().record.value(key)?).ok()
    }

    fn record(&self, key: &ActionKey, value: Value) -> Result<()> {
        self.run.check_room()?;
        self.run.append(Entry::Value(key.clone(), text::encode(&value)));
        Ok(())
    }

    fn targets(&self, spec: &TargetSpec, call: &Call, subset: Option<u64>) -> Result<Targets> {
        let request = TargetsRequest { spec: spec.clone(), call: call.clone(), subset };
        let run = self.run.clone();
        self.block_on(async move { run.targets(request).await })
    }

    fn job(&self, key: &ActionKey, job: &Job) -> Result<JobOutcome> {
        let (run, own_key, own_job) = (self.run.clone(), key.clone(), job.clone());
        let action = self.block_on(async move { run.run_job(own_key, own_job).await })?;
        let is_cut_short =
            action.verdicts.values().any(|it| matches!(it, StoredVerdict::CalledOff(_)));
        let mut outcome =
            JobOutcome { jid: action.jid, verdicts: Default::default(), is_cut_short };
        for target in &job.targets {
            let verdict = match action.verdicts.get(&target.label) {
                Some(verdict) => verdict.decode()?,
                None => Verdict::Unknown("the run stopped before it returned".into()),
            };
            outcome.verdicts.insert(target.label.clone(), verdict);
        }
        Ok(outcome)
    }

    fn runner(&self, key: &ActionKey, call: &Call) -> Result<CallOutcome> {
        self.call(Callee::Runner, key, call)
    }

    fn wheel(&self, key: &ActionKey, call: &Call) -> Result<CallOutcome> {
        self.call(Callee::Wheel, key, call)
    }

    fn start_once(&self, key: &ActionKey) -> Result<bool> {
        if self.recorded(key).is_some() {
            return Ok(false);
        }
        self.record(key, true.into())?;
        let run = self.run.clone();
        self.block_on(async move { run.commit().await })?;
        self.run.check().map(|()| true)
    }
}
