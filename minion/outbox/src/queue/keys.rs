//! Stores events' idempotency keys, which must outlive the events themselves.
//!
//! When a segment is sealed, its keys are appended to one file per day. A lookup scans the files of
//! today and yesterday, so a call without a key pays nothing.

use anyhow::{Context, Result};
use brine_runtime::storage::Format;
use brine_wire::minion::events::{AgeClock, EventKey, KEY_LIFETIME};
use serde::{Deserialize, Serialize};

use super::{QueueIo, QueuedEvent, SharedFile};

const FORMAT: Format = Format::OUTBOX_KEYS;

/// Key, time, event number, `one_master` flag and checksum. Records are found by searching for the
/// key, not by offset, so a torn record does not affect later ones.
const RECORD_BYTES: usize = 16 + 8 + 8 + 1 + 4;

const SCAN_BYTES: u64 = 256 << 10;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct KeyUse {
    pub(super) key: EventKey,
    /// When the key was used, by the outbox's clock.
    pub(super) at: u64,
    pub(super) event: QueuedEvent,
}

impl KeyUse {
    fn encode(&self) -> Vec<u8> {
        let (at, number) = (self.at.to_le_bytes(), self.event.number.to_le_bytes());
        let fields = [&self.key.0[..], &at, &number, &[self.event.one_master.into()]].concat();
        [&fields[..], &crc32fast::hash(&fields).to_le_bytes()].concat()
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let (&key, rest) = bytes.split_first_chunk()?;
        let (&at, rest) = rest.split_first_chunk()?;
        let (&number, rest) = rest.split_first_chunk()?;
        let event =
            QueuedEvent { number: u64::from_le_bytes(number), one_master: *rest.first()? == 1 };
        let used = Self { key: EventKey(key), at: u64::from_le_bytes(at), event };
        bytes.starts_with(&used.encode()).then_some(used)
    }
}

/// Appends the uses to the key files and syncs them. Appending a use twice is harmless.
pub(super) fn file(io: &impl QueueIo, uses: &[KeyUse]) -> Result<()> {
    for uses in uses.chunk_by(|a, b| day(a.at) == day(b.at)) {
        let name = name(day(uses[0].at));
        io.create(&name, FORMAT.header().as_bytes())?;
        let Some(file) = io.open(&name)? else { continue };
        let records: Vec<u8> = uses.iter().flat_map(KeyUse::encode).collect();
        file.append(&records).and_then(|()| file.sync()).context(name)?;
    }
    Ok(())
}

/// Returns the latest use of `key` in the files of today and yesterday.
pub(super) fn find(io: &impl QueueIo, key: EventKey, clock: AgeClock) -> Result<Option<KeyUse>> {
    let today = day(clock.elapsed());
    let mut uses = Vec::new();
    for name in (today.saturating_sub(1)..=today).map(name) {
        let Some(file) = io.open(&name)? else { continue };
        for offset in (0..).step_by(SCAN_BYTES as usize) {
            let bytes = file.read(offset..offset + SCAN_BYTES + RECORD_BYTES as u64);
            let bytes = bytes.with_context(|| name.clone())?;
            if offset == 0 {
                FORMAT.strip(&bytes).with_context(|| name.clone())?;
            }
            let found = memchr::memmem::find_iter(&bytes, &key.0);
            uses.extend(found.filter_map(|start| KeyUse::parse(&bytes[start..])));
            if bytes.len() as u64 <= SCAN_BYTES {
                break;
            }
        }
    }
    Ok(uses.into_iter().max_by_key(|used| used.event.number))
}

/// Whether `file` is a key file whose keys have all expired.
pub(super) fn is_expired(file: &str, clock: AgeClock) -> bool {
    let file_day = file.strip_prefix("keys-").and_then(|rest| rest.split('.').next()?.parse().ok());
    file_day.is_some_and(|file_day: u64| file_day < day(clock.elapsed()).saturating_sub(1))
}

fn day(elapsed: u64) -> u64 {
    elapsed / KEY_LIFETIME.as_micros() as u64
}

fn name(day: u64) -> String {
    format!("keys-{day}")
}
