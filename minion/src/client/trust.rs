//! Decides which master keys the minion trusts.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, anyhow, bail, ensure};
use brine_runtime::key_file;
use brine_transport::Address;
use brine_wire::link::sign_on::Hello;
use brine_wire::types::rotation::{KeyChange, KeyDigest, KeyVersion};
use brine_wire::{MasterIdentity, PublicKey, StoreId};
use serde::Deserialize;
use tokio::sync::watch;

use super::rotations::Rotations;

const REPLACED: &str = "its key has been replaced";

/// A fingerprint as `brine-key -f master.pub` shows it.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Fingerprint(KeyDigest);

impl TryFrom<String> for Fingerprint {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let pairs = Vec::from_iter(text.trim().split(':'));
        let digest = KeyDigest::from_hex(&pairs.concat());
        digest.filter(|_| pairs.iter().all(|pair| pair.len() == 2)).map(Self).ok_or(
            "it is not a fingerprint; copy the 32 pairs that `brine-key -f master.pub` shows",
        )
    }
}

#[derive(Debug, Clone)]
pub(super) struct Trust {
    fingerprints: Vec<Fingerprint>,
    /// Contains the [`Rotations`], and for each address a pin file with the first key seen there.
    dir: PathBuf,
    /// The latest rotation that this process knows of, keyed by the master's first key.
    changes: watch::Sender<BTreeMap<PublicKey, KeyChange>>,
}

/// The master's key for one session.
pub(crate) struct SessionKey {
    version: KeyVersion,
    store: StoreId,
    trust: Trust,
}

impl Trust {
    pub(super) fn new(fingerprints: Vec<Fingerprint>, dir: PathBuf) -> Self {
        Self { fingerprints, dir, changes: watch::Sender::default() }
    }

    /// Returns the keys to request from the master. An unreadable file is reported later, by
    /// [`verify`](Self::verify).
    pub(super) fn trusted_keys(&self, address: &Address) -> Vec<KeyDigest> {
        let rotations = Rotations::load(&self.dir).unwrap_or_default();
        let mut keys = Vec::from_iter(self.fingerprints.iter().map(|it| it.0));
        if keys.is_empty() {
            keys.extend(
                key_file::read_pinned(&self.pin_path(address)).ok().flatten().map(|it| it.digest()),
            );
        }
        keys.into_iter().map(|key| rotations.current_for(key)).collect()
    }

    /// Checks the master's key against `master_finger` if that is set, and otherwise against the
    /// pin. So the setting can also be used to switch keys. In both cases, a rotated key resolves
    /// to its replacement.
    pub(super) fn verify(
        &self,
        address: &Address,
        key: PublicKey,
        hello: &Hello<MasterIdentity>,
    ) -> Result<SessionKey> {
        let version = hello.key.unwrap_or(KeyVersion::unrotated(key));
        let rotations = Rotations::load(&self.dir)?;
        let supersedes = |change: &KeyChange| change.version > version;
        if rotations.rejects(key, version)
            || self.changes.borrow().get(&version.first).is_some_and(supersedes)
        {
            bail!(
                "{REPLACED}, so it was removed from its cluster, is cut off from it, or was restored \
                 from an older backup; if no master has the new key any more, delete {} and restart \
                 this minion",
                self.dir.display()
            );
        }
        let resolves_to_key = |trusted| rotations.current_for(trusted) == key.digest();
        if self.fingerprints.is_empty() {
            let pin = self.pin_path(address);
            ensure!(
                resolves_to_key(key_file::pin_if_absent(&pin, key)?.digest()),
                "its key has changed since the first contact, to the fingerprint {}; if that is right, delete {}",
                key.fingerprint(),
                pin.display()
            );
        } else {
            ensure!(
                self.fingerprints.iter().any(|trusted| resolves_to_key(trusted.0)),
                "its key has the fingerprint {}, which master_finger does not name",
                key.fingerprint()
            );
        }
        // A full disk must not prevent connecting.
        if let Err(error) = self.record_rotation(key, KeyChange { version, members: Vec::new() }) {
            tracing::warn!("the old key of {address} is refused only until a restart: {error:#}");
        }
        Ok(SessionKey { version, store: hello.who.store, trust: self.clone() })
    }

    /// Records a rotation announced by the holder of the trusted `key`.
    fn record_rotation(&self, key: PublicKey, change: KeyChange) -> Result<()> {
        let version = change.version;
        if version == KeyVersion::unrotated(key) {
            return Ok(());
        }
        self.changes.send_if_modified(|changes| {
            let is_newer = changes.get(&version.first).is_none_or(|known| known.version < version);
            changes.extend(is_newer.then_some((version.first, change)));
            is_newer
        });
        Rotations::record(&self.dir, key, version)
    }

    fn pin_path(&self, address: &Address) -> PathBuf {
        self.dir.join(format!("{address}.pub"))
    }
}

impl SessionKey {
    /// Waits until another master announces a new key that this session's master is excluded from.
    pub(crate) async fn replaced(&self) -> anyhow::Error {
        let excludes = |change: &KeyChange| {
            change.version > self.version && !change.members.contains(&self.store)
        };
        let mut changes = self.trust.changes.subscribe();
        // `self` holds a sender, so the channel stays open.
        let _ = changes.wait_for(|all| all.get(&self.version.first).is_some_and(excludes)).await;
        anyhow!(REPLACED)
    }

    pub(crate) fn apply_change(&mut self, change: KeyChange) -> Result<()> {
        ensure!(change.version.first == self.version.first, "it is another master's key");
        let old = self.version.current;
        if change.version < self.version {
            return Ok(());
        }
        self.version = change.version;
        self.trust.record_rotation(old, change)
    }
}
