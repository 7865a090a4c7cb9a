//! Generated ids: random values, hashes and counters.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Declares a fixed-size byte id that is displayed in hexadecimal.
macro_rules! byte_id {
    ($(#[$doc:meta])* $name:ident, $len:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        #[serde(transparent)]
        pub struct $name(#[serde(with = "serde_bytes")] pub [u8; $len]);

        impl $name {
            /// Parses the `Display` form.
            pub fn from_hex(text: &str) -> Option<Self> {
                $crate::types::ids::from_hex(text).map(Self)
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(self, f)
            }
        }
    };
}
pub(crate) use byte_id;

pub(crate) fn from_hex<const N: usize>(text: &str) -> Option<[u8; N]> {
    if text.len() != 2 * N {
        return None;
    }
    let mut digits = text.chars().map(|c| c.to_digit(16));
    let mut bytes = [0; N];
    for byte in &mut bytes {
        *byte = (digits.next()?? << 4 | digits.next()??) as u8;
    }
    Some(bytes)
}

/// Bytes from the operating system's generator, for keys and for ids that must never repeat.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel provides random bytes");
    bytes
}

byte_id!(
    /// Identifies a master's data directory. It is generated with the store, so a master that
    /// returns with an empty disk is not mistaken for one that kept what it acknowledged.
    StoreId,
    16
);
byte_id!(
    /// Identifies one run of a process, to distinguish a reconnecting daemon from a clone. If two
    /// daemons share a minion id, every master keeps the one with the lower instance id.
    InstanceId,
    16
);

impl InstanceId {
    /// The earlier run gets the lower id. `started` is in microseconds since 1970.
    pub fn new(started: u64) -> Self {
        let mut id: [u8; 16] = random();
        id[..8].copy_from_slice(&started.to_be_bytes());
        Self(id)
    }
}

/// Numbers the acceptances of a minion's id. Data written under an older epoch is invalid.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Epoch(pub u64);

/// Orders the inventories of one scope within an epoch. The minion chooses it.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Generation(pub u64);

impl Generation {
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl fmt::Display for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

byte_id!(
    /// Identifies a cluster for its whole life. Distinguishes two clusters with the same
    /// `cluster_id`.
    BootstrapId,
    16
);
byte_id!(
    /// Identifies a standalone master or a whole cluster as one recipient of a minion's data. It
    /// does not change when the master grows into a cluster.
    Destination,
    8
);

impl BootstrapId {
    /// The first half is the bootstrapping master's [`Destination`], and the rest is random.
    pub fn generate(store: StoreId) -> Self {
        let mut id = store.0;
        id[8..].copy_from_slice(&random::<8>());
        Self(id)
    }

    pub fn was_generated_by(&self, store: StoreId) -> bool {
        self.0[..8] == store.0[..8]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_reads_back_from_its_hexadecimal_form_and_from_nothing_else() {
        let id = StoreId(random());
        assert_eq!(StoreId::from_hex(&id.to_string()), Some(id));
        assert_eq!(StoreId::from_hex("00"), None);
        assert_eq!(StoreId::from_hex(&"é".repeat(16)), None);
    }
}
