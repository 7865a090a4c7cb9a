//! Which keys the minion takes for a master's.

use std::path::PathBuf;

use brine_common::key_file;
use brine_common::transport::Address;
use brine_wire::PublicKey;
use serde::Deserialize;

/// A fingerprint as `brine-key -f master.pub` shows it.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Fingerprint(String);

impl TryFrom<String> for Fingerprint {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim().to_lowercase();
        let is_pair = |pair: &str| pair.len() == 2 && pair.chars().all(|c| c.is_ascii_hexdigit());
        if text.split(':').count() == 32 && text.split(':').all(is_pair) {
            Ok(Self(text))
        } else {
            Err("it is not a fingerprint; copy the 32 pairs that `brine-key -f master.pub` shows")
        }
    }
}

#[derive(Debug, Clone)]
pub(super) struct Trust {
    pub(super) fingerprints: Vec<Fingerprint>,
    /// A file for each address, with the key that answered there first.
    pub(super) pins: PathBuf,
}

impl Trust {
    /// `master_finger` decides if it is set, so that it also serves to change a master's key.
    pub(super) fn judge(&self, address: &Address, key: PublicKey) -> Result<(), String> {
        let finger = Fingerprint(key.fingerprint());
        if self.fingerprints.contains(&finger) {
            return Ok(());
        }
        if !self.fingerprints.is_empty() {
            return Err(format!(
                "its key has the fingerprint {}, which master_finger does not name",
                finger.0
            ));
        }
        let pin = self.pins.join(format!("{address}.pub"));
        if key_file::pinned(&pin, key).map_err(|error| format!("{error:#}"))? == key {
            return Ok(());
        }
        Err(format!(
            "its key has changed since the first contact, to the fingerprint {}; if that is right, delete {}",
            finger.0,
            pin.display()
        ))
    }
}
