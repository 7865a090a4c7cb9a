//! Rotation of the key that identifies a master or a cluster to its minions.
//!
//! A master keeps all its past keys. At sign-on a minion lists the keys that it trusts, the master
//! authenticates with one of them, and its hello names the current key. So an old key vouches for
//! the current one, across any number of rotations.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::ids::byte_id;
use crate::{KeyPair, PublicKey, StoreId};

byte_id!(
    /// The hash of a public key: the bytes of its fingerprint.
    KeyDigest,
    32
);

impl PublicKey {
    pub fn digest(&self) -> KeyDigest {
        KeyDigest(blake3::hash(&self.0).into())
    }
}

/// A master's current key. Of two versions with the same `first`, the greater is the later.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct KeyVersion {
    /// The key before any rotation.
    pub first: PublicKey,
    /// How many rotations there have been.
    pub generation: u64,
    pub current: PublicKey,
}

impl KeyVersion {
    pub fn unrotated(key: PublicKey) -> Self {
        Self { first: key, generation: 0, current: key }
    }
}

/// Notifies a connected minion of a rotation. It replies once it has the key on disk.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KeyChange {
    pub version: KeyVersion,
    /// The masters that get the new key. The minion closes its other sessions that use the old one.
    pub members: Vec<StoreId>,
}

/// Asks a peer to announce this key to its minions. The reply lists the minions that have it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AnnounceKey(pub KeyVersion);

/// The secret keys that succeeded a master's first key. Members merge their keyrings.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keyring {
    pub first: PublicKey,
    pub keys: BTreeMap<PublicKey, RotatedKey>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RotatedKey {
    #[serde(with = "serde_bytes")]
    secret: [u8; 32],
    /// 0 for a key that a member presented to minions before it joined. Such a key is never
    /// current.
    pub generation: u64,
    /// A majority of the voters has stored the key, so it may be announced to minions.
    pub is_active: bool,
    /// The members that had been removed when the key was generated.
    pub excluded: BTreeSet<StoreId>,
}

impl RotatedKey {
    pub fn key(&self) -> KeyPair {
        KeyPair::from_secret(self.secret)
    }
}

impl fmt::Debug for RotatedKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RotatedKey").field("generation", &self.generation).finish_non_exhaustive()
    }
}

impl Default for Keyring {
    fn default() -> Self {
        Self::new(PublicKey([0; 32]))
    }
}

impl Keyring {
    pub fn new(first: PublicKey) -> Self {
        Self { first, keys: BTreeMap::new() }
    }

    /// The latest key that is active.
    pub fn current(&self) -> KeyVersion {
        self.latest_matching(|key| key.is_active)
    }

    /// The latest key, which may not be active yet.
    pub fn latest(&self) -> KeyVersion {
        self.latest_matching(|_| true)
    }

    /// Adds the next key, as inactive.
    pub fn push(&mut self, key: &KeyPair, excluded: BTreeSet<StoreId>) {
        let (secret, generation) = (*key.expose_secret(), self.latest().generation + 1);
        self.keys
            .insert(key.public(), RotatedKey { secret, generation, is_active: false, excluded });
    }

    /// Adds a key from outside this keyring, so that minions which trust it can move to the current
    /// key.
    pub fn adopt(&mut self, key: &KeyPair) {
        if key.public() != self.first {
            let (secret, excluded) = (*key.expose_secret(), BTreeSet::new());
            let adopted = RotatedKey { secret, generation: 0, is_active: true, excluded };
            self.keys.entry(key.public()).or_insert(adopted);
        }
    }

    /// Merges a keyring with the same first key. Ignores any other.
    pub fn merge(&mut self, other: &Self) {
        if other.first == self.first {
            for (public, theirs) in &other.keys {
                let existing = self.keys.entry(*public).or_insert_with(|| theirs.clone());
                existing.is_active |= theirs.is_active;
                existing.generation = existing.generation.max(theirs.generation);
            }
        }
    }

    fn latest_matching(&self, is_eligible: impl Fn(&RotatedKey) -> bool) -> KeyVersion {
        let first = self.first;
        let rotated = self.keys.iter().filter(|(_, key)| key.generation > 0 && is_eligible(key));
        let versions = rotated.map(|(&current, key)| KeyVersion {
            first,
            generation: key.generation,
            current,
        });
        versions.max().unwrap_or(KeyVersion::unrotated(first))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_that_rotate_at_once_agree_on_one_key_and_keep_the_other() {
        let mut rings = [(); 2].map(|()| Keyring::new(PublicKey([1; 32])));
        for ring in &mut rings {
            ring.push(&KeyPair::generate(), BTreeSet::new());
            assert_eq!(ring.current().generation, 0);
            ring.keys.values_mut().for_each(|key| key.is_active = true);
        }
        let [mut a, mut b] = rings.clone();
        a.merge(&rings[1]);
        b.merge(&rings[0]);
        assert_eq!((&a, a.keys.len(), a.current().generation), (&b, 2, 1));

        b.adopt(&KeyPair::generate());
        assert_eq!(b.latest(), a.latest());
    }
}
