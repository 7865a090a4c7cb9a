//! Minion sessions: accepts and authenticates connections, and tracks which minions are connected.

mod admission;
mod connections;
mod key_listeners;
mod presence;
mod remote;

use std::sync::Arc;

pub(crate) use admission::{Admitted, handle_challenge};
use brine_runtime::config::Seconds;
use brine_runtime::daemon::OPEN_FILES_HINT;
use brine_runtime::settings;
use brine_transport::{Connection, Credentials, Incoming, LinkError, Listener};
use brine_wire::{MasterIdentity, ToMaster};
pub(crate) use connections::Connections;
pub(crate) use key_listeners::KeyListeners;

use super::keys::Keys;
use crate::cluster::membership::Cluster;
use crate::cluster::raft::RaftHandle;
use crate::events::EventLog;
use crate::inventory::registry::Registry;
use crate::metrics;

/// File descriptors that minion connections must leave free for the master's files, peers and
/// clients.
const RESERVED_FILES: u64 = 512;

settings! {
    pub(crate) struct SessionSettings {
        /// Log a `salt/auth` event for each sign-on.
        auth_events: bool = true,
        /// Log which minions are connected, as `salt/presence/change` and `salt/presence/present`.
        presence_events: bool = false,
        /// Seconds between two `salt/presence/present` events while nothing changes.
        loop_interval: Seconds = Seconds::new(60),
    }
}

/// The server side of the minion port.
pub(crate) struct Sessions {
    pub(crate) settings: SessionSettings,
    pub(crate) cluster: Cluster,
    pub(crate) raft: RaftHandle,
    pub(crate) keys: Keys,
    pub(crate) connections: Connections,
    pub(crate) registry: Registry,
    pub(crate) events: EventLog,
}

impl Sessions {
    /// Serves the port, with one task per connection. `dispatch` gets the requests of admitted
    /// minions.
    pub(crate) async fn serve(
        self,
        mut listener: Listener,
        open_files: u64,
        dispatch: impl Fn(&Admitted, Incoming<ToMaster>) + Send + Sync + 'static,
    ) {
        if self.settings.presence_events {
            let (connections, events) = (self.connections.clone(), self.events.clone());
            tokio::spawn(presence::publish_events(
                connections,
                events,
                self.settings.loop_interval.0,
            ));
        }
        let max_connections = open_files - RESERVED_FILES.min(open_files / 2);
        let limit = format!(
            "the limit of {open_files} open files has room for {max_connections} connections"
        );
        let fleet = self.keys.accepted().len();
        if fleet as u64 > max_connections {
            tracing::warn!("{fleet} minions are accepted, and {limit}; {OPEN_FILES_HINT}");
        }
        metrics::CONNECTION_LIMIT.set(max_connections);
        let shared = Arc::new((self, dispatch));
        while let Some(connection) = listener.accept().await {
            if metrics::CONNECTIONS.get() >= max_connections {
                tracing::error!("a minion is rejected, since {limit}; {OPEN_FILES_HINT}");
                continue;
            }
            let (shared, counted) = (shared.clone(), metrics::OpenConnection::count());
            tokio::spawn(async move {
                let _counted = counted;
                if let Err(reason) = shared.0.handle_connection(connection, &shared.1).await {
                    tracing::debug!("a connection to the minion port ended: {reason}");
                }
            });
        }
    }

    /// A session ends when the identity that this master presented to the minion changes, or it
    /// stops serving.
    async fn handle_connection(
        &self,
        connection: Connection,
        dispatch: &impl Fn(&Admitted, Incoming<ToMaster>),
    ) -> Result<(), LinkError> {
        self.cluster.wait_for(|view| view.has_checked_removal.then_some(())).await;
        let mut minion_auth = self.cluster.minion_auth();
        let Some(credentials) = minion_auth.borrow_and_update().clone() else {
            brine_transport::reject_not_ready(connection).await;
            return Ok(());
        };
        tokio::select! {
            ended = self.run_session(connection, &credentials, dispatch) => ended,
            _ = minion_auth.changed() => Ok(()),
        }
    }

    async fn run_session(
        &self,
        connection: Connection,
        credentials: &Credentials<MasterIdentity>,
        dispatch: &impl Fn(&Admitted, Incoming<ToMaster>),
    ) -> Result<(), LinkError> {
        // Boxed, so that the session's future does not hold the sign-on buffers for its whole life.
        let mut minion = Box::pin(admission::admit(connection, credentials, self)).await?;
        loop {
            match minion.receive().await {
                Ok(incoming) => dispatch(&minion, incoming),
                Err(LinkError::Closed | LinkError::Dropped) => return Ok(()),
                Err(reason) => {
                    tracing::warn!("the session of minion {} ended: {reason}", minion.id());
                    return Ok(());
                }
            }
        }
    }
}
