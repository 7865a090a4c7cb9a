//! Buffers pillars that are too large for one message while their minions read them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result};
use brine_runtime::locked::Locked;
use brine_wire::MinionId;
use brine_wire::minion::pillar::{PIECE_BYTES, PillarPiece, ReadPillar};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep_until};

/// Maximum bytes buffered. Further large pillars wait for space.
const MAX_BUFFERED_BYTES: usize = 256 << 20;

/// Maximum transfers per minion: one for its daemon and one for a local call. The oldest is
/// evicted.
const MAX_PER_MINION: usize = 2;

/// How long an unread transfer is kept.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(super) struct Transfers {
    capacity: Arc<Semaphore>,
    active: Arc<Mutex<BTreeMap<(MinionId, u64), Transfer>>>,
}

struct Transfer {
    json: String,
    expires: Instant,
    _permit: OwnedSemaphorePermit,
}

impl Default for Transfers {
    fn default() -> Self {
        Self { capacity: Arc::new(Semaphore::new(MAX_BUFFERED_BYTES)), active: Arc::default() }
    }
}

impl Transfers {
    /// Starts a transfer and returns its first piece.
    pub(super) async fn begin(&self, minion: &MinionId, json: String) -> Result<PillarPiece> {
        if json.len() <= PIECE_BYTES {
            return Ok(PillarPiece {
                json: json.into_bytes().into(),
                next: None,
                secrets: Vec::new(),
            });
        }
        self.evict_oldest(minion);
        let permit = self.capacity.clone().acquire_many_owned(json.len().try_into()?).await?;
        let key = (minion.clone(), u64::from_le_bytes(brine_wire::random()));
        let first = ReadPillar { ticket: key.1, offset: 0 };
        self.active().insert(
            key.clone(),
            Transfer { json, expires: Instant::now() + IDLE_TIMEOUT, _permit: permit },
        );
        tokio::spawn(self.clone().expire(key));
        self.piece(minion, first)
    }

    pub(super) fn piece(
        &self,
        minion: &MinionId,
        ReadPillar { ticket, offset }: ReadPillar,
    ) -> Result<PillarPiece> {
        let (mut all, key) = (self.active(), (minion.clone(), ticket));
        let transfer =
            all.get_mut(&key).context("the master no longer keeps that pillar; try again")?;
        let rest = transfer
            .json
            .as_bytes()
            .get(usize::try_from(offset)?..)
            .context("the offset is past the end of the pillar")?;
        let json = rest[..rest.len().min(PIECE_BYTES)].to_vec();
        let next = (json.len() < rest.len())
            .then_some(ReadPillar { ticket, offset: offset + json.len() as u64 });
        transfer.expires = Instant::now() + IDLE_TIMEOUT;
        if next.is_none() {
            all.remove(&key);
        }
        Ok(PillarPiece { json: json.into(), next, secrets: Vec::new() })
    }

    fn evict_oldest(&self, minion: &MinionId) {
        let mut all = self.active();
        let of_minion = all.range((minion.clone(), 0)..=(minion.clone(), u64::MAX));
        let mut of_minion =
            Vec::from_iter(of_minion.map(|(key, transfer)| (transfer.expires, key.clone())));
        of_minion.sort();
        of_minion.iter().rev().skip(MAX_PER_MINION - 1).for_each(|(_, key)| drop(all.remove(key)));
    }

    async fn expire(self, key: (MinionId, u64)) {
        let expires = || self.active().get(&key).map(|transfer| transfer.expires);
        while let Some(time) = expires().filter(|&time| time > Instant::now()) {
            sleep_until(time).await;
        }
        self.active().remove(&key);
    }

    fn active(&self) -> MutexGuard<'_, BTreeMap<(MinionId, u64), Transfer>> {
        self.active.locked()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_ticket_serves_only_its_own_minion_and_a_minion_holds_few() {
        let (transfers, [own, other]) =
            (Transfers::default(), ["a", "b"].map(|id| id.parse().unwrap()));
        let mut tickets = Vec::new();
        for _ in 0..3 {
            let first = transfers.begin(&own, "x".repeat(PIECE_BYTES + 1)).await.unwrap();
            tickets.extend(first.next);
        }
        assert!(transfers.piece(&other, tickets[2]).is_err());
        assert!(transfers.piece(&own, ReadPillar { offset: u64::MAX, ..tickets[2] }).is_err());
        let read = Vec::from_iter(tickets.iter().map(|&next| transfers.piece(&own, next).is_ok()));
        assert_eq!(read, [false, true, true]);
        assert_eq!(transfers.capacity.available_permits(), MAX_BUFFERED_BYTES);
    }
}
