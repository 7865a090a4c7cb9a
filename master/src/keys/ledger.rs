//! The rules for keys: what a master knows of each id, and how a minion, an operator or a peer
//! changes that.

use brine_wire::peer_link::{Decision, KeyRecord};
use brine_wire::{Epoch, PublicKey};
use serde::{Deserialize, Serialize};

/// The lists of `brine-key`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum KeyState {
    Accepted,
    Denied,
    Pending,
    Rejected,
}

/// Where one key stands under one id.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Standing {
    Accepted(Epoch),
    Pending,
    Rejected,
    Denied,
    /// Deleted, or never shown.
    Unknown,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Action {
    Accept,
    Reject,
    Delete,
}

/// All that is known about one id. Only `decided` is shared with peers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Account {
    pub(super) decided: Option<KeyRecord>,
    pub(super) pending: Option<PublicKey>,
    /// The last other key that claimed the id.
    denied: Option<PublicKey>,
}

impl Account {
    pub(super) fn accepted_epoch(&self) -> Option<Epoch> {
        self.with(Decision::Accepted).map(|record| record.epoch)
    }

    pub(super) fn standing(&self, key: PublicKey) -> Standing {
        match self.holder() {
            None => Standing::Unknown,
            Some((KeyState::Rejected, _)) => Standing::Rejected,
            Some((_, holder)) if holder != key => Standing::Denied,
            Some(_) => self.accepted_epoch().map_or(Standing::Pending, Standing::Accepted),
        }
    }

    pub(super) fn listed(&self) -> impl Iterator<Item = (KeyState, PublicKey)> + use<> {
        self.holder().into_iter().chain(self.denied.map(|key| (KeyState::Denied, key)))
    }

    /// A minion has proved that it holds `key`, and claims the id.
    pub(super) fn present(&mut self, key: PublicKey, auto_accept: bool) {
        match self.standing(key) {
            Standing::Unknown | Standing::Pending if auto_accept => {
                self.decide(key, Decision::Accepted)
            }
            Standing::Unknown => {
                self.pending = Some(key);
                self.denied.take_if(|denied| *denied == key);
            }
            Standing::Denied => self.denied = Some(key),
            Standing::Accepted(_) | Standing::Pending | Standing::Rejected => {}
        }
    }

    /// Carries out an operator's action, if the key is still where the operator saw it.
    pub(super) fn act(&mut self, action: Action, state: KeyState, key: PublicKey) -> bool {
        if !self.listed().any(|listed| listed == (state, key)) {
            return false;
        }
        match (action, state) {
            (Action::Accept, KeyState::Accepted) | (Action::Reject, KeyState::Rejected) => {
                return false;
            }
            (Action::Accept, _) => self.decide(key, Decision::Accepted),
            // Turning an impostor away must not put out the id's true owner.
            (Action::Reject, KeyState::Denied) if self.holder().is_some() => self.denied = None,
            (Action::Reject, KeyState::Pending | KeyState::Denied) => {
                self.decide(key, Decision::Rejected)
            }
            (Action::Reject, KeyState::Accepted) => self.withdraw(Decision::Rejected),
            (Action::Delete, KeyState::Accepted | KeyState::Rejected) => {
                self.withdraw(Decision::Deleted)
            }
            (Action::Delete, KeyState::Pending) => self.pending = None,
            (Action::Delete, KeyState::Denied) => self.denied = None,
        }
        true
    }

    /// Takes a peer's record if it is the higher.
    pub(super) fn merge(&mut self, record: KeyRecord) {
        if Some(record) > self.decided {
            self.adopt(record);
        }
    }

    /// The key that has the id, or is waiting for it.
    fn holder(&self) -> Option<(KeyState, PublicKey)> {
        let accepted = self.with(Decision::Accepted).map(|record| (KeyState::Accepted, record.key));
        let rejected = self.with(Decision::Rejected).map(|record| (KeyState::Rejected, record.key));
        accepted.or(rejected).or(self.pending.map(|key| (KeyState::Pending, key)))
    }

    fn with(&self, decision: Decision) -> Option<KeyRecord> {
        self.decided.filter(|record| record.decision == decision)
    }

    /// Starts a new epoch: a count in the upper bits, and the start of the key in the lower. Two
    /// masters that accept the same key at once thus agree, and two that accept different keys
    /// never share an epoch.
    fn decide(&mut self, key: PublicKey, decision: Decision) {
        let count = self.decided.map_or(0, |record| record.epoch.0 >> 40) + 1;
        let mark = key.0[..5].iter().fold(0, |mark, &byte| mark << 8 | u64::from(byte));
        self.adopt(KeyRecord { epoch: Epoch(count << 40 | mark), decision, key });
    }

    fn withdraw(&mut self, decision: Decision) {
        self.decided = self.decided.map(|record| KeyRecord { decision, ..record });
    }

    fn adopt(&mut self, record: KeyRecord) {
        self.decided = Some(record);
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

    fn accepted(key: PublicKey) -> Account {
        let mut account = Account::default();
        account.present(key, true);
        account
    }

    #[test]
    fn another_key_under_a_taken_id_is_denied_even_with_auto_accept() {
        let mut account = accepted(OWNER);
        account.present(IMPOSTOR, true);
        let listed: Vec<_> = account.listed().collect();
        assert_eq!(listed, [(KeyState::Accepted, OWNER), (KeyState::Denied, IMPOSTOR)]);
        assert!(account.act(Action::Reject, KeyState::Denied, IMPOSTOR));
        assert_eq!(account, accepted(OWNER));
    }

    #[test]
    fn an_action_applies_only_to_the_key_that_the_operator_saw() {
        let mut account = Account::default();
        account.present(IMPOSTOR, false);
        assert!(!account.act(Action::Accept, KeyState::Pending, OWNER));
        assert_eq!(account.standing(IMPOSTOR), Standing::Pending);
    }

    #[test]
    fn each_acceptance_starts_a_higher_epoch() {
        let mut account = accepted(IMPOSTOR);
        let first = account.accepted_epoch();
        assert!(account.act(Action::Delete, KeyState::Accepted, IMPOSTOR));
        assert_eq!(account.standing(IMPOSTOR), Standing::Unknown);
        account.present(OWNER, true);
        assert!(account.accepted_epoch() > first);
    }

    #[test]
    fn a_master_that_was_away_does_not_bring_a_deleted_key_back() {
        let (mut here, mut away) = (accepted(OWNER), accepted(OWNER));
        here.act(Action::Delete, KeyState::Accepted, OWNER);
        here.merge(away.decided.unwrap());
        away.merge(here.decided.unwrap());
        assert_eq!([here.standing(OWNER), away.standing(OWNER)], [Standing::Unknown; 2]);
    }

    #[test]
    fn a_key_that_a_peer_accepted_is_no_longer_pending() {
        let mut account = Account::default();
        account.present(OWNER, false);
        account.merge(accepted(OWNER).decided.unwrap());
        assert_eq!(account, accepted(OWNER));
    }
}
