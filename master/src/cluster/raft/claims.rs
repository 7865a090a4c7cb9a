//! Records which master runs each runner or wheel reaction, and which takes over a batch or a run.
//! This is part of the Raft state machine. It stores a key for each, but no arguments or return.

use std::collections::{BTreeMap, BTreeSet};

use brine_wire::minion::reactions::ReactionKey;
use brine_wire::{InstanceId, MemberId, StoreId};
use serde::{Deserialize, Serialize};

/// Beyond this, the keys of the oldest events are evicted.
const MAX_KEYS: usize = 100_000;

/// The `function` of a claim to a term of [`ownership`](crate::cluster::ownership).
pub(crate) const TAKEOVER: &str = "takeover";

/// The `function` of a claim that lists the units which a rollout has out of service. Its `event` is
/// the run's jid and the step, and its `file` has the units.
pub(crate) const HOLD: &str = "rollout";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Claims {
    pub(crate) keys: BTreeSet<ReactionKey>,
    pub(crate) head: ClaimsHead,
}

/// The part of [`Claims`] that is small enough to store as one value.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct ClaimsHead {
    /// The highest evicted key. No key up to it can be claimed.
    horizon: Option<ReactionKey>,
    /// The reactions that are running, or were lost and not yet reported.
    pub(crate) open: BTreeMap<ReactionKey, Claim>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub(crate) member: MemberId,
    pub(crate) store: StoreId,
    pub(crate) instance: InstanceId,
    /// The rule's file. This, the function and the event id are used to report a lost reaction.
    pub(crate) file: String,
    pub(crate) function: String,
    pub(crate) event: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum ClaimCommand {
    /// Claims keys. Only the first claim of a key succeeds.
    Claim(Vec<(ReactionKey, Claim)>),
    #[serde(rename = "Settle")]
    Finish(ReactionKey),
}

impl Claims {
    /// Applies a command, and returns the keys that were added or removed.
    pub(crate) fn apply(&mut self, command: ClaimCommand) -> Vec<ReactionKey> {
        let mut changed = Vec::new();
        match command {
            ClaimCommand::Finish(key) => drop(self.head.open.remove(&key)),
            ClaimCommand::Claim(claims) => {
                for (key, claim) in claims {
                    if !self.is_forgotten(key) && self.keys.insert(key) {
                        self.head.open.insert(key, claim);
                        changed.push(key);
                    }
                }
            }
        }
        while self.keys.len() > MAX_KEYS {
            self.head.horizon = self.keys.pop_first();
            changed.extend(self.head.horizon);
        }
        changed
    }

    /// Whether the key is older than the retained keys, so that it is unknown whether the reaction
    /// has run.
    pub(crate) fn is_forgotten(&self, key: ReactionKey) -> bool {
        Some(key) <= self.head.horizon
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_key_goes_to_its_first_claimant_and_never_again_even_after_eviction() {
        let key = |n: usize| ReactionKey::first_at(Duration::from_secs(n as u64));
        let claim = |n, by: u8| {
            let (file, function, event) = Default::default();
            let (store, instance) = (StoreId([by; 16]), InstanceId([by; 16]));
            let claim =
                Claim { member: "m".parse().unwrap(), store, instance, file, function, event };
            ClaimCommand::Claim(vec![(key(n), claim)])
        };
        let mut claims = Claims::default();
        claims.apply(claim(0, 1));
        claims.apply(claim(0, 2));
        assert_eq!(claims.head.open[&key(0)].store, StoreId([1; 16]));
        for n in 0..=MAX_KEYS {
            claims.apply(claim(n, 2));
            claims.apply(ClaimCommand::Finish(key(n)));
        }
        assert_eq!(claims.keys.len(), MAX_KEYS);
        assert!(claims.apply(claim(0, 2)).is_empty() && claims.apply(claim(1, 2)).is_empty());
        assert!(claims.head.open.is_empty() && claims.is_forgotten(key(0)));
    }
}
