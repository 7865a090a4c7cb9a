//! Minions' sessions: from a stranger's connection to requests that are handed to the right part.

mod admission;
mod presence;
mod roster;

use std::sync::Arc;

use admission::Admitted;
use brine_common::config::Seconds;
use brine_common::settings;
use brine_common::transport::{Connection, Credentials, Incoming, LinkError, Listener};
use brine_wire::{MasterIdentity, ToMaster};
pub(crate) use roster::Roster;

use crate::service::Master;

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

/// Serves the port for minions, with a task for each connection.
pub(crate) async fn serve(
    mut listener: Listener,
    credentials: Credentials<MasterIdentity>,
    settings: SessionSettings,
    master: Master,
) {
    if settings.presence_events {
        let (roster, events) = (master.roster.clone(), master.events.clone());
        tokio::spawn(presence::announce(roster, events, settings.loop_interval.0));
    }
    let shared = Arc::new((credentials, settings, master));
    while let Some(connection) = listener.accept().await {
        let shared = shared.clone();
        tokio::spawn(async move {
            if let Err(reason) = converse(connection, &shared.0, &shared.1, &shared.2).await {
                tracing::debug!("a connection to the port for minions ended: {reason}");
            }
        });
    }
}

async fn converse(
    connection: Connection,
    credentials: &Credentials<MasterIdentity>,
    settings: &SessionSettings,
    master: &Master,
) -> Result<(), LinkError> {
    // Boxed, so that a session does not carry the sign-on's buffers for as long as it lasts.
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

/// Who is asking comes from the session alone, so a minion can change only what is its own.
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
        ToMaster::Events(batch) => master.events.receive(id, epoch, batch, responder),
        ToMaster::Claim(claim) => master.jobs.claim(id, epoch, minion.service(), claim, responder),
        ToMaster::Returns(returns) => master.jobs.receive(id, epoch, returns, responder),
        ToMaster::MineUpdate(update) => master.mine.update(id, epoch, update, responder),
        ToMaster::MineQuery(query) => master.mine.query(id, query, master, responder),
    }
}
