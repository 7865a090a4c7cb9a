//! One file of the journal: a checkpoint of the outbox's state, followed by frames.
//!
//! ```text
//! frame = previous hash | hash | length of commit | length of entries | commit | entries
//! ```
//!
//! Each frame names the hash of the one that it builds on, and only the first whole frame to do so
//! counts. Appending is thus a compare-and-swap, and no process ever holds a lock. Whatever else
//! is in the file (a frame that came second, or was torn by a crash) is ignored, as is everything
//! that builds on it.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use brine_runtime::storage::Format;
use brine_wire::codec;
use brine_wire::minion::events::{EventContent, EventId};
use serde::{Deserialize, Serialize};

use super::SharedFile;
use super::keys::KeyUse;
use super::state::{Change, OutboxState, Position};

const FORMAT: Format = Format::OUTBOX;

type Hash = [u8; 16];

/// The previous hash of the checkpoint frame.
const ROOT: Hash = [0; 16];

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct StoredEvent {
    pub(super) id: EventId,
    /// The [`Position::bytes`] of the position after this event.
    pub(super) bytes: u64,
    /// When the event was queued, by the outbox's clock.
    pub(super) at: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) one_master: bool,
    pub(super) content: EventContent,
}

impl Position {
    pub(super) fn after(self, entry: &StoredEvent) -> Self {
        Self { offset: self.offset.advanced_by(entry.id), bytes: entry.bytes }
    }
}

/// Consecutive events, and the position before the first.
pub(super) struct EventRun {
    pub(super) start: Position,
    pub(super) entries: Vec<StoredEvent>,
}

#[derive(Serialize, Deserialize)]
struct Commit {
    /// Lets a writer recognize its own frame among identical ones, and makes hashes unpredictable.
    nonce: u64,
    changes: Vec<Change>,
}

pub(super) struct Segment<F> {
    pub(super) file: F,
    /// The state as of the last frame read.
    pub(super) state: OutboxState,
    pub(super) keys: Vec<KeyUse>,
    pub(super) sealed: bool,
    /// The total size of the frames, excluding the checkpoint.
    pub(super) len: u64,
    last_hash: Hash,
    /// The offset after the last frame read.
    end: u64,
    /// For each frame with events: the position before them, and their byte range in the file.
    runs: Vec<(Position, Range<u64>)>,
}

impl<F: SharedFile> Segment<F> {
    /// Encodes the initial content of a new segment.
    pub(super) fn checkpoint(state: &OutboxState) -> Vec<u8> {
        [FORMAT.header().as_bytes(), &Frame::write(ROOT, &codec::encode(state), &[]).1].concat()
    }

    pub(super) fn load(file: F) -> Result<Self> {
        let bytes = file.read(0..u64::MAX)?;
        Self::parse(file, &bytes)
    }

    /// `bytes` is the whole of `file`. Fails only if it is damaged or in another format.
    pub(super) fn parse(file: F, bytes: &[u8]) -> Result<Self> {
        let body = FORMAT.strip(bytes)?;
        let Frame { hash: last_hash, commit, len, .. } =
            Frame::parse(body, ROOT).context("it is damaged")?;
        let (state, end) = (codec::decode(commit)?, bytes.len() - body.len() + len);
        let (keys, runs) = (Vec::new(), Vec::new());
        let mut segment =
            Self { file, state, keys, sealed: false, len: 0, last_hash, end: end as u64, runs };
        segment.replay(&bytes[end..])?;
        Ok(segment)
    }

    /// Reads the frames that were added since the last call. Returns the hash of the first.
    pub(super) fn catch_up(&mut self) -> Result<Option<Hash>> {
        let bytes = self.file.read(self.end..u64::MAX)?;
        self.replay(&bytes)
    }

    /// Appends a frame. Returns false if another process appended first, in which case the changes
    /// have no effect.
    pub(super) fn append(
        &mut self,
        nonce: u64,
        changes: Vec<Change>,
        entries: &[u8],
    ) -> Result<bool> {
        let (hash, frame) =
            Frame::write(self.last_hash, &codec::encode(&Commit { nonce, changes }), entries);
        // If the race is already lost, avoid leaving a dead frame in the file.
        if self.catch_up()?.is_some() {
            return Ok(false);
        }
        self.file.append(&frame)?;
        let first = self.catch_up()?;
        ensure!(first.is_some(), "what was written cannot be read back");
        Ok(first == Some(hash))
    }

    /// Reads the events from number `from`: the rest of its frame, and further frames up to `limit`
    /// bytes.
    pub(super) fn read(&self, from: u64, limit: u64) -> Result<Option<EventRun>> {
        if from >= self.state.head.count() {
            return Ok(None);
        }
        let first = self.runs.partition_point(|(start, _)| start.count() <= from).saturating_sub(1);
        let Some((start, range)) = self.runs.get(first) else { return Ok(None) };
        let (mut start, offset) = (*start, range.start);
        let runs = &self.runs[first..];
        let runs = &runs[..runs.partition_point(|(_, range)| range.end - offset <= limit).max(1)];
        let bytes = self.file.read(offset..runs[runs.len() - 1].1.end)?;
        let mut entries = Vec::new();
        for (_, range) in runs {
            let run = bytes.get((range.start - offset) as usize..(range.end - offset) as usize);
            entries.extend(codec::decode::<Vec<StoredEvent>>(run.context("it was cut short")?)?);
        }
        let skipped = entries.len().min(from.saturating_sub(start.count()) as usize);
        entries.drain(..skipped).for_each(|entry| start = start.after(&entry));
        Ok(Some(EventRun { start, entries }))
    }

    fn replay(&mut self, mut bytes: &[u8]) -> Result<Option<Hash>> {
        let mut first = None;
        while !self.sealed
            && let Some((skipped, frame)) = Frame::find(bytes, self.last_hash)
        {
            let Commit { changes, .. } = codec::decode(frame.commit)?;
            self.end += (skipped + frame.len) as u64;
            for change in changes {
                if let Change::Queued { keys, .. } = &change {
                    self.keys.extend(keys);
                    self.runs
                        .push((self.state.head, self.end - frame.entries_len as u64..self.end));
                }
                self.sealed |= matches!(change, Change::Sealed);
                self.state.apply(&change);
            }
            self.len += frame.len as u64;
            self.state.written += frame.len as u64;
            self.last_hash = frame.hash;
            first.get_or_insert(frame.hash);
            bytes = &bytes[skipped + frame.len..];
        }
        Ok(first)
    }
}

struct Frame<'a> {
    hash: Hash,
    commit: &'a [u8],
    /// The length of the entries, which end the frame.
    entries_len: usize,
    len: usize,
}

impl<'a> Frame<'a> {
    fn write(previous: Hash, commit: &[u8], entries: &[u8]) -> (Hash, Vec<u8>) {
        let [a, b] = [commit, entries].map(|part| (part.len() as u32).to_le_bytes());
        let mut frame = [&previous[..], &ROOT, &a, &b, commit, entries].concat();
        let hash = chain_hash(previous, &frame[2 * ROOT.len()..]);
        frame[ROOT.len()..][..hash.len()].copy_from_slice(&hash);
        (hash, frame)
    }

    /// Finds the first intact frame that follows the hash `previous`. Returns its offset too.
    fn find(bytes: &'a [u8], previous: Hash) -> Option<(usize, Self)> {
        let at = |start| Some((start, Self::parse(&bytes[start..], previous)?));
        at(0).or_else(|| memchr::memchr_iter(previous[0], bytes).find_map(at))
    }

    fn parse(bytes: &'a [u8], previous: Hash) -> Option<Self> {
        let (&hash, hashed) = bytes.strip_prefix(&previous)?.split_first_chunk()?;
        let (commit, rest) = hashed.split_first_chunk()?;
        let (entries, rest) = rest.split_first_chunk()?;
        let [commit, entries_len] = [commit, entries].map(|len| u32::from_le_bytes(*len) as usize);
        let after = rest.get(commit..)?.get(entries_len..)?.len();
        let is_valid = chain_hash(previous, &hashed[..hashed.len() - after]) == hash;
        is_valid.then(|| Self {
            hash,
            commit: &rest[..commit],
            entries_len,
            len: bytes.len() - after,
        })
    }
}

fn chain_hash(previous: Hash, bytes: &[u8]) -> Hash {
    let hash = blake3::Hasher::new().update(&previous).update(bytes).finalize();
    *hash.as_bytes().first_chunk().expect("a hash has 32 bytes")
}
