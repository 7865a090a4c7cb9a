//! Retention: removes expired events, and then the oldest events of the largest owners.

use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use anyhow::Result;
use brine_wire::minion::events::{StreamId, StreamOffset};

use super::Retention;
use super::appender::Appender;
use super::offsets::Offsets;
use super::row::StreamPosition;

/// How many more bytes a commit may remove than it adds, so that a long trim does not delay
/// acknowledgements.
const TRIM_BYTES: u64 = 4 << 20;

/// The most extra space that a full log frees, so that it rarely has to rank its owners.
const SLACK_BYTES: u64 = 256 << 10;

/// Events younger than this are spared if possible, as subscribers may not have read them yet.
/// Otherwise, in a log shared by thousands of minions, one large event would be removed by the
/// commit that adds it.
const GRACE_PERIOD: Duration = Duration::from_secs(60);

/// The grace period does not apply to an owner with more than this, or more than a quarter of the
/// log.
const MAX_SPARED_BYTES: u64 = 4 << 20;

struct Trim<'a, 't> {
    log: &'a mut Appender<'t>,
    /// How many more bytes may be removed.
    budget: u64,
    /// The latest removed event of each stream.
    last_removed: BTreeMap<(String, StreamId), (u64, StreamOffset)>,
}

/// Applies `retention`, and returns the time until the next trim is needed.
pub(super) fn trim(
    log: &mut Appender,
    retention: Retention,
    offsets: &mut Offsets,
) -> Result<Option<Duration>> {
    let mut trim = Trim { budget: log.added() + TRIM_BYTES, log, last_removed: BTreeMap::new() };
    trim.expire(retention.age)?;
    if trim.log.bytes() > retention.bytes {
        trim.evict(retention.bytes - (retention.bytes / 256).min(SLACK_BYTES))?;
    }
    for ((minion, stream), (seq, offset)) in trim.last_removed {
        offsets.record_removal(seq, StreamPosition { minion: &minion, stream, offset, lost: 0 })?;
    }
    Ok(match log.bytes() > retention.bytes {
        true => Some(Duration::ZERO),
        false => log.oldest()?.map(|(_, age)| retention.age.saturating_sub(age)),
    })
}

impl Trim<'_, '_> {
    fn expire(&mut self, max_age: Duration) -> Result<()> {
        while self.budget > 0
            && let Some((seq, age)) = self.log.oldest()?
            && age >= max_age
        {
            self.remove(seq)?;
        }
        Ok(())
    }

    /// Shrinks the log to `target` bytes. The first pass spares small owners, and recent events
    /// unless their owner is large. The second pass spares nothing.
    fn evict(&mut self, target: u64) -> Result<()> {
        let owners = self.log.usage.all()?;
        let small_owner_bytes = target / (2 * owners.len().max(1) as u64);
        self.evict_among(owners, target, small_owner_bytes, GRACE_PERIOD)?;
        if self.log.bytes() > target {
            let owners = self.log.usage.all()?;
            self.evict_among(owners, target, 0, Duration::ZERO)?;
        }
        Ok(())
    }

    /// Repeatedly removes the oldest event of the largest owner. Skips owners with at most `floor`
    /// bytes, and events younger than `min_age` unless their owner is large.
    fn evict_among(
        &mut self,
        owners: Vec<(u64, String)>,
        target: u64,
        floor: u64,
        min_age: Duration,
    ) -> Result<()> {
        let mut owners = BinaryHeap::from(owners);
        while self.log.bytes() > target
            && self.budget > 0
            && let Some((bytes, owner)) = owners.pop()
            && bytes > floor
        {
            let first = self.log.usage.get(&owner)?.first;
            if bytes > MAX_SPARED_BYTES.min(target / 4) || self.log.age_of(first)? >= min_age {
                self.remove(first)?;
                owners.push((self.log.usage.get(&owner)?.bytes, owner));
            }
        }
        Ok(())
    }

    fn remove(&mut self, seq: u64) -> Result<()> {
        let bytes = self.log.remove(seq, |StreamPosition { minion, stream, offset, .. }| {
            let latest =
                self.last_removed.entry((minion.to_owned(), stream)).or_insert((seq, offset));
            if seq > latest.0 {
                *latest = (seq, offset);
            }
        })?;
        self.budget = self.budget.saturating_sub(bytes);
        Ok(())
    }
}
