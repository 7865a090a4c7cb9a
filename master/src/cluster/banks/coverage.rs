//! Checks which slots the reachable members hold completely, before and after a member is removed.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use brine_wire::StoreId;
use brine_wire::peer::banks::{BankQuery, ReadBank, Slot};

use super::placement::{Placement, SLOTS};
use super::{Bank, Banks};
use crate::cluster::membership::{Peer, Route, View};

impl Banks {
    /// Describes the data that may exist only on `leaving`, an unreachable member.
    pub(crate) async fn possible_losses(&self, leaving: StoreId) -> Result<Vec<String>> {
        let mut possible_losses = Vec::new();
        for bank in self.all() {
            let (name, placement) = (bank.name, bank.replica.placement());
            if bank.route == Route::None {
                possible_losses.push(format!("all that it has written to the bank {name}"));
                continue;
            }
            let covered = bank.covered(&placement).await?;
            let is_lost = |slot: &Slot| {
                placement.owners(*slot).contains(&leaving)
                    && !covered.values().any(|slots| slots.contains(slot))
            };
            let lost = SLOTS.filter(is_lost).count();
            let all = SLOTS.len();
            possible_losses
                .extend((lost > 0).then(|| format!("{lost} of {all} slots of the bank {name}")));
        }
        Ok(possible_losses)
    }

    /// Counts the slots that a reachable owner could copy but has not copied yet.
    pub(crate) async fn uncopied_slots(&self) -> Result<usize> {
        let mut uncopied = 0;
        for bank in self.all().filter(|bank| bank.route != Route::None) {
            let placement = bank.replica.placement();
            let (id, reachable) = bank.cluster.with_view(|view| bank.topology(view));
            let covered = bank.covered(&placement).await?;
            if id != placement.id || !reachable.iter().all(|store| covered.contains_key(store)) {
                uncopied += SLOTS.len();
                continue;
            }
            let all_reachable = reachable.len() == bank.cluster.with_view(View::others).len();
            let is_uncopied = |slot: &Slot| {
                let mut owners = placement.owners(*slot).iter().filter_map(|it| covered.get(it));
                let has_source = all_reachable || covered.values().any(|it| it.contains(slot));
                has_source && owners.any(|slots| !slots.contains(slot))
            };
            uncopied += SLOTS.filter(is_uncopied).count();
        }
        Ok(uncopied)
    }
}

impl Bank {
    /// Returns the covered slots of this master and of each peer that answers with the same
    /// placement.
    async fn covered(&self, placement: &Placement) -> Result<BTreeMap<StoreId, BTreeSet<Slot>>> {
        let query = BankQuery::Rows(BTreeSet::new());
        let request = ReadBank { bank: self.name, placement: placement.id, query };
        let ask =
            async |peer: Peer| Ok((peer.store, peer.sender.call(request.clone()).await?.covered));
        let (remote, _) = self.cluster.broadcast(ask).await;
        let local = self.with_replica(|replica| replica.store.read(|it| it.covered())).await?;
        Ok(remote.into_iter().chain([(placement.local, local)]).collect())
    }
}
