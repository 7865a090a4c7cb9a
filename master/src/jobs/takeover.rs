//! Moves batches and keyed jobs between members: takes over those whose origin is gone, and keeps
//! checking that this member still owns its own.

use std::time::Duration;

use anyhow::{Result, anyhow};
use brine_wire::minion::jobs::Jid;
use brine_wire::peer::banks::BankName;
use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::time::sleep;

use super::dispatcher::Command;
use super::store::JobState;
use super::{Jobs, relay};
use crate::cluster::membership::Route;
use crate::cluster::ownership::Owner;

const CONFIRM_INTERVAL: Duration = Duration::from_millis(250);

impl Jobs {
    /// Whether another member could go on with a batch that starts now.
    pub(super) fn can_be_taken_over(&self) -> bool {
        let route = self.cluster.with_view(|view| view.routing.route(BankName::Jobs));
        !matches!(route, Route::None) && self.ownership.has_successors()
    }

    /// Whether a later owner is known than the one in this state.
    pub(super) fn has_moved(&self, jid: Jid, state: &JobState) -> bool {
        state.owner().is_some_and(|owner| self.ownership.is_superseded(jid, owner))
    }

    /// Tells the dispatcher whether there is a quorum, for as long as it has jobs that need one.
    pub(super) async fn confirm_terms(self, mut needs_quorum: watch::Receiver<bool>) {
        while needs_quorum.wait_for(|needs| *needs).await.is_ok() {
            let has_quorum = self.ownership.catch_up().await.is_ok();
            self.worker.send(Command::Quorum(has_quorum));
            sleep(CONFIRM_INTERVAL).await;
        }
    }

    pub(super) async fn watch_members(self) {
        self.ownership.watch(|| self.clone().take_over_abandoned().boxed()).await;
    }

    /// The jobs of a member that has left the cluster stay ended, as readers have shown them.
    async fn take_over_abandoned(self) -> Result<()> {
        let mut outcome = Ok(());
        for (jid, state) in self.open_states().await? {
            if let Some(recorded) = state.owner()
                && self.ownership.is_abandoned(jid, recorded)
                && !relay::has_left_cluster(recorded.store, &self.cluster)
            {
                let adopted = match self.ownership.take_over(jid, recorded).await {
                    Ok(owner) => self.adopt(jid, owner).await.map(drop),
                    Err(error) => Err(error),
                };
                outcome = outcome.and(adopted);
            }
        }
        outcome
    }

    /// Goes on with a job in a term that this member has just claimed. Returns false if no member
    /// has the job.
    pub(super) async fn adopt(&self, jid: Jid, owner: Owner) -> Result<bool> {
        let Some(_found) = self.find(jid).await? else { return Ok(false) };
        let adopted = self.worker.call(|reply| Command::Adopt(jid, owner, reply)).await;
        adopted.map_err(|why| anyhow!(why))?;
        tracing::info!("this master has taken over job {jid}");
        Ok(true)
    }
}
