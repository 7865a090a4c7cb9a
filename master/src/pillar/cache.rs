//! The pillar that each minion was last given, for targets alone. None is ever served from here.
//!
//! It is a bank of one row for each minion, whose version is the minion's epoch and the time. A row
//! holds compressed JSON, or nothing if the pillar is not known. The bank encrypts it on disk, but not
//! its hash, so the JSON ends in random whitespace, and no guess at a value can be checked.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use brine_common::clock::Timestamp;
use brine_common::key_file;
use brine_common::service::blocking;
use brine_common::target::{Target, Verdicts};
use brine_wire::banks::{Mark, Name, Pick, Row, Version};
use brine_wire::seal::SealKey;
use brine_wire::value::{Map, text};
use brine_wire::{Epoch, MinionId};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use crate::banks::{Bank, Change, Copies, Receipt, group};
use crate::cluster::Catalog;
use crate::keys::Epochs;

/// The largest pillar that is kept, as JSON. It fits a row however badly it compresses.
pub(super) const CACHED_BYTES: usize = 4 << 20;

/// How many characters of random whitespace end a row's JSON. Each has two bits.
const SALT_BYTES: usize = 64;

/// The most bytes of pillars that wait for their rows to be written. Compiling then waits too.
const ROOM: usize = 64 << 20;

const OFFERS_AT_ONCE: usize = 4096;

/// The pause after a commit of several rows, so that a fleet's refresh takes few commits.
const GATHERING: Duration = Duration::from_millis(20);

/// How long an answer waits for the other masters to have the row too.
const SPREADING: Duration = Duration::from_secs(1);

/// The key that the cache is encrypted with, which is made on first use. It is in no backup.
pub(crate) fn cache_key(pki: &Path) -> Result<SealKey> {
    Ok(SealKey::new(key_file::own(&pki.join(super::CACHE_KEY_FILE))?.expose_secret()))
}

pub(super) struct Cache {
    bank: Bank,
    epochs: Epochs,
    room: Arc<Semaphore>,
    /// It is bounded by `room`, and has one offer of each minion at the most.
    offers: mpsc::UnboundedSender<Offer>,
}

/// What is kept of one pillar. The default says that it is not known.
#[derive(Default)]
pub(super) struct Entry {
    value: Vec<u8>,
    pillar_bytes: usize,
}

struct Offer {
    group: Name,
    epoch: Epoch,
    value: Vec<u8>,
    stored: oneshot::Sender<Result<(), String>>,
}

impl Entry {
    pub(super) fn of(json: &str) -> Self {
        let fits = json.len() <= CACHED_BYTES;
        let salt = brine_wire::random::<SALT_BYTES>().map(|byte| b" \t\r\n"[usize::from(byte % 4)]);
        let value =
            fits.then(|| lz4_flex::compress_prepend_size(&[json.as_bytes(), &salt].concat()));
        Self { value: value.unwrap_or_default(), pillar_bytes: json.len().min(CACHED_BYTES) }
    }
}

impl Cache {
    pub(super) fn start(bank: &Bank, catalog: &Catalog, epochs: Epochs) -> Self {
        let (offers, waiting) = mpsc::unbounded_channel();
        tokio::spawn(take_offers(bank.clone(), waiting));
        tokio::spawn(bank.clone().keep_purging(catalog.clone()));
        Self { bank: bank.clone(), epochs, room: Arc::new(Semaphore::new(ROOM)), offers }
    }

    pub(super) async fn room_for(&self, entry: &Entry) -> Result<OwnedSemaphorePermit> {
        Ok(self.room.clone().acquire_many_owned(entry.pillar_bytes.try_into()?).await?)
    }

    /// Whether a master within reach has a row for this key of the minion.
    pub(super) async fn has(&self, minion: &MinionId, epoch: Epoch) -> Result<bool> {
        let held = held_rows(&self.bank, [group(minion)]).await?;
        Ok(held.values().any(|row| row.mark.0.0 == epoch.0))
    }

    /// Returns once targets see it.
    pub(super) async fn keep(&self, minion: &MinionId, epoch: Epoch, entry: Entry) -> Result<()> {
        let (stored, outcome) = oneshot::channel();
        // The receiver lasts as long as the process.
        let _ = self.offers.send(Offer { group: group(minion), epoch, value: entry.value, stored });
        outcome.await?.map_err(|why| anyhow!("cannot cache the pillar for targets: {why}"))
    }

    /// Reads every pillar of the cluster, a page at a time.
    pub(super) async fn judge(&self, target: &Target) -> Result<Verdicts> {
        let (target, mut verdicts) = (Arc::new(target.clone()), Verdicts::default());
        let mut pick = Pick { key: Name::from(self.bank.key()), from: Name::new(), among: None };
        loop {
            let picked = self.bank.pick(&pick).await?;
            let (target, epochs) = (target.clone(), self.epochs.clone());
            verdicts = blocking(move || {
                for (group, row) in picked.rows {
                    let minion: MinionId = str::from_utf8(&group)?.parse()?;
                    if epochs.of(&minion) == Some(Epoch(row.mark.0.0))
                        && let Some(pillar) = unpack(&row.value)
                    {
                        verdicts.judge(&target, minion, &pillar)?;
                    }
                }
                anyhow::Ok(verdicts)
            })
            .await?;
            let Some(next) = picked.next else { return Ok(verdicts) };
            pick.from = next;
        }
    }
}

/// A row that is damaged counts as not known. The parser's error could quote a value.
fn unpack(value: &[u8]) -> Option<Map> {
    text::decode_map(decompress(value)?)
}

fn decompress(value: &[u8]) -> Option<Vec<u8>> {
    let (size, packed) = lz4_flex::block::uncompressed_size(value).ok()?;
    lz4_flex::decompress(packed, size.min(CACHED_BYTES + SALT_BYTES)).ok()
}

/// A row without a salt differs from every new one, and so is replaced.
fn is_same(held: &[u8], new: &[u8]) -> bool {
    match (decompress(held), decompress(new)) {
        (Some(held), Some(new)) => {
            held.len() == new.len() && held.trim_ascii_end() == new.trim_ascii_end()
        }
        _ => held == new,
    }
}

/// What the masters within reach hold.
async fn held_rows(
    bank: &Bank,
    groups: impl IntoIterator<Item = Name>,
) -> Result<BTreeMap<Name, Row>> {
    let (mut pick, mut rows) = (bank.rows_of(groups), BTreeMap::new());
    loop {
        let mut picked = bank.glean(&pick).await?;
        rows.append(&mut picked.rows);
        let Some(next) = picked.next else { return Ok(rows) };
        pick.from = next;
    }
}

async fn take_offers(bank: Bank, mut waiting: mpsc::UnboundedReceiver<Offer>) {
    let mut offers = Vec::new();
    while waiting.recv_many(&mut offers, OFFERS_AT_ONCE).await > 0 {
        let (rows, waiters): (Vec<_>, Vec<_>) = (offers.drain(..))
            .map(|Offer { group, epoch, value, stored }| ((group, epoch, value), stored))
            .unzip();
        let written = write(&bank, rows).await.map_err(|error| format!("{error:#}"));
        let (bank, is_busy) = (bank.clone(), waiters.len() > 1 && matches!(written, Ok(Some(_))));
        tokio::spawn(async move {
            match &written {
                Ok(Some(receipt)) => drop(bank.copied(receipt, Copies::All, SPREADING).await),
                Ok(None) => {}
                Err(why) => tracing::warn!("cannot cache pillars: {why}"),
            }
            let outcome = written.map(drop);
            waiters.into_iter().for_each(|waiter| drop(waiter.send(outcome.clone())));
        });
        if is_busy {
            tokio::time::sleep(GATHERING).await;
        }
    }
}

/// `None` if nothing had changed.
async fn write(bank: &Bank, rows: Vec<(Name, Epoch, Vec<u8>)>) -> Result<Option<Receipt>> {
    let groups = Vec::from_iter(rows.iter().map(|(group, ..)| group.clone()));
    let (held, bank) = (held_rows(bank, groups).await?, bank.clone());
    blocking(move || {
        let (key, now) = (bank.key(), Timestamp::now());
        let changes = Vec::from_iter(rows.into_iter().filter_map(|(group, epoch, value)| {
            let version = next_version(held.get(&group), (epoch, &value), now)?;
            Some(Change::put_at(&group, key, version, value))
        }));
        (!changes.is_empty()).then(|| bank.write(changes)).transpose()
    })
    .await
}

/// `None` if the row that is held says the same. The clock of the master that wrote it may be ahead.
fn next_version(
    held: Option<&Row>,
    (epoch, value): (Epoch, &[u8]),
    now: Timestamp,
) -> Option<Version> {
    match held.filter(|held| held.mark.0.0 == epoch.0) {
        Some(held) if is_same(&held.value, value) => None,
        Some(Row { mark: Mark(Version(_, then), _), .. }) => {
            Some(Version(epoch.0, now.0.max(then.saturating_add(1))))
        }
        None => Some(Version(epoch.0, now.0)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_outranks_a_row_from_a_clock_that_is_ahead_and_no_change_is_not_written() {
        let (old, mark) = (Entry::of("[1]").value, Mark::new(b"k", Version(2, 900), b""));
        let held = Row { key: Name::new(), mark, value: old.into() };
        let next = |epoch, json| {
            next_version(Some(&held), (Epoch(epoch), &Entry::of(json).value), Timestamp(100))
        };
        assert_ne!(Entry::of("[1]").value, *held.value);
        assert_eq!(next(2, "[1]"), None);
        assert_eq!(next(2, "[2]"), Some(Version(2, 901)));
        assert_eq!(next(3, "[1]"), Some(Version(3, 100)));
    }
}
