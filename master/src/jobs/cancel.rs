//! Cancels a job so that it starts on no further targets, whichever cluster member runs it.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use brine_runtime::arguments::compound;
use brine_runtime::daemon::blocking;
use brine_runtime::ipc::Unavailable;
use brine_transport::CallError;
use brine_wire::Call;
use brine_wire::minion::jobs::Jid;
use brine_wire::peer::relay::CancelJob;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::dispatcher::{Command, REPLICATION_TIMEOUT};
use super::store::Write;
use super::{Jobs, relay};
use crate::cluster::banks::Copies;
use crate::cluster::membership::View;

/// How often a master with open jobs polls for cancellations that could not be sent to it directly.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// How long jobs that were open at startup wait for the peer links to connect.
const LINK_TIMEOUT: Duration = Duration::from_secs(5);

/// A client-chosen token for a job, which lets the client cancel it before it knows the jid.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ticket(pub(crate) [u8; 16]);

/// The cancelled job and the number of targets that it will no longer start on. `None` if the job
/// was not open.
pub(crate) type CancelledJob = Option<(Jid, u64)>;

/// If the call is or includes `saltutil.kill_job`, the jid that it names.
pub(super) fn job_to_kill(call: &Call) -> Option<Jid> {
    if call.function != "saltutil.kill_job" {
        return compound::split(call)?.iter().find_map(job_to_kill);
    }
    let keyword = call.kwargs.iter().find(|(name, _)| name == "jid").map(|(_, jid)| jid);
    let jid = keyword.or(call.args.first())?;
    jid.typed.as_deref().or(jid.value.as_str())?.parse().ok()
}

impl Jobs {
    /// Cancels a job. Returns the number of targets that it will no longer start on, or `None` if
    /// there is no such job. A user's request goes through a [`JobViewer`](super::JobViewer).
    pub(crate) async fn cancel(&self, jid: Jid) -> Result<Option<u64>> {
        let Some((_pin, _, job_state)) = self.find(jid).await? else { return Ok(None) };
        if job_state.origin == self.store_id && !self.has_moved(jid, &job_state) {
            return self.cancel_local(jid).await.map(Some);
        }
        if !job_state.is_open || relay::has_left_cluster(job_state.origin, &self.cluster) {
            return Ok(Some(0));
        }
        let store = self.store.clone();
        let receipt = blocking(move || store.write(vec![Write::Cancellation(jid)])).await?;
        if let Some(peer) = self.cluster.peer(job_state.origin) {
            match peer.sender.call(CancelJob(jid)).await {
                Err(CallError::Link(_)) => {}
                Err(CallError::Unsupported) => bail!(
                    "job {jid} is run by {}, whose release cannot cancel a job; it is cancelled once \
                     that master is upgraded",
                    peer.member
                ),
                reply => {
                    return reply.map(Some).with_context(|| format!("asking {}", peer.member));
                }
            }
        }
        self.store.0.wait_replicated(&receipt, Copies::All, REPLICATION_TIMEOUT).await;
        let takeover =
            if job_state.tenure.is_some() { ", or another takes the job over" } else { "" };
        bail!(Unavailable(format!(
            "the master that runs job {jid} is unreachable; the cancellation is stored, and takes \
             effect when that master is back{takeover}"
        )))
    }

    /// Cancels a job that this master runs.
    pub(crate) async fn cancel_local(&self, jid: Jid) -> Result<u64> {
        let cancelled = self.worker.call(|reply| Command::Cancel(jid, reply)).await;
        Ok(cancelled.map_err(|why| anyhow!(why))?.map_or(0, |(_, targets)| targets))
    }

    /// Cancels the job with this ticket. If it has not been submitted yet, it is rejected when it
    /// arrives.
    pub(crate) async fn interrupt(&self, ticket: Ticket) -> Result<CancelledJob> {
        let cancelled = self.worker.call(|reply| Command::Interrupt(ticket, reply)).await;
        match cancelled.map_err(|why| anyhow!(why))? {
            Some((jid, _)) if self.ownership.is_superseded(jid, self.ownership.first()) => {
                Ok(self.cancel(jid).await?.map(|targets| (jid, targets)))
            }
            cancelled => Ok(cancelled),
        }
    }

    /// Applies cancellations that other members stored while this one was unreachable. Jobs that
    /// were open at startup resume only after the first poll.
    pub(super) async fn poll_cancellations(self) {
        let is_linked = |view: &View| view.has_dialled_all() && !view.is_catching_up();
        let _ =
            timeout(LINK_TIMEOUT, self.cluster.wait_for(|it| is_linked(it).then_some(()))).await;
        let mut is_first = true;
        loop {
            let has_peers = self.cluster.with_view(|view| !view.others().is_empty());
            if has_peers && let Err(error) = self.apply_stored_cancellations().await {
                tracing::debug!("cannot look for cancelled jobs: {error:#}");
            }
            if std::mem::take(&mut is_first) {
                self.worker.send(Command::Resume);
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn apply_stored_cancellations(&self) -> Result<()> {
        let open = self.worker.call(Command::ListCancellable).await;
        if !open.is_empty() {
            for jid in self.store.cancelled_among(&open).await? {
                self.cancel_local(jid).await?;
            }
        }
        Ok(())
    }
}
