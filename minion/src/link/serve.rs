//! Serves one daemon session, dispatching each message from the master to its component.

use std::convert::Infallible;

use anyhow::{Result, bail};
use brine_outbox::Until;
use brine_transport::Incoming;
use brine_wire::minion::jobs::JobsAvailable;
use brine_wire::minion::register::Refresh;
use brine_wire::types::rotation::KeyChange;
use brine_wire::{Admission, Probe, ToMinion};
use tokio::task::JoinSet;

use super::Link;
use super::sign_on::Duplicate;
use super::trust::SessionKey;
use crate::daemon::Minion;
use crate::inventory::InventorySync;
use crate::modules::{sync_mine, sync_pillar};

/// Runs until the session ends, and returns the reason as an error.
pub(super) async fn serve(
    Link { address, master, mut session }: Link,
    mut key: SessionKey,
    minion: &Minion,
    inventory_sync: InventorySync,
) -> Result<Infallible> {
    let sender = session.sender.clone();
    let delivery = minion.outbox.deliver(&address, &master, &sender, Until::SessionEnds);
    let mut delivery = std::pin::pin!(delivery);
    let _jobs = minion.jobs.attach(minion, &master, &sender);
    let _local_runs = minion.jobs.local_runs.attach(&address, &master, &sender);
    let _mine = JoinSet::from_iter([sync_mine(minion.config.clone(), sender.clone())]);
    let _pillar = JoinSet::from_iter([sync_pillar(minion.clone(), sender.clone())]);
    let mut refreshes = JoinSet::new();
    loop {
        let Incoming { message, responder } = tokio::select! {
            biased;
            why = key.replaced() => return Err(why),
            incoming = session.receive() => incoming?,
            ended = &mut delivery => {
                ended?;
                bail!("the delivery of events ended");
            }
        };
        match message {
            ToMinion::Admission(Admission::Contested(conflict)) => {
                tracing::warn!("the master at {address} keeps this daemon: {conflict}");
            }
            ToMinion::Admission(Admission::Duplicate(conflict)) => bail!(Duplicate(conflict)),
            ToMinion::Admission(_) => {}
            ToMinion::Nudge(JobsAvailable { asker }) => {
                minion.jobs.notify_jobs_available(minion, asker, &master)
            }
            ToMinion::Probe(_) => responder.reply::<Probe>(&()),
            ToMinion::KeyChange(change) => responder.finish::<KeyChange>(key.change(change)),
            ToMinion::Heads(heads) => inventory_sync.handle_heads(heads),
            ToMinion::Refresh(Refresh { rtype }) => {
                let refresh = inventory_sync.refresh(rtype.as_ref());
                refreshes.spawn(async { responder.finish::<Refresh>(refresh.await) });
                while refreshes.try_join_next().is_some() {}
            }
        }
    }
}
