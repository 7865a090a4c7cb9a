//! The background thread that indexes chunks as they arrive, while the registry waits for the disk.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use brine_wire::{Chunk, ChunkHash, Scope};

use super::builder::{Capacity, SegmentBuilder};
use super::catalog::SegmentCatalog;
use super::segment::Segment;
use crate::chunks::StoredChunk;

/// Maximum unpacked bytes queued for the thread. Beyond this, `add` blocks.
const QUEUE_BYTES: usize = 16 << 20;

enum Work {
    Add(Scope, Chunk),
    Flush,
}

enum Report {
    Added { bytes: usize },
    Built(Vec<ChunkHash>, Result<Option<Box<Segment>>>),
    Flushed,
}

pub(super) struct Staging {
    worker: Option<(Sender<Work>, JoinHandle<()>)>,
    reports: Receiver<Report>,
    queued_bytes: usize,
    /// The chunks that were sent to the thread and are not yet in the catalog.
    in_flight: HashMap<ChunkHash, Weak<StoredChunk>>,
    failure: Option<String>,
}

impl Staging {
    pub(super) fn start(dir: PathBuf, capacity: Capacity) -> Result<Self> {
        let ((work, requests), (report_sender, reports)) = (mpsc::channel(), mpsc::channel());
        let thread = thread::Builder::new()
            .name("index".into())
            .spawn(move || build(&dir, capacity, &requests, &report_sender))
            .context("cannot start the index's thread")?;
        let (worker, in_flight) = (Some((work, thread)), HashMap::new());
        Ok(Self { worker, reports, queued_bytes: 0, in_flight, failure: None })
    }

    /// Like [`SegmentCatalog::refresh_handle`], for a chunk that is in flight.
    pub(super) fn refresh_handle(&mut self, chunk: &Arc<StoredChunk>) -> bool {
        let handle = self.in_flight.get_mut(&chunk.name().hash);
        handle.map(|handle| *handle = Arc::downgrade(chunk)).is_some()
    }

    pub(super) fn add(
        &mut self,
        stored: &Arc<StoredChunk>,
        chunk: Chunk,
        catalog: &mut SegmentCatalog,
    ) {
        while self.queued_bytes > QUEUE_BYTES
            && let Ok(report) = self.reports.recv()
        {
            self.handle_report(report, catalog);
        }
        self.queued_bytes += chunk.unpacked_len();
        self.in_flight.insert(stored.name().hash, Arc::downgrade(stored));
        self.send(Work::Add(stored.scope().clone(), chunk));
    }

    /// Moves finished segments into the catalog.
    pub(super) fn collect(&mut self, catalog: &mut SegmentCatalog) {
        while let Ok(report) = self.reports.try_recv() {
            self.handle_report(report, catalog);
        }
    }

    /// Blocks until every added chunk is in the catalog, or has [failed](Self::failure).
    pub(super) fn flush(&mut self, catalog: &mut SegmentCatalog) {
        self.send(Work::Flush);
        while let Some(report) = self.reports.recv().ok().filter(|r| !matches!(r, Report::Flushed))
        {
            self.handle_report(report, catalog);
        }
    }

    /// The most recent reason why chunks failed to reach the catalog.
    pub(super) fn failure(&self) -> &str {
        self.failure.as_deref().unwrap_or("the index's thread has stopped")
    }

    /// Whether the thread holds memory only for chunks that are no longer referenced.
    pub(super) fn is_abandoned(&self) -> bool {
        !self.in_flight.is_empty() && self.in_flight.values().all(|chunk| chunk.strong_count() == 0)
    }

    fn handle_report(&mut self, report: Report, catalog: &mut SegmentCatalog) {
        match report {
            Report::Added { bytes } => self.queued_bytes -= bytes,
            Report::Built(_, Ok(Some(segment))) => {
                catalog.add(*segment, |hash| self.in_flight.remove(&hash));
            }
            Report::Built(lost, Err(error)) => {
                lost.iter().for_each(|hash| drop(self.in_flight.remove(hash)));
                self.failure = Some(format!("{error:#}"));
            }
            Report::Built(_, Ok(None)) | Report::Flushed => {}
        }
    }

    /// If the thread has stopped, the work is dropped and its chunks never reach the catalog.
    fn send(&self, work: Work) {
        if let Some((sender, _)) = &self.worker {
            let _ = sender.send(work);
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if let Some((work, thread)) = self.worker.take() {
            drop(work);
            let _ = thread.join();
        }
    }
}

fn build(
    dir: &Path,
    capacity: Capacity,
    requests: &Receiver<Work>,
    report_sender: &Sender<Report>,
) {
    let (mut builder, mut added) = (SegmentBuilder::new(capacity), Vec::new());
    let report = |report| drop(report_sender.send(report));
    for work in requests {
        let is_flush = matches!(work, Work::Flush);
        if let Work::Add(scope, chunk) = work {
            builder.add(&scope, &chunk);
            added.push(chunk.name().hash);
            report(Report::Added { bytes: chunk.unpacked_len() });
        }
        if is_flush || builder.is_full() {
            let segment = builder.finish(dir).map(|segment| segment.map(Box::new));
            report(Report::Built(std::mem::take(&mut added), segment));
        }
        if is_flush {
            report(Report::Flushed);
        }
    }
}
