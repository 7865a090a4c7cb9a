//! The mine: data that each minion publishes for others to read.
//!
//! It is stored in a bank, with a group of one row per minion. The row's version is the minion's
//! epoch and the mine's generation, so all masters converge on the same row.

mod intake;
mod query;
mod quota;

use std::sync::Arc;

use anyhow::Result;
use brine_runtime::settings;
use brine_transport::Responder;
use brine_wire::minion::mine::{MinePage, MineQuery, MineUpdate};
use brine_wire::{Epoch, MinionId};
use tokio::sync::{Semaphore, mpsc};

use crate::cluster::banks::{Bank, group};
use crate::cluster::membership::SyncDigest;
use crate::minions::keys::Epochs;
use crate::query::fleet::Resolver;
use intake::{MineWriter, PendingUpdate};
use quota::Quota;

/// Maximum concurrent queries. Others wait, and count against their connection's request limit.
const MAX_QUERIES: usize = 4;

settings! {
    pub(crate) struct MineSettings {
        /// The maximum total size of all minions' mines in bytes, or less if the disk is filling
        /// up. One mine may grow to an eighth of the space that the others leave free.
        mine_max_bytes: u64 = 4 << 30,
    }
}

#[derive(Clone)]
pub(crate) struct Mine {
    /// Unbounded, because each queued update counts against its connection's request limit.
    updates: mpsc::UnboundedSender<PendingUpdate>,
    query_slots: Arc<Semaphore>,
    quota: Quota,
    bank: Bank,
    epochs: Epochs,
    resolver: Resolver,
}

impl Mine {
    pub(crate) fn start(
        bank: &Bank,
        settings: &MineSettings,
        sync_digest: &SyncDigest,
        epochs: Epochs,
        resolver: Resolver,
    ) -> Self {
        let quota = Quota::new(bank.clone(), settings.mine_max_bytes);
        let updates = bank.start_group_commit(MineWriter { quota: quota.clone() });
        tokio::spawn(bank.clone().run_purge(sync_digest.clone()));
        let query_slots = Arc::new(Semaphore::new(MAX_QUERIES));
        Self { updates, query_slots, quota, bank: bank.clone(), epochs, resolver }
    }

    pub(crate) fn problem(&self) -> Option<String> {
        self.quota.problem()
    }

    pub(crate) fn update(
        &self,
        minion: &MinionId,
        epoch: Epoch,
        mine: MineUpdate,
        responder: Responder,
    ) {
        // The receiver lives as long as the process.
        let _ = self.updates.send(PendingUpdate { group: group(minion), epoch, mine, responder });
    }

    /// Reads one page of the entries that have no `allow_tgt`, of the minions that `resolver`
    /// shows.
    pub(crate) async fn read_unrestricted(
        &self,
        query: MineQuery,
        resolver: &Resolver,
    ) -> Result<MinePage> {
        let _permit = self.query_slots.acquire().await;
        query::page(None, query, Self { resolver: resolver.clone(), ..self.clone() }).await
    }

    pub(crate) fn query(&self, reader: &MinionId, query: MineQuery, responder: Responder) {
        let (query_slots, reader, mine) = (self.query_slots.clone(), reader.clone(), self.clone());
        tokio::spawn(async move {
            let _permit = query_slots.acquire().await;
            responder.finish::<MineQuery>(query::page(Some(reader), query, mine).await);
        });
    }
}
