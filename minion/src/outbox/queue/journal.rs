//! The outbox's files: a row of segments, of which only the last grows. Opening reads that one
//! alone, and a segment is removed when its events have left the queue.
//!
//! Any process may stop or die between any two steps here, and the others go on.

use anyhow::{Context, Result};
use brine_wire::codec;
use brine_wire::events::{EventKey, Reading, StreamId};

use super::keys::{self, KeyUse};
use super::ledger::{Change, Ledger};
use super::segment::{Entry, Run, Segment};
use super::{Host, SharedFile};

/// How many sealed segments stay open, for masters that are catching up.
const OPEN_SEGMENTS: usize = 4;

/// How much one read returns, unless a single frame has more.
const READ_BYTES: u64 = 256 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Name {
    index: u64,
    /// The number of the first event in it.
    first: u64,
}

impl Name {
    fn parse(text: &str) -> Option<Self> {
        let (index, first) = text.strip_prefix("events-")?.split_once('-')?;
        Some(Self { index: index.parse().ok()?, first: first.parse().ok()? })
    }

    fn text(self) -> String {
        format!("events-{:08}-{}", self.index, self.first)
    }
}

pub(super) struct Journal<H: Host> {
    pub(super) host: H,
    segment_bytes: u64,
    name: Name,
    current: Segment<H::File>,
    /// How much of the current segment this process knows to be on disk.
    synced: u64,
    older: Vec<(Name, Segment<H::File>)>,
    /// No file can be removed before the floor reaches this.
    sweep_at: u64,
}

impl<H: Host> Journal<H> {
    pub(super) fn open(host: H, segment_bytes: u64, now: Reading) -> Result<Self> {
        let (name, current) = loop {
            if let Some(latest) = latest(&host)? {
                break latest;
            }
            let checkpoint =
                Segment::<H::File>::checkpoint(&Ledger::new(StreamId(host.random()), now));
            begin(&host, Name { index: 0, first: 0 }, &checkpoint)?;
        };
        Ok(Self { host, segment_bytes, name, current, synced: 0, older: Vec::new(), sweep_at: 0 })
    }

    pub(super) fn ledger(&self) -> &Ledger {
        &self.current.ledger
    }

    /// Changes whenever the keys on file do.
    pub(super) fn segment(&self) -> u64 {
        self.name.index
    }

    /// The latest use of a key that is not yet on file.
    pub(super) fn recent_use(&self, key: EventKey) -> Option<KeyUse> {
        self.current.keys.iter().rfind(|used| used.key == key).copied()
    }

    /// Takes in what other processes have done. It writes nothing, so it works on a full disk.
    pub(super) fn refresh(&mut self) -> Result<()> {
        self.current.catch_up().with_context(|| self.name.text())?;
        if self.current.sealed
            && names(&self.host)?.last() > Some(&self.name)
            && let Some((name, segment)) = latest(&self.host)?
        {
            (self.name, self.current, self.synced, self.sweep_at) = (name, segment, 0, 0);
        }
        let floor = self.ledger().floor.count();
        self.older.retain(|(_, segment)| segment.ledger.head.count() > floor);
        Ok(())
    }

    /// Makes changes that were decided on the present ledger. Returns false if that is no longer
    /// the latest: the caller then refreshes and decides again.
    pub(super) fn commit(&mut self, mut changes: Vec<Change>, entries: &[Entry]) -> Result<bool> {
        if self.current.sealed {
            self.begin_next()?;
            return Ok(false);
        }
        if self.current.len == 0 {
            // Its maker may not have got this far, and a sync of the file does not cover its name.
            self.host.sync()?;
        }
        let entries = if entries.is_empty() { Vec::new() } else { codec::encode(entries) };
        if self.current.len + entries.len() as u64 >= self.segment_bytes {
            changes.push(Change::Sealed);
        }
        let nonce = u64::from_le_bytes(self.host.random());
        self.current.append(nonce, changes, &entries).with_context(|| self.name.text())
    }

    /// Puts on disk all that the ledger shows, whoever wrote it.
    pub(super) fn sync(&mut self) -> Result<()> {
        if self.synced < self.current.len {
            self.current.file.sync().with_context(|| self.name.text())?;
            self.synced = self.current.len;
        }
        Ok(())
    }

    /// Some events from number `from` on, or none at the head. The run starts later if those are
    /// gone: their file was damaged, or was removed since the last refresh.
    pub(super) fn read(&mut self, from: u64) -> Result<Run> {
        let holds = |(name, segment): &(Name, Segment<_>)| {
            (name.first..segment.ledger.head.count()).contains(&from)
        };
        if let Some((name, segment)) = self.older.iter().find(|open| holds(open))
            && let Some(run) = segment.read(from, READ_BYTES).with_context(|| name.text())?
        {
            return Ok(run);
        }
        if from < self.name.first {
            let names = names(&self.host)?;
            let start = names.partition_point(|name| name.first <= from).saturating_sub(1);
            for &name in names[start..].iter().take_while(|&&name| name < self.name) {
                let Some(file) = self.host.open(&name.text())? else { continue };
                let segment = match Segment::load(file) {
                    Ok(segment) => segment,
                    Err(error) if error.is::<std::io::Error>() => {
                        return Err(error.context(name.text()));
                    }
                    Err(_) => continue,
                };
                if let Some(run) = segment.read(from, READ_BYTES).with_context(|| name.text())? {
                    self.older.truncate(OPEN_SEGMENTS - 1);
                    self.older.insert(0, (name, segment));
                    return Ok(run);
                }
            }
        }
        let run = self.current.read(from, READ_BYTES).with_context(|| self.name.text())?;
        Ok(run.unwrap_or(Run { start: self.ledger().head, entries: Vec::new() }))
    }

    /// Removes the segments whose events have all left, and what crashes left beside them.
    pub(super) fn sweep(&mut self) -> Result<()> {
        let floor = self.ledger().floor.count();
        if floor < self.sweep_at {
            return Ok(());
        }
        let files = self.host.list()?;
        let mut names: Vec<_> = files.iter().filter_map(|file| Name::parse(file)).collect();
        names.retain(|&name| name <= self.name);
        names.sort_unstable();
        let kept = &names[names.partition_point(|name| name.first <= floor).saturating_sub(1)..];
        let Some(&oldest) = kept.first() else { return Ok(()) };
        for file in files {
            let spent = match file.split_once('.') {
                Some((draft, _)) => Name::parse(draft).is_some_and(|name| name < self.name),
                None => Name::parse(&file).is_some_and(|name| name < oldest),
            };
            if spent || keys::is_spent(&file, self.ledger().clock) {
                self.sync()?;
                self.host.remove(&file)?;
            }
        }
        self.sweep_at = kept.get(1).map_or(u64::MAX, |next| next.first);
        Ok(())
    }

    /// Several processes may do this at once, or late. They all write the same.
    fn begin_next(&mut self) -> Result<()> {
        self.sync()?;
        keys::file(&self.host, &self.current.keys)?;
        let next = Name { index: self.name.index + 1, first: self.ledger().head.count() };
        begin(&self.host, next, &Segment::<H::File>::checkpoint(self.ledger()))
    }
}

/// A process that was held up may make a segment again that has come and gone. That one is never
/// the latest, so nobody writes to it, and it is swept.
fn begin(host: &impl Host, name: Name, checkpoint: &[u8]) -> Result<()> {
    match host.create(&name.text(), checkpoint) {
        Err(_) if names(host)?.last() > Some(&name) => Ok(()),
        outcome => outcome,
    }
}

fn latest<H: Host>(host: &H) -> Result<Option<(Name, Segment<H::File>)>> {
    let mut listed = names(host)?.pop();
    while let Some(name) = listed {
        let file = host.open(&name.text())?;
        listed = names(host)?.pop();
        if listed == Some(name) {
            let segment = file.context("it cannot be opened").and_then(Segment::load);
            return Ok(Some((name, segment.with_context(|| name.text())?)));
        }
    }
    Ok(None)
}

fn names(host: &impl Host) -> Result<Vec<Name>> {
    let mut names: Vec<_> = host.list()?.iter().filter_map(|file| Name::parse(file)).collect();
    names.sort_unstable();
    Ok(names)
}
