//! Serves one daemon session, dispatching each message from the master to its component.

use std::convert::Infallible;

use anyhow::{Result, anyhow};
use brine_outbox::Until;
use brine_transport::Incoming;
use brine_wire::minion::jobs::JobsAvailable;
use brine_wire::minion::register::Refresh;
use brine_wire::types::rotation::KeyChange;
use brine_wire::{Admission, Probe, ToMinion};
use tokio::task::JoinSet;

use super::minion::Minion;
use crate::client::{Link, SessionError, SessionKey};
use crate::exec;
use crate::modules::mine;
use crate::resources::inventory::InventorySync;

/// Runs until the session ends, and returns the reason as an error.
pub(super) async fn serve(
    Link { address, master, mut session }: Link,
    mut key: SessionKey,
    minion: &Minion,
    inventory_sync: InventorySync,
) -> Result<Infallible, SessionError> {
    let sender = session.sender.clone();
    let delivery = minion.outbox.deliver(&address, &master, &sender, Until::SessionEnds);
    let mut delivery = std::pin::pin!(delivery);
    let _jobs = minion.jobs.attach(&minion.ctx, &master, &sender);
    let _local_runs = minion.jobs.local_runs.attach(&address, &master, &sender);
    let _mine = JoinSet::from_iter([mine::sync(minion.ctx.settings.paths.clone(), sender.clone())]);
    let _pillar = JoinSet::from_iter([exec::pillar::sync(minion.ctx.clone(), sender.clone())]);
    let mut refreshes = JoinSet::new();
    loop {
        let Incoming { message, responder } = tokio::select! {
            biased;
            why = key.replaced() => return Err(why.into()),
            incoming = session.receive() => incoming?,
            ended = &mut delivery => {
                ended?;
                return Err(anyhow!("the delivery of events ended").into());
            }
        };
        match message {
            ToMinion::Admission(Admission::Contested(conflict)) => {
                tracing::warn!("the master at {address} keeps this daemon: {conflict}");
            }
            ToMinion::Admission(Admission::Duplicate(conflict)) => {
                return Err(SessionError::Duplicate(conflict));
            }
            ToMinion::Admission(_) => {}
            ToMinion::JobsAvailable(JobsAvailable { origin }) => {
                minion.jobs.notify_jobs_available(&minion.ctx, origin, &master)
            }
            ToMinion::Probe(_) => responder.reply::<Probe>(&()),
            ToMinion::KeyChange(change) => responder.finish::<KeyChange>(key.apply_change(change)),
            ToMinion::Heads(heads) => inventory_sync.handle_heads(heads),
            ToMinion::Refresh(Refresh { rtype }) => {
                let refresh = inventory_sync.refresh(rtype.as_ref());
                refreshes.spawn(async { responder.finish::<Refresh>(refresh.await) });
                while refreshes.try_join_next().is_some() {}
            }
        }
    }
}
