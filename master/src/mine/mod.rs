//! The mine: what each minion has left for others to read.
//!
//! It is a bank, in which each minion is a group of one row. The row's version is the minion's
//! epoch and its mine's generation, so every master settles on the same one.

mod intake;
mod query;

use std::sync::Arc;

use brine_common::transport::Responder;
use brine_wire::mine::{MineQuery, MineUpdate};
use brine_wire::{Epoch, MinionId};
use intake::Offer;
use tokio::sync::{Semaphore, mpsc};

use crate::banks::{Bank, group};
use crate::cluster::Catalog;
use crate::service::Master;

/// How many queries are answered at a time. The others wait, and count against their connections.
const QUERIES: usize = 4;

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
        tokio::spawn(bank.clone().keep_purging(catalog.clone()));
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
