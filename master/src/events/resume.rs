//! Continues a client's stream from its cursors, whichever members gave them.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use brine_eventlog::Overlap;
use brine_runtime::daemon::blocking;
use brine_runtime::ipc::NotFound;
use brine_wire::peer::log::LogCursor;

use super::{Batch, EventLog};
use crate::cluster::membership::{Cluster, View};

/// How long a member waits to copy a peer's log as far as a client has read it.
const COPY_TIMEOUT: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

impl EventLog {
    /// Lets [`resume`](Self::resume) take other members' cursors, at the cost of a row for each event
    /// and peer.
    pub(crate) fn map_peers(&self) {
        self.0.maps_peers.store(true, Ordering::Relaxed);
    }

    /// Where the stream starts, and which later events it must leave out.
    pub(crate) async fn resume(
        &self,
        cluster: &Cluster,
        cursors: Vec<LogCursor>,
    ) -> Result<(LogCursor, Overlap)> {
        let began = Instant::now();
        loop {
            let (store, cursors) = (self.0.store.clone(), cursors.clone());
            if let Some(resumed) = blocking(move || store.resume(&cursors)).await? {
                return Ok(resumed);
            }
            if cluster.with_view(View::is_standalone) || began.elapsed() > COPY_TIMEOUT {
                bail!(NotFound(
                    "this master cannot continue from that event id: it is from before a restore \
                     or many restarts, or from a master whose events this one has not copied; ask \
                     the master that gave it, or start anew"
                        .into()
                ));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Whether each of the batch's events is in the overlap.
    pub(crate) async fn find_in<Notes: Send + Sync + 'static>(
        &self,
        overlap: &Arc<Overlap>,
        batch: &Arc<Batch<Notes>>,
    ) -> Result<Vec<bool>> {
        let (store, overlap, batch) = (self.0.store.clone(), overlap.clone(), batch.clone());
        blocking(move || store.find_in(&overlap, &batch.events)).await
    }
}
