//! Rebuilds damaged, small or half-dead segments from their chunks.
//!
//! Small segments are grouped into size tiers, each four times the one below, and a tier is merged
//! once it has four segments. A doc is therefore indexed only a few times, and few segments stay
//! small.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::builder::{Capacity, FULL, SegmentBuilder};
use super::catalog::{SegmentCatalog, SegmentId, Usage};
use super::segment::Segment;
use crate::chunks::StoredChunk;

const FAN_IN: usize = 4;

/// The upper bound on a segment's fill for each tier.
const TIERS: [u64; 5] = [FULL / 512, FULL / 128, FULL / 32, FULL / 8, FULL / 2];

/// A merge takes no more segments once it has this much fill, so that it finishes and frees disk
/// space soon.
const MAX_MERGE_FILL: u64 = 2 * FULL;

/// How long a segment is skipped after a merge failed to empty it.
const COOLDOWN: Duration = Duration::from_secs(300);

/// Delay before the next repair, after a merge that wrote nothing.
const REPAIR_RETRY_DELAY: Duration = Duration::from_secs(2);

/// Runs one merge at a time, on a background thread.
pub(super) struct Merger {
    dir: PathBuf,
    capacity: Capacity,
    running: Option<RunningMerge>,
    stop: Arc<AtomicBool>,
    cooldowns: HashMap<SegmentId, Instant>,
    next_repair: Instant,
}

struct RunningMerge {
    inputs: Vec<SegmentId>,
    thread: JoinHandle<Vec<Segment>>,
}

impl Merger {
    pub(super) fn new(dir: PathBuf, capacity: Capacity) -> Self {
        let (stop, cooldowns) = Default::default();
        Self { dir, capacity, running: None, stop, cooldowns, next_repair: Instant::now() }
    }

    /// Adds the output of a finished merge to the catalog. Returns false if no merge has finished.
    pub(super) fn collect(&mut self, catalog: &mut SegmentCatalog) -> bool {
        let Some(finished) = self.running.take_if(|running| running.thread.is_finished()) else {
            return false;
        };
        let built = finished.thread.join().unwrap_or_default();
        if built.is_empty() {
            self.next_repair = Instant::now() + REPAIR_RETRY_DELAY;
        }
        built.into_iter().for_each(|segment| catalog.add_merged(segment));
        // Inputs that the merge emptied are deleted, so the cooldown affects only the others.
        self.cooldowns
            .extend(finished.inputs.into_iter().map(|id| (id, Instant::now() + COOLDOWN)));
        true
    }

    /// Starts a merge if one is needed and none is running.
    pub(super) fn start(&mut self, catalog: &SegmentCatalog) {
        if self.is_running() {
            return;
        }
        let mut inputs = self.pick_for_repair(catalog);
        if inputs.is_empty() {
            inputs = self.pick_for_merge(catalog);
        }
        if inputs.is_empty() {
            return;
        }
        let chunks: Vec<_> = inputs.iter().flat_map(|&id| catalog.assigned_chunks(id)).collect();
        let (dir, capacity, stop) = (self.dir.clone(), self.capacity, self.stop.clone());
        let thread = thread::Builder::new().name("index merge".into()).spawn(move || {
            let mut built = Vec::new();
            if let Err(error) = rebuild(&dir, capacity, chunks, &stop, &mut built) {
                tracing::warn!("the index will be merged later: {error:#}");
            }
            built
        });
        match thread {
            Ok(thread) => self.running = Some(RunningMerge { inputs, thread }),
            Err(error) => tracing::warn!("cannot start a thread to merge the index: {error}"),
        }
    }

    pub(super) fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// Picks damaged segments that have an intact chunk. Damaged chunks stay assigned to their
    /// segment until they are sent again.
    fn pick_for_repair(&self, catalog: &SegmentCatalog) -> Vec<SegmentId> {
        let needs_repair = |usage: &Usage| {
            usage.is_damaged
                && Instant::now() >= self.next_repair
                && catalog.assigned_chunks(usage.segment).any(|chunk| !chunk.is_damaged())
        };
        batch(catalog.usage().filter(needs_repair))
    }

    fn pick_for_merge(&mut self, catalog: &SegmentCatalog) -> Vec<SegmentId> {
        let (now, mut cooldowns) = (Instant::now(), std::mem::take(&mut self.cooldowns));
        choose(catalog.usage().filter(|usage| {
            let until = cooldowns.remove(&usage.segment).filter(|&until| until > now);
            self.cooldowns.extend(until.map(|until| (usage.segment, until)));
            until.is_none()
        }))
    }
}

impl Drop for Merger {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        if let Some(running) = self.running.take() {
            let _ = running.thread.join();
        }
    }
}

/// Picks the lowest tier that has `FAN_IN` segments, or else the half-dead segments.
fn choose(segments: impl Iterator<Item = Usage>) -> Vec<SegmentId> {
    let segments: Vec<_> = segments.collect();
    let tier = |usage: &Usage| TIERS.iter().position(|&limit| usage.fill < limit);
    let in_tier =
        |number| Vec::from_iter(segments.iter().filter(|usage| tier(usage) == Some(number)));
    let picked = (0..TIERS.len()).map(in_tier).find(|tier| tier.len() >= FAN_IN);
    let picked =
        picked.unwrap_or_else(|| segments.iter().filter(|usage| usage.is_half_dead).collect());
    batch(picked.into_iter().copied())
}

/// Takes leading segments, up to the size limit of one merge.
fn batch(segments: impl Iterator<Item = Usage>) -> Vec<SegmentId> {
    let mut taken = 0;
    let batch = segments.take_while(|usage| {
        taken += usage.fill;
        taken - usage.fill < MAX_MERGE_FILL
    });
    batch.map(|usage| usage.segment).collect()
}

/// Builds new segments from `chunks`. An unreadable chunk is skipped, and stays assigned to its old
/// segment.
fn rebuild(
    dir: &Path,
    capacity: Capacity,
    chunks: Vec<Arc<StoredChunk>>,
    stop: &AtomicBool,
    built: &mut Vec<Segment>,
) -> Result<()> {
    let mut builder = SegmentBuilder::new(capacity);
    for stored in chunks {
        if stop.load(Ordering::Relaxed) {
            return Ok(());
        }
        match stored.read() {
            Ok(chunk) => builder.add(stored.scope(), &chunk),
            Err(error) => tracing::warn!("an index merge skipped an unreadable chunk: {error:#}"),
        }
        if builder.is_full() {
            built.extend(builder.finish(dir)?);
        }
    }
    built.extend(builder.finish(dir)?);
    Ok(())
}
