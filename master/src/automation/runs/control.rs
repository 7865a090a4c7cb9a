//! Pauses, resumes and cancels runs. A control is stored with the run, so it reaches whichever member
//! owns that, now or later.

use std::time::Duration;

use anyhow::{Result, bail};
use brine_access::Principal;
use brine_runtime::cli::UsageError;
use brine_runtime::ipc::Unavailable;
use brine_wire::minion::jobs::Jid;
use tokio::time::timeout;

use super::Runs;
use super::view::{Control, RunStatus, RunView};

/// How long the owner has to apply a control.
const APPLY_TIMEOUT: Duration = Duration::from_secs(10);

impl Runs {
    /// Returns once the control has taken effect.
    pub(crate) async fn control(
        &self,
        jid: Jid,
        control: Control,
        by: &Principal,
    ) -> Result<RunView> {
        let view = self.follow(jid, None).await?.next().await?;
        match (control, view.summary.status) {
            (_, RunStatus::Running | RunStatus::Paused) => self.request(jid, control).await?,
            (Control::Cancel, _) => return Ok(view),
            (Control::Resume, RunStatus::Failed | RunStatus::Cancelled) => {
                self.reopen(jid, by).await?
            }
            (_, status) => {
                bail!(UsageError(format!(
                    "run {jid} has ended, with the status {}",
                    status.as_str()
                )))
            }
        }
        let mut follower = self.follow(jid, None).await?;
        let applied = async {
            loop {
                let view = follower.next().await?;
                match (control, view.summary.status) {
                    (Control::Pause | Control::Cancel, RunStatus::Running)
                    | (Control::Resume | Control::Cancel, RunStatus::Paused) => {}
                    _ => return anyhow::Ok(view),
                }
            }
        };
        match timeout(APPLY_TIMEOUT, applied).await {
            Ok(view) => view,
            Err(_) => bail!(Unavailable(format!(
                "the request is stored, but {} has not applied it yet; it takes effect once a master \
                 with a quorum has run {jid}",
                view.summary.master
            ))),
        }
    }

    /// Stores a control for the run's current round.
    pub(super) async fn request(&self, jid: Jid, control: Control) -> Result<()> {
        let round = self.load(jid, None).await?.record.round;
        let receipt = self.store.write_control(jid, round, control).await?;
        if let Some(run) = self.owned(jid) {
            run.controlled.notify_one();
        }
        // Without a majority, the other members copy it when they are back.
        let _ = self.store.0.wait_for_majority(&receipt).await;
        Ok(())
    }
}
