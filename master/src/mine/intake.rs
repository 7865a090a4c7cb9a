//! Stores minions' mine updates in batches, with one fsync and one query to the peers per batch.

use anyhow::{Result, bail};
use brine_runtime::daemon::blocking;
use brine_transport::Responder;
use brine_wire::minion::mine::{MineReply, MineUpdate};
use brine_wire::peer::banks::{Name, RowStamp, Version};
use brine_wire::{Epoch, Generation, codec};

use super::quota::Quota;
use crate::cluster::banks::{Bank, BatchWriter, Change, Receipt, Stamps};

pub(super) struct PendingUpdate {
    pub(super) group: Name,
    pub(super) epoch: Epoch,
    pub(super) mine: MineUpdate,
    pub(super) responder: Responder,
}

pub(super) struct MineWriter {
    pub(super) quota: Quota,
}

impl BatchWriter for MineWriter {
    type Write = PendingUpdate;
    type Waiter = (MineReply, Responder);

    const FAILURE: &str = "cannot store the mine";

    async fn write(
        &self,
        bank: &Bank,
        updates: Vec<PendingUpdate>,
    ) -> (Result<Option<Receipt>>, Vec<Self::Waiter>) {
        let stored =
            bank.stamps(bank.pick_for(updates.iter().map(|update| update.group.clone()))).await;
        let (bank, quota) = (bank.clone(), self.quota.clone());
        blocking(move || {
            let (changes, replies) = plan_writes(bank.key(), updates, stored, &quota);
            ((!changes.is_empty()).then(|| bank.write(changes)).transpose(), replies)
        })
        .await
    }

    fn reply((reply, responder): Self::Waiter, outcome: Result<(), &anyhow::Error>) {
        responder.finish::<MineUpdate>(outcome.map(|()| reply));
    }
}

/// Returns the writes for a batch of updates, and the replies to send once they are stored.
fn plan_writes(
    key: &[u8],
    updates: Vec<PendingUpdate>,
    mut stored: Result<Stamps>,
    quota: &Quota,
) -> (Vec<Change>, Vec<(MineReply, Responder)>) {
    let (mut changes, mut replies, mut growth) = (Vec::new(), Vec::new(), 0);
    for PendingUpdate { group, epoch, mine, responder } in updates {
        let stored = match &mut stored {
            Ok(stored) => stored,
            Err(error) => {
                responder.fail(error);
                continue;
            }
        };
        let (stamp, value) = row(key, epoch, &mine);
        match check_update(&mine, stamp, stored.get(&group).copied()) {
            Ok(Some(reply)) => replies.push((reply, responder)),
            Ok(None) => {
                if let Err(error) = quota.check(&group, &value, &mut growth) {
                    responder.fail(error);
                    continue;
                }
                changes.push(Change::put_at(&group, key, stamp.0, value));
                stored.insert(group, stamp);
                replies.push((MineReply::Stored, responder));
            }
            Err(error) => responder.fail(error),
        }
    }
    (changes, replies)
}

fn row(key: &[u8], epoch: Epoch, mine: &MineUpdate) -> (RowStamp, Vec<u8>) {
    let value = codec::encode(&mine.entries);
    (RowStamp::new(key, Version(epoch.0, mine.generation.0), &value), value)
}

/// Returns the reply to an update that changes nothing, or `None` if it should replace the stored
/// row.
fn check_update(
    mine: &MineUpdate,
    update: RowStamp,
    stored: Option<RowStamp>,
) -> Result<Option<MineReply>> {
    mine.check_size()?;
    Ok(match stored {
        // Most minions have no mine, and report that at each sign-on.
        None if *mine == MineUpdate::default() => Some(MineReply::Stored),
        Some(stored) if stored == update => Some(MineReply::Stored),
        Some(RowStamp(Version(epoch, _), _)) if epoch > update.0.0 => {
            bail!("this minion's id has a newer key")
        }
        Some(RowStamp(stored, _)) if stored >= update.0 => {
            Some(MineReply::Superseded(Generation(stored.1)))
        }
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use brine_wire::minion::mine::MineEntry;

    use super::*;

    fn update(epoch: u64, generation: u64, json: &str) -> (MineUpdate, RowStamp) {
        let entries = [("f".into(), MineEntry { json: json.into(), readers: None })].into();
        let mine = MineUpdate { generation: Generation(generation), entries };
        let (stamp, _) = row(b"mine", Epoch(epoch), &mine);
        (mine, stamp)
    }

    #[test]
    fn only_a_higher_epoch_or_generation_replaces_a_row() {
        let stored = Some(update(2, 5, "1").1);
        let check_update =
            |(mine, stamp)| check_update(&mine, stamp, stored).map_err(|why| why.to_string());
        let superseded = Ok(Some(MineReply::Superseded(Generation(5))));
        assert_eq!(check_update(update(2, 6, "2")), Ok(None));
        assert_eq!(check_update(update(3, 1, "2")), Ok(None));
        assert_eq!(check_update(update(2, 5, "1")), Ok(Some(MineReply::Stored)));
        assert_eq!(check_update(update(2, 5, "2")), superseded);
        assert_eq!(check_update(update(2, 4, "2")), superseded);
        assert!(check_update(update(1, 9, "2")).unwrap_err().contains("newer key"));
        assert!(check_update(update(2, 6, &"1".repeat(4 << 20))).unwrap_err().contains("4 MiB"));
    }
}
