//! Minions' sessions: from a stranger's connection to requests that are handed to the right part.

mod admission;
mod presence;
mod roster;

use std::sync::Arc;

use admission::Admitted;
use brine_common::transport::{Connection, Credentials, Incoming, LinkError, Listener};
use brine_wire::{MasterIdentity, ToMaster};
pub(crate) use presence::{PresenceSettings, announce_presence};
pub(crate) use roster::Roster;

use crate::service::Master;

/// Serves the port for minions, with a task for each connection.
pub(crate) async fn serve(
    mut listener: Listener,
    credentials: Credentials<MasterIdentity>,
    master: Master,
) {
    let shared = Arc::new((credentials, master));
    while let Some(connection) = listener.accept().await {
        let shared = shared.clone();
        tokio::spawn(async move {
            if let Err(reason) = converse(connection, &shared.0, &shared.1).await {
                tracing::debug!("a connection to the port for minions ended: {reason}");
            }
        });
    }
}

async fn converse(
    connection: Connection,
    credentials: &Credentials<MasterIdentity>,
    master: &Master,
) -> Result<(), LinkError> {
    // Boxed, so that a session does not carry the sign-on's buffers for as long as it lasts.
    let mut minion = Box::pin(admission::admit(connection, credentials, master)).await?;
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
