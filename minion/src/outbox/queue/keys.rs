//! The keys that senders gave to events, which must be known for longer than the events are kept.
//!
//! When a segment is sealed, its keys are added to a file for the day of their use. A look-up
//! scans today's file and yesterday's, and so costs nothing to a call that names no key.

use anyhow::{Context, Result};
use brine_common::stored::Format;
use brine_wire::events::{AgeClock, EventKey, KEY_LIFETIME};
use serde::{Deserialize, Serialize};

use super::{Host, Queued, SharedFile};

const FORMAT: Format = Format::OUTBOX_KEYS;

/// The key, the time, the number, the flag and a checksum. Records are found by their keys and not
/// by their offsets, so a torn one does not harm those after it.
const RECORD_BYTES: usize = 16 + 8 + 8 + 1 + 4;

const SCAN_BYTES: u64 = 256 << 10;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct KeyUse {
    pub(super) key: EventKey,
    /// By the ledger's clock.
    pub(super) at: u64,
    pub(super) event: Queued,
}

impl KeyUse {
    fn record(&self) -> Vec<u8> {
        let (at, number) = (self.at.to_le_bytes(), self.event.number.to_le_bytes());
        let fields = [&self.key.0[..], &at, &number, &[self.event.one_master.into()]].concat();
        [&fields[..], &crc32fast::hash(&fields).to_le_bytes()].concat()
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let (&key, rest) = bytes.split_first_chunk()?;
        let (&at, rest) = rest.split_first_chunk()?;
        let (&number, rest) = rest.split_first_chunk()?;
        let event = Queued { number: u64::from_le_bytes(number), one_master: *rest.first()? == 1 };
        let used = Self { key: EventKey(key), at: u64::from_le_bytes(at), event };
        bytes.starts_with(&used.record()).then_some(used)
    }
}

/// Returns once the uses are on disk. Filing one twice does no harm.
pub(super) fn file(host: &impl Host, uses: &[KeyUse]) -> Result<()> {
    for uses in uses.chunk_by(|a, b| day(a.at) == day(b.at)) {
        let name = name(day(uses[0].at));
        host.create(&name, FORMAT.header().as_bytes())?;
        let Some(file) = host.open(&name)? else { continue };
        let records: Vec<u8> = uses.iter().flat_map(KeyUse::record).collect();
        file.append(&records).and_then(|()| file.sync()).context(name)?;
    }
    Ok(())
}

/// The latest use on file, of those that can still count.
pub(super) fn look_up(host: &impl Host, key: EventKey, clock: AgeClock) -> Result<Option<KeyUse>> {
    let today = day(clock.elapsed());
    let mut uses = Vec::new();
    for name in (today.saturating_sub(1)..=today).map(name) {
        let Some(file) = host.open(&name)? else { continue };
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

/// Whether this is a file of keys that are all too old to count.
pub(super) fn is_spent(file: &str, clock: AgeClock) -> bool {
    let of_day = file.strip_prefix("keys-").and_then(|rest| rest.split('.').next()?.parse().ok());
    of_day.is_some_and(|of_day: u64| of_day < day(clock.elapsed()).saturating_sub(1))
}

fn day(elapsed: u64) -> u64 {
    elapsed / KEY_LIFETIME.as_micros() as u64
}

fn name(day: u64) -> String {
    format!("keys-{day}")
}
