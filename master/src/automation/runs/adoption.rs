//! Takes up a stored run: after a restart, from a member that is gone, or when a user resumes it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use brine_access::Principal;
use brine_orchestration::Orchestration;
use brine_runtime::locked::Locked;
use brine_wire::codec;
use brine_wire::minion::jobs::Jid;
use futures_util::FutureExt;
use tokio::time::sleep;

use super::Runs;
use super::read::no_such_run;
use super::run::{Position, Run};
use super::store::Stored;
use super::view::RunStatus;
use crate::cluster::membership::View;
use crate::cluster::ownership::Owner;
use crate::metrics;

const RETRY_DELAY: Duration = Duration::from_secs(1);

const RESTORED: &str = "the master was restored from a backup, so any step that has not ended here \
    may have run since; check them before you resume the run";

impl Runs {
    /// Goes on with this master's runs, and takes over those of members that go. Never returns.
    pub(crate) async fn run(self) {
        let watch = self.ownership.watch(|| {
            let runs = self.clone();
            async move { runs.report(runs.take_over_abandoned().await) }.boxed()
        });
        tokio::join!(self.continue_own(), watch);
    }

    async fn continue_own(&self) {
        let mut unfinished = std::mem::take(&mut *self.shared.unfinished.locked());
        // A master that stands alone may have another's data, and has no leader to take it over.
        let is_alone = self.cluster.with_view(View::is_standalone);
        unfinished.retain(|(_, owner, _)| is_alone || self.ownership.is_local(*owner));
        while !unfinished.is_empty() {
            let mut outcome = Ok(());
            for (jid, owner, pin) in std::mem::take(&mut unfinished) {
                let continued = match self.ownership.is_local(owner) {
                    true => self.continue_in_term(jid, owner).await,
                    false => self.take_over(jid, owner, None).await,
                };
                if let Err(error) = continued {
                    outcome = Err(error.context(format!("run {jid} cannot go on")));
                    unfinished.push((jid, owner, pin));
                }
            }
            if self.report(outcome).is_err() {
                sleep(RETRY_DELAY).await;
            }
        }
    }

    async fn continue_in_term(&self, jid: Jid, owner: Owner) -> Result<()> {
        let _adopting = self.shared.adopting.lock().await;
        if !self.ownership.confirm(jid, owner).await? || self.owned(jid).is_some() {
            return Ok(());
        }
        match self.store.read(jid, None).await? {
            Some(Stored { record, rows, bytes, version, is_restored, .. })
                if record.end.is_none() =>
            {
                // The master may have stopped before its last rows reached the others.
                let unreplicated = match self.cluster.with_view(View::is_standalone) {
                    true => Vec::new(),
                    false => self.store.log(jid, owner.term).await?,
                };
                let position = Position { rows, bytes, revision: version.1, unreplicated };
                self.adopt(Run::new(self, record, position, true).await, is_restored).await
            }
            _ => Ok(()),
        }
    }

    async fn take_over_abandoned(&self) -> Result<()> {
        let mut outcome = Ok(());
        for (jid, head) in self.store.heads().await? {
            if !head.summary.status.has_ended()
                && self.ownership.is_abandoned(jid, head.owner)
                && self.owned(jid).is_none()
            {
                let taken = self.take_over(jid, head.owner, None).await;
                outcome = outcome.and(taken.with_context(|| format!("run {jid} cannot go on")));
            }
        }
        outcome
    }

    /// Starts a new round of a run that has failed or was cancelled. It keeps its user's rights,
    /// whoever resumes it.
    pub(super) async fn reopen(&self, jid: Jid, by: &Principal) -> Result<()> {
        let record = self.load(jid, None).await?.record;
        if !matches!(record.status, RunStatus::Failed | RunStatus::Cancelled) {
            return Ok(());
        }
        // The user's own session may be a new one.
        let is_own = by.account() == record.principal.account();
        let principal = if is_own { by.clone() } else { record.principal };
        self.client()
            .check_rights(&principal)
            .context("a run keeps the rights of the user who started it")?;
        // Once the term is claimed, the run must be taken up even if the caller leaves.
        let (runs, owner) = (self.clone(), record.owner);
        tokio::spawn(async move { runs.take_over(jid, owner, Some(principal)).await }).await?
    }

    /// With `resumed_as`, a run that has not succeeded gets a new round.
    async fn take_over(
        &self,
        jid: Jid,
        recorded: Owner,
        resumed_as: Option<Principal>,
    ) -> Result<()> {
        let _adopting = self.shared.adopting.lock().await;
        if self.owned(jid).is_some_and(|run| run.state.locked().record.end.is_none()) {
            return Ok(());
        }
        let ensure_readable = || {
            let is_readable = self.store.0.reaches_a_copy_of_each_majority_write();
            ensure!(is_readable, "its journal may be only on unreachable members");
            anyhow::Ok(())
        };
        ensure_readable()?;
        let owner = self.ownership.take_over(jid, recorded).await?;
        let _pin = self.store.fetch(jid).await?;
        ensure_readable()?;
        let Stored { mut record, mut is_restored, .. } =
            self.store.read(jid, None).await?.ok_or_else(|| no_such_run(jid))?;
        (record.owner, record.master) = (owner, self.member());
        let is_adopted = record.end.is_none();
        if let (Some(principal), RunStatus::Failed | RunStatus::Cancelled) =
            (resumed_as, record.status)
        {
            record.reopen();
            (record.principal, is_restored) = (principal, false);
        } else if is_adopted {
            metrics::RUNS_TAKEN_OVER.inc();
            tracing::info!("this master has taken over run {jid}");
        }
        let has_ended = record.end.is_some();
        let run = Run::new(self, record, Position::default(), is_adopted).await;
        if has_ended {
            return run.store().await;
        }
        self.adopt(run, is_restored).await
    }

    async fn adopt(&self, run: Arc<Run>, is_restored: bool) -> Result<()> {
        let (host, orchestration) = {
            let record = &run.state.locked().record;
            let (principal, commits) = (record.principal.clone(), record.commits.clone());
            let decoded = codec::decode::<Orchestration>(&record.compiled);
            (
                self.client().host(principal, run.jid, record.started, commits),
                decoded.context("this release cannot read the run's steps"),
            )
        };
        // Nothing is written before the end of a restored run, so that it is known as that until then.
        if is_restored {
            run.end(host.id(), Err(anyhow!(RESTORED))).await?;
            return Ok(());
        }
        run.store().await?;
        if let Err(error) = run.job()?.restart().await {
            tracing::warn!("the job cache lacks run {}: {error:#}", run.jid);
        }
        self.execute(run, host, orchestration);
        Ok(())
    }

    /// Keeps a failure for `status`.
    fn report(&self, outcome: Result<()>) -> Result<()> {
        *self.shared.failure.locked() = outcome.as_ref().err().map(|error| format!("{error:#}"));
        outcome
    }
}
