//! Logs the events of webhooks, each of which is answered only once it is durable.
//!
//! Every member drops a second event with the same key, but two members that each got a retry would
//! keep different ones. So an event with a key is logged by the leader.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use brine_eventlog::{LogInput, MasterEvent, Recipients};
use brine_runtime::clock::Timestamp;
use brine_runtime::ipc::Unavailable;
use brine_transport::CallError;
use brine_wire::minion::events::{EventId, EventKey};
use brine_wire::peer::log::LogHook;
use brine_wire::random;
use brine_wire::value::{Value, text};
use tokio::time::{sleep, timeout};

use super::EventLog;
use super::replication::PEER_TIMEOUT;
use crate::cluster::membership::{Cluster, View};

/// How many bytes of hooks may wait for the writer. Further hooks wait for these.
pub(super) const MAX_QUEUED_BYTES: usize = 16 << 20;

/// Long enough for an election, and shorter than the 10 seconds that GitHub and GitLab wait.
const LEADER_TIMEOUT: Duration = Duration::from_secs(9);
const RETRY_DELAY: Duration = Duration::from_millis(100);

impl EventLog {
    /// Logs a hook's event on every member, unless there is one with this `key`.
    pub(crate) async fn log_hook(
        &self,
        cluster: &Cluster,
        tag: String,
        data: Value,
        key: Option<EventKey>,
    ) -> Result<()> {
        let Some(key) = key.filter(|_| !cluster.with_view(View::is_standalone)) else {
            return self.append_hook(tag, data, key).await;
        };
        let hook = LogHook { tag, data: text::encode(&data), key };
        timeout(LEADER_TIMEOUT, self.send_to_leader(cluster, hook)).await.unwrap_or_else(|_| {
            let why = cluster.with_view(View::leader).err();
            let why = why.unwrap_or_else(|| "the cluster's leader does not answer".into());
            Err(Unavailable(format!("{why}; send the hook again with the same key")).into())
        })
    }

    /// Logs a hook's event as the leader. It waits for the peers, since one of them answers the
    /// retry if this member fails.
    pub(crate) async fn log_hook_as_leader(&self, cluster: &Cluster, hook: LogHook) -> Result<()> {
        let caught_up = cluster.wait_for(|view| (!view.is_catching_up()).then_some(()));
        let _ = timeout(PEER_TIMEOUT, caught_up).await;
        self.append_hook(hook.tag, text::decode(&hook.data)?, Some(hook.key)).await?;
        self.wait_for_peers(cluster, 0..self.end()).await;
        Ok(())
    }

    async fn send_to_leader(&self, cluster: &Cluster, hook: LogHook) -> Result<()> {
        loop {
            let leader = cluster.wait_for(|view| view.leader().ok()).await;
            if cluster.with_view(|view| view.store == leader) {
                return self.log_hook_as_leader(cluster, hook).await;
            }
            if let Some(peer) = cluster.peer(leader) {
                match peer.sender.call(hook.clone()).await {
                    Err(CallError::Link(_)) => {}
                    answer => return answer.map_err(|why| Unavailable(why.to_string()).into()),
                }
            }
            sleep(RETRY_DELAY).await;
        }
    }

    async fn append_hook(&self, tag: String, data: Value, key: Option<EventKey>) -> Result<()> {
        let event = MasterEvent::new(EventId::new(Timestamp::now().0, random()), tag, data)?;
        let bytes = event.body.fields.len().min(MAX_QUEUED_BYTES) as u32;
        let room = self.0.hook_room.clone().acquire_many_owned(bytes).await?;
        let input = LogInput::Hook(event.with_recipients(Recipients::Cluster(key)));
        let written = self.0.queue.flush(Some(input));
        // The event stays queued if its sender disconnects, so the room stays taken too.
        let written = tokio::spawn(async move { (written.await, drop(room)).0 });
        let outcome = written.await?.context("the event log has stopped")?;
        outcome.map_err(|error| anyhow!(Unavailable(format!("{error:#}"))))
    }
}
