//! A register window: the chunks received for one scope since its last commit.
//!
//! It is fed by the minion's calls, by pulls from peers, or both, and pins its chunks on disk.
//! Queries do not see it. `Pin` is the handle that keeps a chunk on disk.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use brine_index::chunks::StoredChunk;
use brine_wire::minion::register::{Refusal, Totals};
use brine_wire::{ChunkHash, ChunkRef, Generation, Manifest, limits};

/// How long to wait for a requested body before requesting it from another peer.
const FETCH_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct RegisterWindow<Pin> {
    generation: Generation,
    opened: Instant,
    last_active: Instant,
    /// The chunks that the minion has offered, in order.
    offered: Vec<ChunkRef>,
    offered_records: u64,
    /// The time of the records, as given in the minion's last call.
    pub(super) since: Option<u64>,
    pinned: HashMap<ChunkHash, PinnedChunk<Pin>>,
    /// The chunks of the previous attempt. They stay pinned because a retry mostly offers the same
    /// ones.
    previous: HashMap<ChunkHash, PinnedChunk<Pin>>,
    /// The total size of `pinned` and `previous`.
    bytes: u64,
    /// The size of the chunks that are queued for writing.
    pub(super) incoming_bytes: u64,
    requested: HashMap<ChunkHash, Instant>,
}

struct PinnedChunk<Pin> {
    records: u32,
    bytes: u64,
    pin: Pin,
}

impl<Pin: Clone> RegisterWindow<Pin> {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            generation: Generation::default(),
            opened: now,
            last_active: now,
            offered: Vec::new(),
            offered_records: 0,
            since: None,
            pinned: HashMap::new(),
            previous: HashMap::new(),
            bytes: 0,
            incoming_bytes: 0,
            requested: HashMap::new(),
        }
    }

    pub(super) fn generation(&self) -> Generation {
        self.generation
    }

    pub(super) fn offered_records(&self) -> u64 {
        self.offered_records
    }

    pub(super) fn age(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.opened)
    }

    pub(super) fn idle(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.last_active)
    }

    /// The number of chunks received in this attempt, and of records in them.
    pub(super) fn size(&self) -> (usize, u64) {
        (self.pinned.len(), self.pinned.values().map(|pinned| u64::from(pinned.records)).sum())
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes + self.incoming_bytes
    }

    /// Whether the chunk is already counted in [`bytes`](Self::bytes).
    pub(super) fn is_pinned(&self, hash: ChunkHash) -> bool {
        self.pinned.contains_key(&hash) || self.previous.contains_key(&hash)
    }

    pub(super) fn drop_previous(&mut self) {
        self.bytes -= self.previous.drain().map(|(_, pinned)| pinned.bytes).sum::<u64>();
    }

    /// Records the minion's offer of `chunk` at `index`. Repeating an offer changes nothing.
    /// `resource_limit` caps the scope's records.
    pub(super) fn offer(
        &mut self,
        generation: Generation,
        index: u32,
        chunk: ChunkRef,
        resource_limit: ResourceLimit,
        now: Instant,
    ) -> Result<(), Refusal> {
        let known = if generation == self.generation { self.offered.len() } else { 0 };
        let index = index as usize;
        if index > known {
            return Err(Refusal::Gap { expected: known as u32 });
        }
        if chunk.records == 0 {
            return Err(Refusal::Invalid(format!("chunk {index} has no records")));
        }
        self.last_active = now;
        if generation != self.generation || self.offered.get(index).is_some_and(|was| *was != chunk)
        {
            self.restart(generation, index, now);
        }
        if index == self.offered.len() {
            resource_limit.check(self.offered_records + u64::from(chunk.records))?;
            if index >= limits::CHUNKS_PER_SCOPE {
                let limit = limits::CHUNKS_PER_SCOPE;
                return Err(Refusal::Invalid(format!(
                    "the inventory has more than {limit} chunks; raise resource_register_chunk_size"
                )));
            }
            self.offered.push(chunk);
            self.offered_records += u64::from(chunk.records);
        }
        Ok(())
    }

    /// Records a peer's activity on `generation`, and restarts the window if that is newer.
    pub(super) fn on_peer_activity(&mut self, generation: Generation, now: Instant) {
        self.last_active = now;
        if generation > self.generation {
            self.restart(generation, 0, now);
        }
    }

    pub(super) fn pin(&mut self, chunk: ChunkRef, bytes: u64, pin: Pin) {
        self.requested.remove(&chunk.hash);
        self.release(chunk.hash);
        self.pinned.insert(chunk.hash, PinnedChunk { records: chunk.records, bytes, pin });
        self.bytes += bytes;
    }

    pub(super) fn release(&mut self, hash: ChunkHash) {
        let released = self.pinned.remove(&hash).or_else(|| self.previous.remove(&hash));
        self.bytes -= released.map_or(0, |pinned| pinned.bytes);
    }

    /// Claims the right to fetch a body. Returns false if it was claimed recently.
    pub(super) fn claim_fetch(&mut self, hash: ChunkHash, now: Instant) -> bool {
        let free =
            self.requested.get(&hash).is_none_or(|&requested| now >= requested + FETCH_TIMEOUT);
        if free {
            self.requested.insert(hash, now);
        }
        free
    }

    /// Returns the manifest of the first `len` offered chunks, and the pins of the local ones.
    /// Fails unless every other chunk is `elsewhere` and the manifest matches `totals`.
    pub(super) fn complete(
        &self,
        len: usize,
        totals: Totals,
        elsewhere: impl Fn(ChunkRef) -> bool,
    ) -> Result<(Manifest, Vec<Pin>), Refusal> {
        let manifest = Manifest(self.offered.iter().take(len).copied().collect());
        let mut pins = Vec::new();
        for (&chunk, index) in manifest.0.iter().zip(0..) {
            match self.pinned.get(&chunk.hash) {
                Some(pinned) => pins.push(pinned.pin.clone()),
                None if elsewhere(chunk) => {}
                None => return Err(Refusal::Gap { expected: index }),
            }
        }
        if (manifest.count(), manifest.hash()) != (totals.count, totals.manifest) {
            return Err(Refusal::Invalid(
                "the chunks do not add up to the count and the hash in the final call".into(),
            ));
        }
        Ok((manifest, pins))
    }

    /// Starts a new attempt, keeping the first `keep` offers. At most two attempts stay pinned,
    /// however often a minion restarts.
    fn restart(&mut self, generation: Generation, keep: usize, now: Instant) {
        self.offered.truncate(keep);
        self.offered_records = self.offered.iter().map(|chunk| u64::from(chunk.records)).sum();
        let kept =
            self.offered.iter().filter_map(|chunk| self.pinned.remove_entry(&chunk.hash)).collect();
        let dropped = std::mem::replace(&mut self.pinned, kept);
        if !dropped.is_empty() {
            self.drop_previous();
            self.previous = dropped;
        }
        self.requested.clear();
        (self.generation, self.opened) = (generation, now);
    }
}

impl RegisterWindow<Arc<StoredChunk>> {
    /// Pins a chunk that the store already has, and returns whether it did. A chunk that is new to
    /// the window is read first, so that no inventory is committed with a corrupt body.
    pub(super) fn pin_existing(&mut self, stored: Option<Arc<StoredChunk>>) -> bool {
        let intact = stored
            .filter(|chunk| self.pinned.contains_key(&chunk.name().hash) || chunk.body().is_ok());
        intact.map(|chunk| self.pin(chunk.name(), chunk.size(), chunk)).is_some()
    }
}

/// A minion's resource limit, and how much of it the minion's other types use.
#[derive(Debug, Clone, Copy)]
pub(super) struct ResourceLimit {
    pub(super) limit: u64,
    pub(super) used: u64,
}

impl ResourceLimit {
    pub(super) fn check(self, records: u64) -> Result<(), Refusal> {
        if self.used + records <= self.limit {
            return Ok(());
        }
        Err(Refusal::Invalid(format!(
            "the minion would have more than {} resources; raise max_resources on the master",
            self.limit
        )))
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    const LIMIT: ResourceLimit = ResourceLimit { limit: 100, used: 60 };

    fn chunk(n: u8) -> ChunkRef {
        ChunkRef { hash: ChunkHash([n; 32]), records: 10 }
    }

    fn totals(chunks: &[u8]) -> Totals {
        let manifest = Manifest(chunks.iter().copied().map(chunk).collect());
        Totals { count: manifest.count(), manifest: manifest.hash() }
    }

    fn offer<P: Clone>(
        window: &mut RegisterWindow<P>,
        generation: u64,
        index: u32,
        n: u8,
    ) -> Result<(), Refusal> {
        window.offer(Generation(generation), index, chunk(n), LIMIT, Instant::now())
    }

    #[test]
    fn repeats_are_harmless_and_gaps_are_refused() {
        let mut window = RegisterWindow::new(Instant::now());
        for (index, n) in [(0, 1), (1, 2), (0, 1), (1, 2)] {
            assert_eq!(offer(&mut window, 1, index, n), Ok(()));
        }
        assert_eq!(offer(&mut window, 1, 3, 4), Err(Refusal::Gap { expected: 2 }));
        assert_eq!(offer(&mut window, 2, 1, 2), Err(Refusal::Gap { expected: 0 }));
        window.pin(chunk(1), 1, 'a');
        let complete = |window: &RegisterWindow<_>, chunks: &[u8], elsewhere| {
            window.complete(2, totals(chunks), |_| elsewhere).map(|(_, pins)| pins)
        };
        assert_eq!(complete(&window, &[1, 2], false), Err(Refusal::Gap { expected: 1 }));
        assert_eq!(complete(&window, &[1, 2], true), Ok(vec!['a']));
        window.pin(chunk(2), 1, 'b');
        assert!(matches!(complete(&window, &[2, 1], false), Err(Refusal::Invalid(_))));
        assert_eq!(complete(&window, &[1, 2], false), Ok(vec!['a', 'b']));
    }

    #[test]
    fn the_limit_counts_the_minions_other_types() {
        let mut window = RegisterWindow::<()>::new(Instant::now());
        (0..4).for_each(|n| offer(&mut window, 1, n.into(), n).unwrap());
        assert!(offer(&mut window, 1, 4, 4).unwrap_err().to_string().contains("max_resources"));
    }

    #[test]
    fn a_minion_that_keeps_restarting_pins_at_most_two_attempts() {
        let (mut window, pin) = (RegisterWindow::new(Instant::now()), Rc::new(()));
        for n in 0..50 {
            offer(&mut window, u64::from(n / 2), 0, n).unwrap();
            window.pin(chunk(n), 7, pin.clone());
        }
        assert_eq!((Rc::strong_count(&pin) - 1, window.bytes()), (2, 14));
    }

    #[test]
    fn a_window_is_idle_only_since_its_last_call() {
        let (start, minute) = (Instant::now(), Duration::from_secs(60));
        let mut window = RegisterWindow::<()>::new(start);
        for step in 0..10 {
            window.offer(Generation(1), 0, chunk(1), LIMIT, start + step * minute).unwrap();
        }
        let now = start + 10 * minute;
        assert_eq!((window.age(now), window.idle(now)), (10 * minute, minute));
    }

    #[test]
    fn a_body_is_requested_from_a_second_peer_only_when_the_first_is_slow() {
        let start = Instant::now();
        let mut window = RegisterWindow::<()>::new(start);
        let claims = [start, start + FETCH_TIMEOUT / 2, start + FETCH_TIMEOUT]
            .map(|now| window.claim_fetch(chunk(1).hash, now));
        assert_eq!(claims, [true, false, true]);
    }
}
