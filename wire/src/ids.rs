//! Ids that programs choose: random ones, hashes and counters.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Declares an id of a fixed number of bytes, which is shown in hexadecimal.
macro_rules! byte_id {
    ($(#[$doc:meta])* $name:ident, $len:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        #[serde(transparent)]
        pub struct $name(#[serde(with = "serde_bytes")] pub [u8; $len]);

        impl $name {
            /// Reads what `Display` writes.
            pub fn from_hex(text: &str) -> Option<Self> {
                $crate::ids::from_hex(text).map(Self)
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
    /// Names one master's data on disk. It is drawn when the store is made, so a master that comes
    /// back with an empty disk is told apart from one that kept what it acknowledged.
    StoreId,
    16
);
byte_id!(
    /// Names one run of a process, which tells a reconnecting service from a clone of it. Every
    /// master keeps the lower of two, so that all keep the same.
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

/// One acceptance of a minion's id. What an older epoch wrote is void.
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
