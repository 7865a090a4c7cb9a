//! Caches the pillar last sent to each minion. It is used only to match targets, and is never
//! served.
//!
//! The cache is a bank with one row per minion, versioned by the minion's epoch and the time. A row
//! holds compressed JSON, or is empty if the pillar is unknown. The bank encrypts a row on disk but
//! not its hash, so the JSON is salted with random trailing whitespace to stop anyone from checking
//! a guessed value.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use brine_matchers::{PillarMatches, Target};
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::blocking;
use brine_runtime::key_file;
use brine_wire::peer::banks::{Name, Pick, Row, RowStamp, Version};
use brine_wire::types::seal::SealKey;
use brine_wire::value::{Map, text};
use brine_wire::{Epoch, MinionId};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use crate::cluster::banks::{Bank, BatchWriter, Change, Receipt, group};
use crate::cluster::membership::SyncDigest;
use crate::minions::keys::Epochs;

/// The largest pillar that is cached, as JSON. It fits in a row even if it is incompressible.
pub(super) const MAX_CACHED_BYTES: usize = 4 << 20;

/// Number of random whitespace characters appended to the JSON. Each carries two bits.
const SALT_BYTES: usize = 64;

/// Maximum bytes of pillars waiting to be written. Beyond this, compilation waits.
const MAX_QUEUED_BYTES: usize = 64 << 20;

/// Loads the cache's encryption key, creating it on first use. Backups do not include it.
pub(crate) fn cache_key(pki: &Path) -> Result<SealKey> {
    Ok(SealKey::new(key_file::load_or_generate(&pki.join(super::CACHE_KEY_FILE))?.expose_secret()))
}

pub(super) struct TargetingCache {
    bank: Bank,
    epochs: Epochs,
    capacity: Arc<Semaphore>,
    /// Bounded by `capacity`, and holds at most one write per minion.
    writes: mpsc::UnboundedSender<PendingWrite>,
}

/// One encoded pillar. The default value means that the pillar is unknown.
#[derive(Default)]
pub(super) struct CachedPillar {
    value: Vec<u8>,
    pillar_bytes: usize,
}

struct PendingWrite {
    group: Name,
    epoch: Epoch,
    value: Vec<u8>,
    done: oneshot::Sender<Result<(), String>>,
}

impl CachedPillar {
    pub(super) fn encode(json: &str) -> Self {
        let fits = json.len() <= MAX_CACHED_BYTES;
        let salt = brine_wire::random::<SALT_BYTES>().map(|byte| b" \t\r\n"[usize::from(byte % 4)]);
        let value =
            fits.then(|| lz4_flex::compress_prepend_size(&[json.as_bytes(), &salt].concat()));
        Self { value: value.unwrap_or_default(), pillar_bytes: json.len().min(MAX_CACHED_BYTES) }
    }
}

impl TargetingCache {
    pub(super) fn start(bank: &Bank, sync_digest: &SyncDigest, epochs: Epochs) -> Self {
        let writes = bank.start_group_commit(CacheWriter);
        tokio::spawn(bank.clone().run_purge(sync_digest.clone()));
        Self {
            bank: bank.clone(),
            epochs,
            capacity: Arc::new(Semaphore::new(MAX_QUEUED_BYTES)),
            writes,
        }
    }

    pub(super) async fn reserve(&self, entry: &CachedPillar) -> Result<OwnedSemaphorePermit> {
        Ok(self.capacity.clone().acquire_many_owned(entry.pillar_bytes.try_into()?).await?)
    }

    /// Whether a reachable master has a row for this epoch of the minion.
    pub(super) async fn has(&self, minion: &MinionId, epoch: Epoch) -> Result<bool> {
        let existing = fetch_rows(&self.bank, [group(minion)]).await?;
        Ok(existing.values().any(|row| row.stamp.0.0 == epoch.0))
    }

    /// Stores a pillar, and returns once targets can match it.
    pub(super) async fn store(
        &self,
        minion: &MinionId,
        epoch: Epoch,
        entry: CachedPillar,
    ) -> Result<()> {
        let (done, outcome) = oneshot::channel();
        // The receiver lives as long as the process.
        let _ = self.writes.send(PendingWrite {
            group: group(minion),
            epoch,
            value: entry.value,
            done,
        });
        outcome.await?.map_err(|why| anyhow!("cannot cache the pillar for targets: {why}"))
    }

    /// Evaluates the target's pillar terms against every cached pillar in the cluster, a page at a
    /// time.
    pub(super) async fn evaluate(
        &self,
        target: &Target,
        among: Arc<dyn Fn(&MinionId) -> bool + Send + Sync>,
    ) -> Result<PillarMatches> {
        let (target, mut pillar_matches) = (Arc::new(target.clone()), PillarMatches::default());
        let mut pick = Pick { key: Name::from(self.bank.key()), from: Name::new(), among: None };
        loop {
            let picked = self.bank.pick(&pick).await?;
            let (target, epochs, among) = (target.clone(), self.epochs.clone(), among.clone());
            pillar_matches = blocking(move || {
                for (group, row) in picked.rows {
                    let minion: MinionId = str::from_utf8(&group)?.parse()?;
                    if among(&minion)
                        && epochs.of(&minion) == Some(Epoch(row.stamp.0.0))
                        && let Some(pillar) = unpack(&row.value)
                    {
                        pillar_matches.evaluate(&target, minion, &pillar)?;
                    }
                }
                anyhow::Ok(pillar_matches)
            })
            .await?;
            let Some(next) = picked.next else { return Ok(pillar_matches) };
            pick.from = next;
        }
    }
}

/// A damaged row counts as unknown. The parse error is dropped because it could quote a secret.
fn unpack(value: &[u8]) -> Option<Map> {
    text::decode_map(decompress(value)?)
}

fn decompress(value: &[u8]) -> Option<Vec<u8>> {
    let (size, packed) = lz4_flex::block::uncompressed_size(value).ok()?;
    lz4_flex::decompress(packed, size.min(MAX_CACHED_BYTES + SALT_BYTES)).ok()
}

/// Compares two rows, ignoring their salts. An unsalted row differs from every new one, so it gets
/// replaced.
fn is_same(existing: &[u8], new: &[u8]) -> bool {
    match (decompress(existing), decompress(new)) {
        (Some(existing), Some(new)) => {
            existing.len() == new.len() && existing.trim_ascii_end() == new.trim_ascii_end()
        }
        _ => existing == new,
    }
}

/// Fetches the groups' rows from the reachable masters.
async fn fetch_rows(
    bank: &Bank,
    groups: impl IntoIterator<Item = Name>,
) -> Result<BTreeMap<Name, Row>> {
    let (mut pick, mut rows) = (bank.pick_for(groups), BTreeMap::new());
    loop {
        let mut picked = bank.pick_best_effort(&pick).await?;
        rows.append(&mut picked.rows);
        let Some(next) = picked.next else { return Ok(rows) };
        pick.from = next;
    }
}

struct CacheWriter;

impl BatchWriter for CacheWriter {
    type Write = PendingWrite;
    type Waiter = oneshot::Sender<Result<(), String>>;

    const FAILURE: &str = "cannot cache pillars";

    /// With this pause, a fleet-wide refresh needs few commits.
    const BATCH_DELAY: Option<Duration> = Some(Duration::from_millis(20));

    async fn write(
        &self,
        bank: &Bank,
        writes: Vec<PendingWrite>,
    ) -> (Result<Option<Receipt>>, Vec<Self::Waiter>) {
        let (rows, waiters) = (writes.into_iter())
            .map(|PendingWrite { group, epoch, value, done }| ((group, epoch, value), done))
            .unzip();
        (write_changed(bank, rows).await, waiters)
    }

    fn reply(waiter: Self::Waiter, outcome: Result<(), &anyhow::Error>) {
        // The sender may have stopped waiting.
        let _ = waiter.send(outcome.map_err(|error| format!("{error:#}")));
    }
}

/// Writes the rows that changed. Returns `None` if none did.
async fn write_changed(bank: &Bank, rows: Vec<(Name, Epoch, Vec<u8>)>) -> Result<Option<Receipt>> {
    let groups = Vec::from_iter(rows.iter().map(|(group, ..)| group.clone()));
    let (existing, bank) = (fetch_rows(bank, groups).await?, bank.clone());
    blocking(move || {
        let (key, now) = (bank.key(), Timestamp::now());
        let changes = Vec::from_iter(rows.into_iter().filter_map(|(group, epoch, value)| {
            let version = next_version(existing.get(&group), (epoch, &value), now)?;
            Some(Change::put_at(&group, key, version, value))
        }));
        (!changes.is_empty()).then(|| bank.write(changes)).transpose()
    })
    .await
}

/// Returns the version for a new row, or `None` if the stored row is identical. It exceeds the
/// stored version even if the clock of the master that wrote that was ahead.
fn next_version(
    existing: Option<&Row>,
    (epoch, value): (Epoch, &[u8]),
    now: Timestamp,
) -> Option<Version> {
    match existing.filter(|existing| existing.stamp.0.0 == epoch.0) {
        Some(existing) if is_same(&existing.value, value) => None,
        Some(Row { stamp: RowStamp(Version(_, previous), _), .. }) => {
            Some(Version(epoch.0, now.0.max(previous.saturating_add(1))))
        }
        None => Some(Version(epoch.0, now.0)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_supersedes_a_row_from_a_fast_clock_and_an_unchanged_pillar_is_not_written() {
        let (old, stamp) =
            (CachedPillar::encode("[1]").value, RowStamp::new(b"k", Version(2, 900), b""));
        let existing = Row { key: Name::new(), stamp, value: old.into() };
        let next = |epoch, json| {
            next_version(
                Some(&existing),
                (Epoch(epoch), &CachedPillar::encode(json).value),
                Timestamp(100),
            )
        };
        assert_ne!(CachedPillar::encode("[1]").value, *existing.value);
        assert_eq!(next(2, "[1]"), None);
        assert_eq!(next(2, "[2]"), Some(Version(2, 901)));
        assert_eq!(next(3, "[1]"), Some(Version(3, 100)));
    }
}
