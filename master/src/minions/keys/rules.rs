//! The state of one minion id's keys, and the rules by which minions, operators and peers change
//! it.

use brine_wire::peer::messages::{Decision, KeyRecord};
use brine_wire::{Epoch, PublicKey};
use serde::{Deserialize, Serialize};

/// The lists that `brine-key` shows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum KeyState {
    Accepted,
    Denied,
    Pending,
    Rejected,
}

/// The status of one key for one minion id.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeyStatus {
    Accepted(Epoch),
    Pending,
    Rejected,
    Denied,
    /// Deleted, or never presented.
    Unknown,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Action {
    Accept,
    Reject,
    Delete,
}

/// The states that an accept or a reject selects in addition to pending: Salt's `include_*`
/// options.
#[derive(Debug, Clone, Copy)]
pub(crate) struct IncludedStates {
    pub(crate) accepted: bool,
    pub(crate) rejected: bool,
    pub(crate) denied: bool,
}

impl Action {
    /// Its name in access rules and in the audit log.
    pub(crate) fn function(self) -> &'static str {
        match self {
            Self::Accept => "key.accept",
            Self::Reject => "key.reject",
            Self::Delete => "key.delete",
        }
    }

    /// Whether this action selects a key that is in `state`.
    pub(crate) fn selects(self, state: KeyState, included: IncludedStates) -> bool {
        match (self, state) {
            (Self::Delete, _) | (_, KeyState::Pending) => true,
            (_, KeyState::Denied) => included.denied,
            (Self::Accept, KeyState::Rejected) => included.rejected,
            (Self::Reject, KeyState::Accepted) => included.accepted,
            (Self::Accept, KeyState::Accepted) | (Self::Reject, KeyState::Rejected) => false,
        }
    }
}

/// The change that an operator's action results in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum KeyChange {
    /// Starts a new epoch. In a cluster it must be committed through Raft first.
    NewEpoch { expected: Option<KeyRecord>, record: KeyRecord },
    /// Rejects or deletes a key within its epoch. The new record outranks the old one, so it needs
    /// no consensus.
    Revoke(KeyRecord),
    /// Forgets a pending or denied key.
    Dismiss,
}

/// The keys of one minion id. Only `record`, the latest accept, reject or delete, is replicated to
/// peers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct KeyEntry {
    #[serde(rename = "decided")]
    pub(super) record: Option<KeyRecord>,
    pub(super) pending: Option<PublicKey>,
    /// The last other key that claimed the id.
    pub(super) denied: Option<PublicKey>,
}

impl KeyEntry {
    pub(super) fn accepted_epoch(&self) -> Option<Epoch> {
        self.record_if(Decision::Accepted).map(|record| record.epoch)
    }

    pub(super) fn accepted_key(&self) -> Option<PublicKey> {
        self.record_if(Decision::Accepted).map(|record| record.key)
    }

    pub(super) fn status(&self, key: PublicKey) -> KeyStatus {
        match self.holder() {
            None => KeyStatus::Unknown,
            Some((KeyState::Rejected, _)) => KeyStatus::Rejected,
            Some((_, holder)) if holder != key => KeyStatus::Denied,
            Some(_) => self.accepted_epoch().map_or(KeyStatus::Pending, KeyStatus::Accepted),
        }
    }

    pub(super) fn listed(&self) -> impl Iterator<Item = (KeyState, PublicKey)> + use<> {
        self.holder().into_iter().chain(self.denied.map(|key| (KeyState::Denied, key)))
    }

    /// Handles a minion that has proved that it holds `key` and claims this id.
    pub(super) fn present(&mut self, key: PublicKey, auto_accept: bool) {
        match self.status(key) {
            KeyStatus::Unknown | KeyStatus::Pending if auto_accept => {
                self.adopt(self.next_record(key, Decision::Accepted))
            }
            KeyStatus::Unknown => {
                self.pending = Some(key);
                self.denied.take_if(|denied| *denied == key);
            }
            KeyStatus::Denied => self.denied = Some(key),
            KeyStatus::Accepted(_) | KeyStatus::Pending | KeyStatus::Rejected => {}
        }
    }

    /// Adds a key that is pending or denied on a peer. A key that is pending here takes precedence.
    pub(super) fn add_remote(&mut self, state: KeyState, key: PublicKey) {
        match state {
            KeyState::Pending => self.present(key, false),
            KeyState::Denied if self.holder().is_none_or(|(_, holder)| holder != key) => {
                self.denied = Some(key);
            }
            _ => {}
        }
    }

    /// Works out the change for an operator's action. `None` if the key is no longer in `state`, or
    /// there is nothing to do.
    pub(super) fn plan_change(
        mut self,
        action: Action,
        state: KeyState,
        key: PublicKey,
    ) -> Option<KeyChange> {
        self.add_remote(state, key);
        self.listed().find(|&listed| listed == (state, key))?;
        let decide = |decision| KeyChange::NewEpoch {
            expected: self.record,
            record: self.next_record(key, decision),
        };
        let revoke = |decision| Some(KeyChange::Revoke(KeyRecord { decision, ..self.record? }));
        match (action, state) {
            (Action::Accept, KeyState::Accepted) | (Action::Reject, KeyState::Rejected) => None,
            (Action::Accept, _) => Some(decide(Decision::Accepted)),
            // Rejecting an impostor must not lock out the id's real owner.
            (Action::Reject, KeyState::Denied) if self.holder().is_some() => {
                Some(KeyChange::Dismiss)
            }
            (Action::Reject, KeyState::Pending | KeyState::Denied) => {
                Some(decide(Decision::Rejected))
            }
            (Action::Reject, KeyState::Accepted) => revoke(Decision::Rejected),
            (Action::Delete, KeyState::Accepted | KeyState::Rejected) => revoke(Decision::Deleted),
            (Action::Delete, KeyState::Pending | KeyState::Denied) => Some(KeyChange::Dismiss),
        }
    }

    pub(super) fn dismiss(&mut self, key: PublicKey) {
        self.pending.take_if(|pending| *pending == key);
        self.denied.take_if(|denied| *denied == key);
    }

    /// Adopts the record if it is higher than the current one.
    pub(super) fn merge(&mut self, record: KeyRecord) {
        if Some(record) > self.record {
            self.adopt(record);
        }
    }

    /// The key that is accepted, rejected or pending for this id.
    fn holder(&self) -> Option<(KeyState, PublicKey)> {
        let accepted =
            self.record_if(Decision::Accepted).map(|record| (KeyState::Accepted, record.key));
        let rejected =
            self.record_if(Decision::Rejected).map(|record| (KeyState::Rejected, record.key));
        accepted.or(rejected).or(self.pending.map(|key| (KeyState::Pending, key)))
    }

    fn record_if(&self, decision: Decision) -> Option<KeyRecord> {
        self.record.filter(|record| record.decision == decision)
    }

    /// Builds the record of a new epoch: a counter in the upper bits, and the key's first five
    /// bytes in the lower. Two masters that accept the same key concurrently thus agree, and two
    /// that accept different keys get different epochs.
    fn next_record(&self, key: PublicKey, decision: Decision) -> KeyRecord {
        let count = self.record.map_or(0, |record| record.epoch.0 >> 40) + 1;
        let prefix = key.0[..5].iter().fold(0, |prefix, &byte| prefix << 8 | u64::from(byte));
        KeyRecord { epoch: Epoch(count << 40 | prefix), decision, key, requested_at: 0 }
    }

    fn adopt(&mut self, record: KeyRecord) {
        self.record = Some(record);
        self.pending.take_if(|pending| *pending == record.key);
        if record.decision != Decision::Deleted {
            let others = [self.pending.take(), self.denied];
            self.denied = others.into_iter().flatten().find(|&other| other != record.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWNER: PublicKey = PublicKey([1; 32]);
    const IMPOSTOR: PublicKey = PublicKey([2; 32]);

    impl KeyEntry {
        fn act(&mut self, action: Action, state: KeyState, key: PublicKey) -> bool {
            match self.plan_change(action, state, key) {
                Some(KeyChange::NewEpoch { record, .. } | KeyChange::Revoke(record)) => {
                    self.merge(record)
                }
                Some(KeyChange::Dismiss) => self.dismiss(key),
                None => return false,
            }
            true
        }
    }

    fn accepted(key: PublicKey) -> KeyEntry {
        let mut entry = KeyEntry::default();
        entry.present(key, true);
        entry
    }

    #[test]
    fn another_key_under_a_taken_id_is_denied_even_with_auto_accept() {
        let mut entry = accepted(OWNER);
        entry.present(IMPOSTOR, true);
        let listed: Vec<_> = entry.listed().collect();
        assert_eq!(listed, [(KeyState::Accepted, OWNER), (KeyState::Denied, IMPOSTOR)]);
        assert!(entry.act(Action::Reject, KeyState::Denied, IMPOSTOR));
        assert_eq!(entry, accepted(OWNER));
    }

    #[test]
    fn an_action_applies_only_to_the_key_that_the_operator_saw() {
        let mut entry = KeyEntry::default();
        entry.present(IMPOSTOR, false);
        assert!(!entry.act(Action::Accept, KeyState::Pending, OWNER));
        assert_eq!(entry.status(IMPOSTOR), KeyStatus::Pending);
    }

    #[test]
    fn each_acceptance_starts_a_higher_epoch() {
        let mut entry = accepted(IMPOSTOR);
        let first = entry.accepted_epoch();
        assert!(entry.act(Action::Delete, KeyState::Accepted, IMPOSTOR));
        assert_eq!(entry.status(IMPOSTOR), KeyStatus::Unknown);
        entry.present(OWNER, true);
        assert!(entry.accepted_epoch() > first);
    }

    #[test]
    fn a_master_that_was_offline_does_not_bring_a_deleted_key_back() {
        let (mut here, mut offline) = (accepted(OWNER), accepted(OWNER));
        here.act(Action::Delete, KeyState::Accepted, OWNER);
        here.merge(offline.record.unwrap());
        offline.merge(here.record.unwrap());
        assert_eq!([here.status(OWNER), offline.status(OWNER)], [KeyStatus::Unknown; 2]);
    }

    #[test]
    fn a_key_that_was_accepted_and_deleted_elsewhere_meanwhile_is_no_longer_pending() {
        let (mut offline, mut elsewhere) = (KeyEntry::default(), accepted(OWNER));
        offline.present(OWNER, false);
        elsewhere.act(Action::Delete, KeyState::Accepted, OWNER);
        offline.merge(elsewhere.record.unwrap());
        assert_eq!(offline.listed().count(), 0);
    }

    #[test]
    fn a_key_that_a_peer_accepted_is_no_longer_pending() {
        let mut entry = KeyEntry::default();
        entry.present(OWNER, false);
        entry.merge(accepted(OWNER).record.unwrap());
        assert_eq!(entry, accepted(OWNER));
    }
}
