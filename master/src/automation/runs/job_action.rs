//! A run's jobs. Each has a key that is in the journal before it starts, so sending it again attaches
//! to it.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, anyhow};
use brine_access::Denied;
use brine_orchestration::{ActionKey, Job, Target, Targets, Verdict};
use brine_runtime::ipc::{NotFound, Piece};
use brine_runtime::locked::Locked;
use brine_wire::minion::jobs::Jid;
use brine_wire::value::{from_value, to_value};
use tokio::time::{sleep, timeout};

use super::record::{Action, ActionKind, Entry, StoredVerdict, Verdicts};
use super::run::{Mode, Run};
use crate::jobs::{
    BatchSize, JobKey, JobOptions, JobTarget, KeyedJob, NoTargets, Outcome, ResolvedTargets,
    TargetsRequest,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);

/// For this long after a restart or a takeover, a job waits for minions that have yet to reconnect.
const RECONNECT_TIME: Duration = Duration::from_secs(30);

/// How long a cancelled run waits for what is in flight.
pub(super) const CANCEL_GRACE: Duration = Duration::from_secs(2);

/// How often a job is sent, while there is a quorum, before its outcome counts as unknown.
const MAX_SENDS: usize = 20;

const RETRY_DELAY: Duration = Duration::from_millis(250);

/// How often a batch checks that its user may still run it.
const RIGHTS_INTERVAL: Duration = Duration::from_millis(250);

impl Run {
    pub(super) async fn targets(&self, request: TargetsRequest) -> Result<Targets> {
        // Without a quorum, this master's view of the fleet may be stale.
        if self.runs.ownership.catch_up().await.is_err() {
            self.commit().await?;
        }
        self.check()?;
        let mut reply = self.runs.client().targets(self.principal.clone(), request);
        let mut targets = Targets::default();
        loop {
            match reply.next_piece::<ResolvedTargets>().await {
                Ok(Some(Piece::Item(resolved))) => {
                    targets.unknown = resolved.unknown;
                    for target in resolved.targets {
                        let detail = to_value(&target)?;
                        let JobTarget { label, id, scope, .. } = target;
                        targets.found.push(Target { label, id, scope, detail });
                    }
                }
                Ok(Some(Piece::Warning(text))) => tracing::debug!("run {}: {text}", self.jid),
                Ok(None) => return Ok(targets),
                Err(error) if error.is::<NoTargets>() || error.is::<NotFound>() => {
                    return Ok(targets);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Returns the action, which lacks verdicts only if the run has stopped.
    pub(super) async fn run_job(&self, key: ActionKey, job: Job) -> Result<Action> {
        let known = self.state.locked().record.action(&key).cloned();
        let is_new = known.is_none();
        let mut action = match known {
            Some(action) => action,
            None => self.intend_job(&key, &job).await?,
        };
        if let (true, ActionKind::Job(job_key, targets)) = (action.is_open, &action.kind) {
            self.commit().await?;
            let keyed = self.keyed(&job, *job_key, targets.clone())?;
            let (verdicts, is_open) = self.attach(keyed, is_new).await;
            action.verdicts.extend(verdicts.clone());
            self.append(Entry::Outcome { key, verdicts, is_open });
        }
        Ok(action)
    }

    /// Chooses the targets and the key of a job, and adds them to the journal.
    async fn intend_job(&self, key: &ActionKey, job: &Job) -> Result<Action> {
        self.check()?;
        self.check_room()?;
        let earlier = self.state.locked().record.earlier_action(key).cloned();
        let mut verdicts = Verdicts::new();
        if let Some(earlier) = earlier {
            let is_undecided = !earlier.undecided().is_empty();
            verdicts = earlier.verdicts;
            // A target may have returned since, or may still be running.
            if let (true, ActionKind::Job(job_key, targets)) = (is_undecided, earlier.kind) {
                verdicts.extend(self.attach(self.keyed(job, job_key, targets)?, false).await.0);
                self.check()?;
            }
            verdicts.retain(|_, verdict| verdict.has_succeeded());
        }
        let mut targets = Vec::<JobTarget>::new();
        for target in job.targets.iter().filter(|it| !verdicts.contains_key(&it.label)) {
            targets.push(from_value(target.detail.clone())?);
        }
        let (job_key, is_open) = (self.runs.jobs.new_key(), !targets.is_empty());
        let kind = ActionKind::Job(job_key, targets);
        let action = Action { attempt: key.attempt, jid: job_key.jid, kind, verdicts, is_open };
        self.append(Entry::Intent(key.clone(), action.clone()));
        Ok(action)
    }

    fn keyed(&self, job: &Job, key: JobKey, targets: Vec<JobTarget>) -> Result<KeyedJob> {
        let reconnecting =
            self.adopted.and_then(|since| RECONNECT_TIME.checked_sub(since.elapsed()));
        let batch = job.batch.as_deref().map(str::parse::<BatchSize>).transpose();
        Ok(KeyedJob {
            key,
            targets,
            call: job.call.clone(),
            spec: job.spec.clone(),
            options: JobOptions {
                timeout: job.timeout.unwrap_or(DEFAULT_TIMEOUT),
                queue: job.queue.max(reconnecting),
                batch_wait: Duration::ZERO,
                failhard: job.failhard,
            },
            batch: batch.map_err(|why| anyhow!("batch: {why}"))?,
            commits: self.commits.clone(),
            variables: job.variables.clone(),
        })
    }

    /// Sends the job, and collects its verdicts. Also returns whether some are missing because the run
    /// has stopped. `is_new` says that nobody has sent it before.
    async fn attach(&self, job: KeyedJob, is_new: bool) -> (Verdicts, bool) {
        let (jid, mut verdicts) = (job.key.jid, Verdicts::new());
        let ended = match self.check() {
            Err(error) if is_new => Some(Err(error)),
            Err(_) => None,
            Ok(()) => tokio::select! {
                ended = self.collect(&job, &mut verdicts) => Some(ended),
                () = self.cancel_once_stopped(jid) => None,
                never = self.cancel_once_denied(&job) => match never {},
            },
        };
        let Some(ended) = ended else { return (verdicts, true) };
        let rest = match ended {
            Ok(()) => StoredVerdict::Unknown("the job has no outcome for it".into()),
            Err(error) => match self.runs.jobs.cancel(jid).await {
                Ok(None) if is_new => StoredVerdict::CalledOff(format!("{error:#}")),
                _ => StoredVerdict::Unknown(format!("{error:#}")),
            },
        };
        for target in job.targets {
            verdicts.entry(target.label).or_insert_with(|| rest.clone());
        }
        (verdicts, false)
    }

    async fn collect(&self, job: &KeyedJob, verdicts: &mut Verdicts) -> Result<()> {
        let mut sends = 1;
        loop {
            match self.send(job.clone(), verdicts).await {
                Err(error) if !error.is::<Denied>() && sends < MAX_SENDS => {
                    tracing::debug!("run {} sends job {} again: {error:#}", self.jid, job.key.jid);
                }
                ended => return ended,
            }
            sends += 1;
            sleep(RETRY_DELAY).await;
            // Dropping a commit midway is safe: its rows are written again.
            self.commit().await?;
            self.check()?;
        }
    }

    async fn send(&self, job: KeyedJob, verdicts: &mut Verdicts) -> Result<()> {
        let mut reply = self.runs.client().job(self.principal.clone(), job);
        while let Some(piece) = reply.next_piece::<Vec<Outcome>>().await? {
            let Piece::Item(outcomes) = piece else { continue };
            for (label, status) in outcomes {
                let verdict = match status.verdict() {
                    Verdict::Returned { retcode, value } => StoredVerdict::returned(retcode, value),
                    Verdict::NotRun(why) if status.is_called_off() => StoredVerdict::CalledOff(why),
                    Verdict::NotRun(why) => StoredVerdict::NotRun(why),
                    Verdict::Unknown(why) => StoredVerdict::Unknown(why),
                    Verdict::Skipped => StoredVerdict::Skipped,
                };
                verdicts.insert(label, verdict);
            }
        }
        Ok(())
    }

    /// Completes when the run no longer waits for the job. A successor gets the job as it is.
    async fn cancel_once_stopped(&self, jid: Jid) {
        self.stopped().await;
        if self.current_mode() == Mode::Cancelled {
            let cancel = async {
                self.cancel_job(jid).await;
                std::future::pending::<()>().await
            };
            let _ = timeout(CANCEL_GRACE, cancel).await;
        }
    }

    /// A batch or a queued job starts on no further target once its user may not run it.
    async fn cancel_once_denied(&self, job: &KeyedJob) -> Infallible {
        if job.batch.is_some() || job.options.queue.is_some() {
            while self.runs.client().may_run_job(&self.principal, &job.call) {
                sleep(RIGHTS_INTERVAL).await;
            }
            self.cancel_job(job.key.jid).await;
        }
        std::future::pending().await
    }

    /// The job may not be stored yet.
    async fn cancel_job(&self, jid: Jid) {
        while !matches!(self.runs.jobs.cancel(jid).await, Ok(Some(_))) {
            sleep(RETRY_DELAY).await;
        }
    }
}
