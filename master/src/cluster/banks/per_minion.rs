//! Operations on banks that hold one single-row group per minion. The first part of a row's version
//! is the epoch of the minion's key.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_runtime::daemon::{WarnOnce, blocking};
use brine_wire::MinionId;
use brine_wire::peer::banks::{Name, Pick, RowStamp, Version};
use brine_wire::peer::messages::Decision;

use super::{Bank, Change};
use crate::cluster::membership::SyncDigest;

/// Stale rows are purged within this time of a key change, and otherwise every `PURGE_INTERVAL`.
const KEY_POLL_INTERVAL: Duration = Duration::from_secs(1);
const PURGE_INTERVAL: Duration = Duration::from_secs(600);

pub(crate) type Stamps = BTreeMap<Name, RowStamp>;

pub(crate) fn group(minion: &MinionId) -> Name {
    Name::from(minion.as_str())
}

impl Bank {
    /// The row key, which is the same for every minion.
    pub(crate) fn key(&self) -> &'static [u8] {
        self.name.as_str().as_bytes()
    }

    pub(crate) fn pick_for(&self, groups: impl IntoIterator<Item = Name>) -> Pick {
        let among = Some(groups.into_iter().collect());
        Pick { key: Name::from(self.key()), from: Name::new(), among }
    }

    /// Returns the highest stamp of each row among the reachable masters. Unreachable ones are
    /// skipped, so that they do not block a write.
    pub(crate) async fn stamps(&self, mut pick: Pick) -> Result<Stamps> {
        let mut stamps = Stamps::new();
        loop {
            let picked = self.pick_best_effort(&pick).await?;
            stamps.extend(picked.rows.into_iter().map(|(group, row)| (group, row.stamp)));
            let Some(next) = picked.next else { return Ok(stamps) };
            pick.from = next;
        }
    }

    /// Deletes every row that this master stores. The deletions replicate to the other masters.
    pub(crate) fn clear(&self) -> Result<()> {
        self.delete(self.read(|snapshot| snapshot.groups())?.into_iter().map(|it| (it, None)))
    }

    /// Deletes rows written under a revoked or superseded key. Readers already ignore them; purging
    /// frees their space and replicates the deletion.
    pub(crate) async fn run_purge(self, sync_digest: SyncDigest) {
        let (mut last, mut warning) = (None::<(u64, Instant)>, WarnOnce::default());
        loop {
            let revision = sync_digest.revision().keys;
            if last.is_none_or(|(seen, at)| seen != revision || at.elapsed() > PURGE_INTERVAL) {
                let (bank, sync_digest) = (self.clone(), sync_digest.clone());
                match blocking(move || bank.purge(&sync_digest)).await {
                    Ok(()) => last = Some((revision, Instant::now())),
                    Err(error) => {
                        warning.warn(format!("cannot purge the bank {}: {error:#}", self.name))
                    }
                }
            }
            tokio::time::sleep(KEY_POLL_INTERVAL).await;
        }
    }

    /// Keeps a row whose epoch is newer than the key record: the row just arrived before the
    /// record.
    fn purge(&self, sync_digest: &SyncDigest) -> Result<()> {
        self.delete(sync_digest.keys().into_iter().map(|(minion, record)| {
            let last_stale = match record.decision {
                Decision::Accepted => record.epoch.0.saturating_sub(1),
                Decision::Rejected | Decision::Deleted => record.epoch.0,
            };
            (group(&minion).into_vec(), Some(Version(last_stale, u64::MAX)))
        }))
    }

    /// Deletes each group's rows up to the given version, or up to the stored version if none is
    /// given.
    fn delete(&self, groups: impl Iterator<Item = (Vec<u8>, Option<Version>)>) -> Result<()> {
        let changes = self.read(|snapshot| {
            let mut changes = Vec::new();
            for (group, through) in groups {
                if let Some(current) = snapshot.version(&group, self.key())?
                    && through.is_none_or(|through| current <= through)
                {
                    changes.push(Change::delete(&group, through.unwrap_or(current)));
                }
            }
            Ok(changes)
        })?;
        if changes.is_empty() { Ok(()) } else { self.write(changes).map(drop) }
    }
}
