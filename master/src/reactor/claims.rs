//! Which master runs a reaction that is no job. This is part of the facts that consensus keeps: a
//! key for each such reaction, and neither its arguments nor its return.

use std::collections::{BTreeMap, BTreeSet};

use brine_wire::reactions::ReactionKey;
use brine_wire::{InstanceId, MemberId, StoreId};
use serde::{Deserialize, Serialize};

/// How many keys are kept. Those of the oldest events make room.
const KEYS: usize = 100_000;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Claims {
    pub(crate) keys: BTreeSet<ReactionKey>,
    pub(crate) head: Head,
}

/// The part that is small enough to store whole.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Head {
    /// The highest key that has made room. None up to it can be claimed.
    horizon: Option<ReactionKey>,
    /// Those that are running, or whose loss is not yet reported.
    pub(super) open: BTreeMap<ReactionKey, Claim>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub(super) member: MemberId,
    pub(super) store: StoreId,
    pub(super) instance: InstanceId,
    /// For the report of its loss: the rule's file, the function, and the event's id.
    pub(super) file: String,
    pub(super) function: String,
    pub(super) event: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum ClaimDecree {
    /// Each holds if it is the first for its key.
    Claim(Vec<(ReactionKey, Claim)>),
    Settle(ReactionKey),
}

impl Claims {
    /// Returns the keys that were added or removed.
    pub(crate) fn apply(&mut self, decree: ClaimDecree) -> Vec<ReactionKey> {
        let mut changed = Vec::new();
        match decree {
            ClaimDecree::Settle(key) => drop(self.head.open.remove(&key)),
            ClaimDecree::Claim(claims) => {
                for (key, claim) in claims {
                    if !self.is_forgotten(key) && self.keys.insert(key) {
                        self.head.open.insert(key, claim);
                        changed.push(key);
                    }
                }
            }
        }
        while self.keys.len() > KEYS {
            self.head.horizon = self.keys.pop_first();
            changed.extend(self.head.horizon);
        }
        changed
    }

    /// Nobody can tell any more whether it has run.
    pub(super) fn is_forgotten(&self, key: ReactionKey) -> bool {
        Some(key) <= self.head.horizon
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_key_is_given_to_its_first_claimant_and_never_again_even_when_it_has_made_room() {
        let key = |n: usize| ReactionKey::first_at(Duration::from_secs(n as u64));
        let claim = |n, by: u8| {
            let (file, function, event) = Default::default();
            let (store, instance) = (StoreId([by; 16]), InstanceId([by; 16]));
            let claim =
                Claim { member: "m".parse().unwrap(), store, instance, file, function, event };
            ClaimDecree::Claim(vec![(key(n), claim)])
        };
        let mut claims = Claims::default();
        claims.apply(claim(0, 1));
        claims.apply(claim(0, 2));
        assert_eq!(claims.head.open[&key(0)].store, StoreId([1; 16]));
        for n in 0..=KEYS {
            claims.apply(claim(n, 2));
            claims.apply(ClaimDecree::Settle(key(n)));
        }
        assert_eq!(claims.keys.len(), KEYS);
        assert!(claims.apply(claim(0, 2)).is_empty() && claims.apply(claim(1, 2)).is_empty());
        assert!(claims.head.open.is_empty() && claims.is_forgotten(key(0)));
    }
}
