//! One file of the journal: a checkpoint of the ledger, and then frames.
//!
//! ```text
//! frame = previous hash | hash | length of commit | length of entries | commit | entries
//! ```
//!
//! Each frame names the hash of the one that it builds on, and only the first whole frame to do so
//! counts. Appending is thus a compare-and-swap, and no process ever holds a lock. Whatever else
//! is in the file (a frame that came second, or was torn by a crash) is passed over, as is all
//! that builds on it.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use brine_common::stored::Format;
use brine_wire::codec;
use brine_wire::events::{Content, EventId};
use serde::{Deserialize, Serialize};

use super::SharedFile;
use super::keys::KeyUse;
use super::ledger::{Change, Ledger, Position};

const FORMAT: Format = Format::OUTBOX;

type Hash = [u8; 16];

/// What the checkpoint builds on.
const ROOT: Hash = [0; 16];

/// An event as it is stored.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) id: EventId,
    /// The `bytes` of the position after it.
    pub(super) bytes: u64,
    /// When it was queued, by the ledger's clock.
    pub(super) at: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) one_master: bool,
    pub(super) content: Content,
}

impl Position {
    pub(super) fn then(self, entry: &Entry) -> Self {
        Self { mark: self.mark.then(entry.id), bytes: entry.bytes }
    }
}

/// Consecutive events, and the place before them.
pub(super) struct Run {
    pub(super) start: Position,
    pub(super) entries: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
struct Commit {
    /// Lets a writer tell its own frame from an equal one, and keeps hashes from being foreseen.
    nonce: u64,
    changes: Vec<Change>,
}

pub(super) struct Segment<F> {
    pub(super) file: F,
    /// As of the last frame read.
    pub(super) ledger: Ledger,
    pub(super) keys: Vec<KeyUse>,
    pub(super) sealed: bool,
    /// The bytes of all frames, without the checkpoint.
    pub(super) len: u64,
    hash: Hash,
    /// The offset after the last frame read.
    end: u64,
    /// For each frame with events: the place before them, and where they lie in the file.
    runs: Vec<(Position, Range<u64>)>,
}

impl<F: SharedFile> Segment<F> {
    /// The content of a new segment.
    pub(super) fn checkpoint(ledger: &Ledger) -> Vec<u8> {
        [FORMAT.header().as_bytes(), &Frame::write(ROOT, &codec::encode(ledger), &[]).1].concat()
    }

    pub(super) fn load(file: F) -> Result<Self> {
        let bytes = file.read(0..u64::MAX)?;
        let body = FORMAT.strip(&bytes)?;
        let Frame { hash, commit, len, .. } = Frame::parse(body, ROOT).context("it is damaged")?;
        let (ledger, end) = (codec::decode(commit)?, bytes.len() - body.len() + len);
        let (keys, runs) = (Vec::new(), Vec::new());
        let mut segment =
            Self { file, ledger, keys, sealed: false, len: 0, hash, end: end as u64, runs };
        segment.replay(&bytes[end..])?;
        Ok(segment)
    }

    /// Reads the frames that were added since the last call. Returns the hash of the first.
    pub(super) fn catch_up(&mut self) -> Result<Option<Hash>> {
        let bytes = self.file.read(self.end..u64::MAX)?;
        self.replay(&bytes)
    }

    /// Returns false if another process came first. The changes then count for nothing.
    pub(super) fn append(
        &mut self,
        nonce: u64,
        changes: Vec<Change>,
        entries: &[u8],
    ) -> Result<bool> {
        let (hash, frame) =
            Frame::write(self.hash, &codec::encode(&Commit { nonce, changes }), entries);
        // A race that is lost already need not leave a dead frame in the file.
        if self.catch_up()?.is_some() {
            return Ok(false);
        }
        self.file.append(&frame)?;
        let first = self.catch_up()?;
        ensure!(first.is_some(), "what was written cannot be read back");
        Ok(first == Some(hash))
    }

    /// The events from number `from` on: all of one frame, and of further ones within `limit` bytes.
    pub(super) fn read(&self, from: u64, limit: u64) -> Result<Option<Run>> {
        if from >= self.ledger.head.count() {
            return Ok(None);
        }
        let first = self.runs.partition_point(|(start, _)| start.count() <= from).saturating_sub(1);
        let Some((start, place)) = self.runs.get(first) else { return Ok(None) };
        let (mut start, offset) = (*start, place.start);
        let runs = &self.runs[first..];
        let runs = &runs[..runs.partition_point(|(_, place)| place.end - offset <= limit).max(1)];
        let bytes = self.file.read(offset..runs[runs.len() - 1].1.end)?;
        let mut entries = Vec::new();
        for (_, place) in runs {
            let run = bytes.get((place.start - offset) as usize..(place.end - offset) as usize);
            entries.extend(codec::decode::<Vec<Entry>>(run.context("it was cut short")?)?);
        }
        let passed = entries.len().min(from.saturating_sub(start.count()) as usize);
        entries.drain(..passed).for_each(|entry| start = start.then(&entry));
        Ok(Some(Run { start, entries }))
    }

    fn replay(&mut self, mut bytes: &[u8]) -> Result<Option<Hash>> {
        let mut first = None;
        while !self.sealed
            && let Some((skipped, frame)) = Frame::find(bytes, self.hash)
        {
            let Commit { changes, .. } = codec::decode(frame.commit)?;
            self.end += (skipped + frame.len) as u64;
            for change in changes {
                if let Change::Queued { keys, .. } = &change {
                    self.keys.extend(keys);
                    self.runs.push((self.ledger.head, self.end - frame.entries as u64..self.end));
                }
                self.sealed |= matches!(change, Change::Sealed);
                self.ledger.apply(&change);
            }
            self.len += frame.len as u64;
            self.ledger.written += frame.len as u64;
            self.hash = frame.hash;
            first.get_or_insert(frame.hash);
            bytes = &bytes[skipped + frame.len..];
        }
        Ok(first)
    }
}

struct Frame<'a> {
    hash: Hash,
    commit: &'a [u8],
    /// The length of the entries, with which the frame ends.
    entries: usize,
    len: usize,
}

impl<'a> Frame<'a> {
    fn write(previous: Hash, commit: &[u8], entries: &[u8]) -> (Hash, Vec<u8>) {
        let [a, b] = [commit, entries].map(|part| (part.len() as u32).to_le_bytes());
        let mut frame = [&previous[..], &ROOT, &a, &b, commit, entries].concat();
        let hash = chain(previous, &frame[2 * ROOT.len()..]);
        frame[ROOT.len()..][..hash.len()].copy_from_slice(&hash);
        (hash, frame)
    }

    /// The first whole frame that builds on `previous`, and how many bytes lie before it.
    fn find(bytes: &'a [u8], previous: Hash) -> Option<(usize, Self)> {
        let at = |start| Some((start, Self::parse(&bytes[start..], previous)?));
        at(0).or_else(|| memchr::memchr_iter(previous[0], bytes).find_map(at))
    }

    fn parse(bytes: &'a [u8], previous: Hash) -> Option<Self> {
        let (&hash, hashed) = bytes.strip_prefix(&previous)?.split_first_chunk()?;
        let (commit, rest) = hashed.split_first_chunk()?;
        let (entries, rest) = rest.split_first_chunk()?;
        let [commit, entries] = [commit, entries].map(|len| u32::from_le_bytes(*len) as usize);
        let after = rest.get(commit..)?.get(entries..)?.len();
        let whole = chain(previous, &hashed[..hashed.len() - after]) == hash;
        whole.then(|| Self { hash, commit: &rest[..commit], entries, len: bytes.len() - after })
    }
}

fn chain(previous: Hash, bytes: &[u8]) -> Hash {
    let hash = blake3::Hasher::new().update(&previous).update(bytes).finalize();
    *hash.as_bytes().first_chunk().expect("a hash has 32 bytes")
}
