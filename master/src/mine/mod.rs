//! The mine: what each minion has left for others to read.

mod query;
mod store;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use brine_common::service::blocking;
use brine_common::transport::Responder;
use brine_wire::mine::{MineQuery, MineReply, MineUpdate};
use brine_wire::{Epoch, MinionId};
use store::{Row, Store};
use tokio::sync::Semaphore;

use crate::service::Master;
use crate::worker::Worker;

/// How many queries are answered at a time. The others wait, and count against their connections.
const QUERIES: usize = 4;

type Offer = (MinionId, Row, Responder);

#[derive(Clone)]
pub(crate) struct Mine {
    writer: Worker<Offer>,
    store: Arc<Store>,
    turns: Arc<Semaphore>,
}

impl Mine {
    pub(crate) fn open(data: &Path) -> Result<Self> {
        let store = Arc::new(Store::open(data)?);
        let written = store.clone();
        let writer =
            Worker::spawn("mine", Duration::from_secs(3600), move |group| write(&written, group))?;
        Ok(Self { writer, store, turns: Arc::new(Semaphore::new(QUERIES)) })
    }

    pub(crate) fn update(
        &self,
        minion: &MinionId,
        epoch: Epoch,
        mine: MineUpdate,
        responder: Responder,
    ) {
        self.writer.tell((minion.clone(), Row { epoch, mine }, responder));
    }

    pub(crate) fn query(
        &self,
        reader: &MinionId,
        query: MineQuery,
        master: &Master,
        responder: Responder,
    ) {
        let (Self { store, turns, .. }, reader, master) =
            (self.clone(), reader.clone(), master.clone());
        tokio::spawn(async move {
            let _turn = turns.acquire().await;
            let page = blocking(move || query::page(&reader, &query, &store, &master)).await;
            responder.finish::<MineQuery>(page);
        });
    }
}

/// Stores a group of offers with one sync, and only then answers them.
fn write(store: &Store, group: Vec<Offer>) {
    let (mut rows, mut replies) = (BTreeMap::new(), Vec::new());
    for (minion, row, responder) in group {
        let held = rows.get(&minion).cloned().map_or_else(|| store.get(&minion), |r| Ok(Some(r)));
        match held.and_then(|held| judge(&row, held.as_ref())) {
            Ok(Some(reply)) => replies.push((reply, responder)),
            Ok(None) => {
                rows.insert(minion, row);
                replies.push((MineReply::Stored, responder));
            }
            Err(error) => responder.fail(error),
        }
    }
    let written = if rows.is_empty() { Ok(()) } else { store.put(&rows) };
    if let Err(error) = &written {
        tracing::warn!("cannot store the mine: {error:#}");
    }
    for (reply, responder) in replies {
        responder.finish::<MineUpdate>(written.as_ref().map(|()| reply));
    }
}

/// The reply to an offer that changes nothing, or `None` if it replaces the row that is held.
fn judge(offer: &Row, held: Option<&Row>) -> Result<Option<MineReply>> {
    offer.mine.check_size()?;
    Ok(match held {
        // Most minions have no mine, and say so at each sign-on.
        None if offer.mine == MineUpdate::default() => Some(MineReply::Stored),
        Some(held) if held == offer => Some(MineReply::Stored),
        Some(held) if held.epoch > offer.epoch => bail!("this minion's id has a newer key"),
        Some(held)
            if held.epoch == offer.epoch && held.mine.generation >= offer.mine.generation =>
        {
            Some(MineReply::Superseded(held.mine.generation))
        }
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use brine_wire::Generation;
    use brine_wire::mine::MineEntry;

    use super::*;

    fn row(epoch: u64, generation: u64, json: &str) -> Row {
        let entries = [("f".into(), MineEntry { json: json.into(), readers: None })].into();
        Row {
            epoch: Epoch(epoch),
            mine: MineUpdate { generation: Generation(generation), entries },
        }
    }

    #[test]
    fn only_a_higher_epoch_or_generation_replaces_a_row() {
        let judge = |offer| judge(&offer, Some(&row(2, 5, "1"))).map_err(|why| why.to_string());
        let superseded = Ok(Some(MineReply::Superseded(Generation(5))));
        assert_eq!(judge(row(2, 6, "2")), Ok(None));
        assert_eq!(judge(row(3, 1, "2")), Ok(None));
        assert_eq!(judge(row(2, 5, "1")), Ok(Some(MineReply::Stored)));
        assert_eq!(judge(row(2, 5, "2")), superseded);
        assert_eq!(judge(row(2, 4, "2")), superseded);
        assert!(judge(row(1, 9, "2")).unwrap_err().contains("newer key"));
        assert!(judge(row(2, 6, &"1".repeat(4 << 20))).unwrap_err().contains("4 MiB"));
    }
}
