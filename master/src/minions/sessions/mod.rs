//! Minion sessions: accepts and authenticates connections, and dispatches their requests.

mod admission;
mod connections;
mod key_listeners;
mod presence;
mod remote;

use std::sync::Arc;

use admission::Admitted;
pub(crate) use admission::handle_challenge;
use brine_runtime::config::Seconds;
use brine_runtime::daemon::OPEN_FILES_HINT;
use brine_runtime::settings;
use brine_transport::{Connection, Credentials, Incoming, LinkError, Listener};
use brine_wire::minion::plans::PlanQuery;
use brine_wire::minion::register::AwaitReplication;
use brine_wire::{MasterIdentity, ToMaster};
pub(crate) use connections::Connections;
pub(crate) use key_listeners::KeyListeners;

use crate::api::status;
use crate::automation::plans;
use crate::cluster::membership::{View, sources};
use crate::jobs;
use crate::server::Master;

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

/// Serves the minion port, with one task per connection.
pub(crate) async fn serve(
    mut listener: Listener,
    settings: SessionSettings,
    open_files: u64,
    master: Master,
) {
    if settings.presence_events {
        let (connections, events) = (master.connections.clone(), master.events.clone());
        tokio::spawn(presence::publish_events(connections, events, settings.loop_interval.0));
    }
    let max_connections = open_files - RESERVED_FILES.min(open_files / 2);
    let limit =
        format!("the limit of {open_files} open files has room for {max_connections} connections");
    let fleet = master.keys.accepted().len();
    if fleet as u64 > max_connections {
        tracing::warn!("{fleet} minions are accepted, and {limit}; {OPEN_FILES_HINT}");
    }
    status::CONNECTION_LIMIT.set(max_connections);
    let shared = Arc::new((settings, master));
    while let Some(connection) = listener.accept().await {
        if status::CONNECTIONS.get() >= max_connections {
            tracing::error!("a minion is rejected, since {limit}; {OPEN_FILES_HINT}");
            continue;
        }
        let (shared, counted) = (shared.clone(), status::CONNECTIONS.track());
        tokio::spawn(async move {
            let _counted = counted;
            if let Err(reason) = handle_connection(connection, &shared.0, &shared.1).await {
                tracing::debug!("a connection to the port for minions ended: {reason}");
            }
        });
    }
}

/// A session ends when the identity that this master presented to the minion changes, or it stops
/// serving.
async fn handle_connection(
    connection: Connection,
    settings: &SessionSettings,
    master: &Master,
) -> Result<(), LinkError> {
    master.cluster.wait_for(|view| view.has_checked_removal.then_some(())).await;
    let mut minion_auth = master.cluster.minion_auth();
    let Some(credentials) = minion_auth.borrow_and_update().clone() else {
        brine_transport::reject_not_ready(connection).await;
        return Ok(());
    };
    tokio::select! {
        ended = run_session(connection, &credentials, settings, master) => ended,
        _ = minion_auth.changed() => Ok(()),
    }
}

async fn run_session(
    connection: Connection,
    credentials: &Credentials<MasterIdentity>,
    settings: &SessionSettings,
    master: &Master,
) -> Result<(), LinkError> {
    // Boxed, so that the session's future does not hold the sign-on buffers for its whole life.
    let mut minion = Box::pin(admission::admit(connection, credentials, settings, master)).await?;
    loop {
        match minion.receive().await {
            Ok(incoming) => dispatch(&minion, incoming, master),
            Err(LinkError::Closed | LinkError::Dropped) => return Ok(()),
            Err(reason) => {
                tracing::warn!("the session of minion {} ended: {reason}", minion.id());
                return Ok(());
            }
        }
    }
}

/// The minion's identity comes only from the session, so a minion can change only its own data.
fn dispatch(
    minion: &Admitted,
    Incoming { message, responder }: Incoming<ToMaster>,
    master: &Master,
) {
    let (id, epoch) = (minion.id(), minion.epoch());
    match message {
        ToMaster::Register(call) => master.registry.register(id, epoch, call, responder),
        ToMaster::SourceFailed(failure) => {
            master.registry.source_failed(id, epoch, failure, responder)
        }
        ToMaster::AwaitSpread(AwaitReplication {}) => {
            let (id, master) = (id.clone(), master.clone());
            tokio::spawn(async move {
                sources::await_replication(&id, &master).await;
                responder.reply::<AwaitReplication>(&());
            });
        }
        // A recorded gap is permanent. Refuse the batch until we have caught up: a peer may have
        // the lost events.
        ToMaster::Events(batch)
            if batch.lost > 0 && master.cluster.with_view(View::is_catching_up) =>
        {
            responder.fail("the master is catching up with its cluster");
        }
        ToMaster::Events(batch) => master.events.receive(id, epoch, batch, responder),
        ToMaster::ConfirmCopies(_) => master.events.confirm(&master.cluster, responder),
        ToMaster::Claim(claim) => {
            jobs::claim((id, epoch, minion.daemon()), claim, master, responder)
        }
        ToMaster::Returns(returns) => jobs::handle_returns((id, epoch), returns, master, responder),
        ToMaster::MineUpdate(update) => master.mine.update(id, epoch, update, responder),
        ToMaster::MineQuery(query) => master.mine.query(id, query, master, responder),
        ToMaster::CompilePillar(request) => master.pillars.serve(id, epoch, request, responder),
        ToMaster::ReadPillar(request) => master.pillars.serve_more(id, request, responder),
        ToMaster::OpenFiles(_) => master.files.serve_open(master.nodegroups.get(), responder),
        ToMaster::FetchFile(request) => master.files.serve(request, responder),
        ToMaster::FetchFiles(request) => master.files.serve_many(request, responder),
        ToMaster::ListFiles(request) => master.files.serve_list(request, responder),
        ToMaster::PlanQuery(query) => {
            let (id, master) = (id.clone(), master.clone());
            tokio::spawn(async move {
                responder.reply::<PlanQuery>(&plans::handle_query(&id, query, &master).await);
            });
        }
    }
}
