//! How far the members' copies of a bank agree, for `cluster.status`.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use brine_wire::StoreId;
use brine_wire::banks::{Sum, Sums};

use super::Bank;
use super::placement::{Placement, SLOTS};
use super::replica::Replica;

/// What this master holds of a bank.
pub(crate) struct Tally {
    pub(crate) sums: Sums,
    pub(crate) rows: u64,
    placement: Arc<Placement>,
    replica: Arc<Replica>,
}

impl Bank {
    pub(crate) async fn tally(&self) -> Result<Tally> {
        let count = |it: &Replica| it.store.read(|it| Ok((it.sums()?, it.row_count()?)));
        let (sums, rows) = self.work(count).await?;
        Ok(Tally { sums, rows, placement: self.replica.placement(), replica: self.replica.clone() })
    }
}

impl Tally {
    /// Of the whole bank: of the slots that this master owns, and of each other slot as the first
    /// of its owners among the `peers` has it. It is the same on all members when all owners agree.
    /// `None` if a slot has no owner among them.
    pub(crate) fn digest(&self, peers: &BTreeMap<StoreId, &Sums>) -> Option<Sum> {
        let mut digest = Sum::ZERO;
        for slot in SLOTS {
            let sums = match self.placement.owns(slot) || self.placement.others().next().is_none() {
                true => &self.sums,
                false => self.placement.owners(slot).iter().find_map(|owner| peers.get(owner))?,
            };
            digest ^= sums.get(&slot).copied().unwrap_or_default();
        }
        Some(digest)
    }

    /// In how many of the peer's slots this master holds something that the peer may lack.
    pub(crate) fn lag(&self, peer: StoreId, theirs: Option<&Sums>) -> usize {
        let lags = self.sums.iter().filter(|&(&slot, sum)| {
            self.placement.owners(slot).contains(&peer)
                && theirs.and_then(|theirs| theirs.get(&slot)) != Some(sum)
                && !self.replica.is_settled(peer, slot, *sum)
        });
        lags.count()
    }
}
