//! The outbox's on-disk log: a sequence of segments, of which only the last is appended to. Opening
//! reads only that one. A segment is removed once all its events have left the queue.
//!
//! Any process may pause or crash between any two steps here without blocking the others.

use anyhow::{Context, Result};
use brine_wire::codec;
use brine_wire::minion::events::{ClockReading, EventKey, StreamId};

use super::keys::{self, KeyUse};
use super::segment::{EventRun, Segment, StoredEvent};
use super::state::{Change, OutboxState};
use super::{QueueIo, SharedFile};

/// How many sealed segments are kept open, for masters that are catching up.
const OPEN_SEGMENTS: usize = 4;

/// The maximum size of one read, unless a single frame is larger.
const READ_BYTES: u64 = 256 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SegmentName {
    index: u64,
    /// The number of the segment's first event.
    first: u64,
}

impl SegmentName {
    fn parse(text: &str) -> Option<Self> {
        let (index, first) = text.strip_prefix("events-")?.split_once('-')?;
        Some(Self { index: index.parse().ok()?, first: first.parse().ok()? })
    }

    fn file_name(self) -> String {
        format!("events-{:08}-{}", self.index, self.first)
    }
}

pub(super) struct Journal<H: QueueIo> {
    pub(super) io: H,
    segment_bytes: u64,
    name: SegmentName,
    current: Segment<H::File>,
    /// How many bytes of the current segment this process knows to be synced.
    synced: u64,
    older: Vec<(SegmentName, Segment<H::File>)>,
    /// No segment can be removed until the floor reaches this event number.
    next_cleanup_at: u64,
}

impl<H: QueueIo> Journal<H> {
    pub(super) fn open(io: H, segment_bytes: u64, now: ClockReading) -> Result<Self> {
        let (name, current) = loop {
            if let Some(found) = open_latest(&io)? {
                break found;
            }
            let checkpoint =
                Segment::<H::File>::checkpoint(&OutboxState::new(StreamId(io.random()), now));
            create_segment(&io, SegmentName { index: 0, first: 0 }, &checkpoint)?;
        };
        Ok(Self {
            io,
            segment_bytes,
            name,
            current,
            synced: 0,
            older: Vec::new(),
            next_cleanup_at: 0,
        })
    }

    pub(super) fn state(&self) -> &OutboxState {
        &self.current.state
    }

    /// The index of the current segment. It changes whenever the key files do.
    pub(super) fn segment_index(&self) -> u64 {
        self.name.index
    }

    /// The latest use of a key in the current segment, which is not yet in the key files.
    pub(super) fn recent_use(&self, key: EventKey) -> Option<KeyUse> {
        self.current.keys.iter().rfind(|used| used.key == key).copied()
    }

    /// Reads what other processes have appended. It writes nothing, so it works on a full disk.
    pub(super) fn refresh(&mut self) -> Result<()> {
        self.current.catch_up().with_context(|| self.name.file_name())?;
        if self.current.sealed
            && segments(&self.io)?.last() > Some(&self.name)
            && let Some((name, segment)) = open_latest(&self.io)?
        {
            (self.name, self.current, self.synced, self.next_cleanup_at) = (name, segment, 0, 0);
        }
        let floor = self.state().floor.count();
        self.older.retain(|(_, segment)| segment.state.head.count() > floor);
        Ok(())
    }

    /// Commits changes that were computed from the current state. Returns false if that state is
    /// stale, and the caller must then refresh and retry.
    pub(super) fn commit(
        &mut self,
        mut changes: Vec<Change>,
        entries: &[StoredEvent],
    ) -> Result<bool> {
        if self.current.sealed {
            self.rotate()?;
            return Ok(false);
        }
        if self.current.len == 0 {
            // The segment's creator may not have synced the directory yet, and syncing the file
            // does not cover its name.
            self.io.sync()?;
        }
        let entries = if entries.is_empty() { Vec::new() } else { codec::encode(entries) };
        if self.current.len + entries.len() as u64 >= self.segment_bytes {
            changes.push(Change::Sealed);
        }
        let nonce = u64::from_le_bytes(self.io.random());
        self.current.append(nonce, changes, &entries).with_context(|| self.name.file_name())
    }

    /// Syncs everything that the state reflects, whichever process wrote it.
    pub(super) fn sync(&mut self) -> Result<()> {
        if self.synced < self.current.len {
            self.current.file.sync().with_context(|| self.name.file_name())?;
            self.synced = self.current.len;
        }
        Ok(())
    }

    /// Reads consecutive events starting at number `from`, or none at the head. The run starts
    /// later if those events are gone, because their segment is damaged or was removed since the
    /// last refresh.
    pub(super) fn read(&mut self, from: u64) -> Result<EventRun> {
        let contains_event = |(name, segment): &(SegmentName, Segment<_>)| {
            (name.first..segment.state.head.count()).contains(&from)
        };
        if let Some((name, segment)) = self.older.iter().find(|open| contains_event(open))
            && let Some(run) = segment.read(from, READ_BYTES).with_context(|| name.file_name())?
        {
            return Ok(run);
        }
        if from < self.name.first {
            let segments = segments(&self.io)?;
            let start = segments.partition_point(|name| name.first <= from).saturating_sub(1);
            for &name in segments[start..].iter().take_while(|&&name| name < self.name) {
                let Some(file) = self.io.open(&name.file_name())? else { continue };
                let bytes = file.read(0..u64::MAX).with_context(|| name.file_name())?;
                let Ok(segment) = Segment::parse(file, &bytes) else { continue };
                if let Some(run) =
                    segment.read(from, READ_BYTES).with_context(|| name.file_name())?
                {
                    self.older.truncate(OPEN_SEGMENTS - 1);
                    self.older.insert(0, (name, segment));
                    return Ok(run);
                }
            }
        }
        let run = self.current.read(from, READ_BYTES).with_context(|| self.name.file_name())?;
        Ok(run.unwrap_or(EventRun { start: self.state().head, entries: Vec::new() }))
    }

    /// Removes segments whose events have all left the queue, expired key files, and temporary
    /// files left by crashes.
    pub(super) fn remove_obsolete(&mut self) -> Result<()> {
        let floor = self.state().floor.count();
        if floor < self.next_cleanup_at {
            return Ok(());
        }
        let files = self.io.list()?;
        let mut segments: Vec<_> =
            files.iter().filter_map(|file| SegmentName::parse(file)).collect();
        segments.retain(|&name| name <= self.name);
        segments.sort_unstable();
        let kept =
            &segments[segments.partition_point(|name| name.first <= floor).saturating_sub(1)..];
        let Some(&oldest) = kept.first() else { return Ok(()) };
        for file in files {
            let is_obsolete = match file.split_once('.') {
                Some((temporary, _)) => {
                    SegmentName::parse(temporary).is_some_and(|name| name < self.name)
                }
                None => SegmentName::parse(&file).is_some_and(|name| name < oldest),
            };
            if is_obsolete || keys::is_expired(&file, self.state().clock) {
                self.sync()?;
                self.io.remove(&file)?;
            }
        }
        self.next_cleanup_at = kept.get(1).map_or(u64::MAX, |next| next.first);
        Ok(())
    }

    /// Starts the next segment. Several processes may do this concurrently or late, and all write
    /// the same bytes.
    fn rotate(&mut self) -> Result<()> {
        self.sync()?;
        keys::file(&self.io, &self.current.keys)?;
        let next = SegmentName { index: self.name.index + 1, first: self.state().head.count() };
        create_segment(&self.io, next, &Segment::<H::File>::checkpoint(self.state()))
    }
}

/// Creates a segment. A stalled process may recreate one that was already removed. That segment is
/// never the latest, so nothing writes to it and it is removed again.
fn create_segment(io: &impl QueueIo, name: SegmentName, checkpoint: &[u8]) -> Result<()> {
    match io.create(&name.file_name(), checkpoint) {
        Err(_) if segments(io)?.last() > Some(&name) => Ok(()),
        outcome => outcome,
    }
}

fn open_latest<H: QueueIo>(io: &H) -> Result<Option<(SegmentName, Segment<H::File>)>> {
    let mut listed = segments(io)?.pop();
    while let Some(name) = listed {
        let file = io.open(&name.file_name())?;
        listed = segments(io)?.pop();
        if listed == Some(name) {
            let segment = file.context("it cannot be opened").and_then(Segment::load);
            return Ok(Some((name, segment.with_context(|| name.file_name())?)));
        }
    }
    Ok(None)
}

fn segments(io: &impl QueueIo) -> Result<Vec<SegmentName>> {
    let mut segments: Vec<_> =
        io.list()?.iter().filter_map(|file| SegmentName::parse(file)).collect();
    segments.sort_unstable();
    Ok(segments)
}
