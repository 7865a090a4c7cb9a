//! The mine: what each minion has left for others to read.
//!
//! It is a bank, in which each minion is a group of one row. The row's version is the minion's
//! epoch and its mine's generation, so every master settles on the same one.

mod intake;
mod query;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_common::service::{Complaint, blocking};
use brine_common::transport::Responder;
use brine_wire::banks::{Name, Pick, Version};
use brine_wire::mine::{MineQuery, MineUpdate};
use brine_wire::peer_link::Decision;
use brine_wire::{Epoch, MinionId};
use intake::Offer;
use tokio::sync::{Semaphore, mpsc};

use crate::banks::{Bank, Change};
use crate::cluster::Catalog;
use crate::service::Master;

/// How many queries are answered at a time. The others wait, and count against their connections.
const QUERIES: usize = 4;

const KEY: &[u8] = b"mine";

/// Rows that are void are looked for this soon after a key changes, and this often otherwise.
const AFTER_A_KEY: Duration = Duration::from_secs(1);
const OTHERWISE: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub(crate) struct Mine {
    /// What waits here counts against its connection's bound.
    offers: mpsc::UnboundedSender<Offer>,
    turns: Arc<Semaphore>,
}

impl Mine {
    pub(crate) fn start(bank: &Bank, catalog: &Catalog) -> Self {
        let (offers, waiting) = mpsc::unbounded_channel();
        tokio::spawn(intake::run(bank.clone(), waiting));
        tokio::spawn(keep_purging(bank.clone(), catalog.clone()));
        Self { offers, turns: Arc::new(Semaphore::new(QUERIES)) }
    }

    pub(crate) fn update(
        &self,
        minion: &MinionId,
        epoch: Epoch,
        mine: MineUpdate,
        responder: Responder,
    ) {
        // The receiver lasts as long as the process.
        let _ = self.offers.send(Offer { group: group(minion), epoch, mine, responder });
    }

    pub(crate) fn query(
        &self,
        reader: &MinionId,
        query: MineQuery,
        master: &Master,
        responder: Responder,
    ) {
        let (turns, reader, master) = (self.turns.clone(), reader.clone(), master.clone());
        tokio::spawn(async move {
            let _turn = turns.acquire().await;
            responder.finish::<MineQuery>(query::page(reader, query, master).await);
        });
    }
}

fn group(minion: &MinionId) -> Name {
    Name::from(minion.as_str())
}

fn rows_of(groups: impl IntoIterator<Item = Name>) -> Pick {
    Pick { key: Name::from(KEY), from: Name::new(), among: Some(groups.into_iter().collect()) }
}

/// Readers pass over a void row at once. This frees its space, and tells the other masters.
async fn keep_purging(bank: Bank, catalog: Catalog) {
    let (mut last, mut complaint) = (None::<(u64, Instant)>, Complaint::default());
    loop {
        let revision = catalog.revision().keys;
        if last.is_none_or(|(seen, at)| seen != revision || at.elapsed() > OTHERWISE) {
            let (bank, catalog) = (bank.clone(), catalog.clone());
            match blocking(move || purge(&bank, &catalog)).await {
                Ok(()) => last = Some((revision, Instant::now())),
                Err(error) => complaint.warn(format!("cannot purge the mine: {error:#}")),
            }
        }
        tokio::time::sleep(AFTER_A_KEY).await;
    }
}

/// A row whose epoch is later than its key's record has only overtaken that, and stays.
fn purge(bank: &Bank, catalog: &Catalog) -> Result<()> {
    let changes = bank.read(|snapshot| {
        let mut changes = Vec::new();
        for (minion, record) in catalog.keys() {
            let last_void = match record.decision {
                Decision::Accepted => record.epoch.0.saturating_sub(1),
                Decision::Rejected | Decision::Deleted => record.epoch.0,
            };
            let (group, through) = (group(&minion), Version(last_void, u64::MAX));
            if snapshot.version(&group, KEY)?.is_some_and(|version| version <= through) {
                changes.push(Change::delete(&group, through));
            }
        }
        Ok(changes)
    })?;
    if changes.is_empty() { Ok(()) } else { bank.write(changes).map(drop) }
}
