//! Measures how far the members' replicas of a bank agree, for `cluster.status`.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use brine_wire::StoreId;
use brine_wire::peer::banks::{Checksum, Checksums};

use super::Bank;
use super::placement::{Placement, SLOTS};
use super::replica::Replica;

/// Checksums and row count of the local replica.
pub(crate) struct BankStats {
    pub(crate) checksums: Checksums,
    pub(crate) rows: u64,
    placement: Arc<Placement>,
    replica: Arc<Replica>,
}

impl Bank {
    pub(crate) async fn stats(&self) -> Result<BankStats> {
        let count = |it: &Replica| it.store.read(|it| Ok((it.checksums()?, it.row_count()?)));
        let (checksums, rows) = self.with_replica(count).await?;
        Ok(BankStats {
            checksums,
            rows,
            placement: self.replica.placement(),
            replica: self.replica.clone(),
        })
    }
}

impl BankStats {
    /// A digest of the whole bank. It combines the local checksum of each owned slot with, for
    /// every other slot, that of its first owner in `peers`. All members get the same digest when
    /// all owners agree. `None` if some slot has no owner in `peers`.
    pub(crate) fn digest(&self, peers: &BTreeMap<StoreId, &Checksums>) -> Option<Checksum> {
        let mut digest = Checksum::ZERO;
        for slot in SLOTS {
            let checksums = match self.placement.owns(slot)
                || self.placement.others().next().is_none()
            {
                true => &self.checksums,
                false => self.placement.owners(slot).iter().find_map(|owner| peers.get(owner))?,
            };
            digest ^= checksums.get(&slot).copied().unwrap_or_default();
        }
        Some(digest)
    }

    /// Counts the peer's slots in which this master has data that the peer may be missing.
    pub(crate) fn lag(&self, peer: StoreId, remote: Option<&Checksums>) -> usize {
        let lags = self.checksums.iter().filter(|&(&slot, checksum)| {
            self.placement.owners(slot).contains(&peer)
                && remote.and_then(|remote| remote.get(&slot)) != Some(checksum)
                && !self.replica.is_synced(peer, slot, *checksum)
        });
        lags.count()
    }
}
