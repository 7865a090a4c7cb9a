//! On-disk record of the master keys that are known to have been rotated.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use brine_runtime::storage::{self, Format};
use brine_wire::PublicKey;
use brine_wire::types::rotation::{KeyDigest, KeyVersion};
use serde::{Deserialize, Serialize};

const FILE: &str = "rotations";

/// An entry for each master or cluster that has replaced its key.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Rotations(Vec<History>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct History {
    version: KeyVersion,
    replaced: BTreeSet<KeyDigest>,
}

impl Rotations {
    pub(super) fn load(dir: &Path) -> Result<Self> {
        Ok(Format::KEY_ROTATIONS.load(&dir.join(FILE))?.unwrap_or_default())
    }

    /// Records that `version` has replaced `key`. The daemon and one-shot calls may call this
    /// concurrently.
    pub(super) fn record(dir: &Path, key: PublicKey, version: KeyVersion) -> Result<()> {
        let updated = || {
            let before = Self::load(dir)?;
            anyhow::Ok(Some(before.clone().with(key, version)).filter(|after| *after != before))
        };
        if updated()?.is_none() {
            return Ok(());
        }
        storage::private_dir(dir)?;
        let _lock =
            storage::lock_dir(dir).with_context(|| format!("cannot lock {}", dir.display()))?;
        let Some(after) = updated()? else { return Ok(()) };
        Format::KEY_ROTATIONS.save(&dir.join(FILE), &after)?;
        tracing::info!("a master's key has been replaced by {}", version.current.fingerprint());
        Ok(())
    }

    /// Returns the key that replaced `key`, or `key` itself if it is current.
    pub(super) fn current_for(&self, key: KeyDigest) -> KeyDigest {
        let history = self.0.iter().find(|history| history.replaced.contains(&key));
        history.map_or(key, |history| history.version.current.digest())
    }

    /// Whether the key is obsolete. A key that was introduced and replaced while the minion was
    /// offline is recognized by its `version`.
    pub(super) fn rejects(&self, key: PublicKey, version: KeyVersion) -> bool {
        self.0.iter().any(|history| {
            history.replaced.contains(&key.digest())
                || (history.version.first == version.first && history.version > version)
        })
    }

    fn with(mut self, key: PublicKey, version: KeyVersion) -> Self {
        let replaced = [key, version.first, version.current].map(|key| key.digest()).into();
        let mut new = History { version, replaced };
        // The first keys differ if one cluster has absorbed the masters of another.
        let is_earlier =
            |old: &mut History| old.version.first == version.first || old.version.current == key;
        for old in self.0.extract_if(.., is_earlier) {
            new.replaced.extend(old.replaced.into_iter().chain([old.version.current.digest()]));
            if old.version.first == version.first {
                new.version = new.version.max(old.version);
            }
        }
        new.replaced.remove(&new.version.current.digest());
        self.0.push(new);
        self.0.sort_by_key(|history| history.version);
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(n: u8) -> PublicKey {
        PublicKey([n; 32])
    }

    fn version(first: u8, generation: u8) -> KeyVersion {
        let current = key(first + generation);
        KeyVersion { first: key(first), generation: generation.into(), current }
    }

    #[test]
    fn every_earlier_key_is_rejected_and_a_stale_rotation_changes_nothing() {
        let known = Rotations::default().with(key(0), version(0, 5)).with(key(0), version(0, 2));
        assert_eq!(known.current_for(key(0).digest()), key(5).digest());
        assert!((0..5).all(|n| known.rejects(key(n), version(0, n))));
        assert!(known.rejects(key(0), version(0, 9)));
        assert!(!known.rejects(key(5), version(0, 9)) && !known.rejects(key(50), version(50, 0)));
    }

    #[test]
    fn the_keys_of_an_absorbed_cluster_resolve_to_the_older_clusters_key() {
        let known = Rotations::default().with(key(50), version(50, 1)).with(key(51), version(0, 0));
        assert_eq!(known.current_for(key(50).digest()), key(0).digest());
    }
}
