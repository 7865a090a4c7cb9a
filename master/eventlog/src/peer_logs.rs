//! Maps a place in a peer's log to this log, so that a client's stream can move between members.
//!
//! Members log the same events in different orders, so the events before a peer's cursor are not a
//! prefix of this log. They are a prefix, which a checkpoint gives, and some later events, which are
//! known by the `seq` that each has in the peer's log.

use anyhow::Result;
use brine_wire::peer::log::{LogBatch, LogCursor, LogOrder, StreamItem};
use brine_wire::{MemberId, codec, random};
use redb::{ReadableTable, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};

use super::Store;
use super::appender::{Appender, MAX_RUNS, PEER_SEQS, runs};
use super::ingest::gap_id;
use super::reader::{LoggedEvent, continues};
use super::replication::cursor_at;

/// A [`PeerLog`] for each member id.
pub(super) const PEER_LOGS: TableDefinition<&str, &[u8]> = TableDefinition::new("peer_logs");

const MAX_CHECKPOINTS: usize = 64;

/// A peer's log, as far as it has been read without a break.
#[derive(Serialize, Deserialize)]
struct PeerLog {
    /// Its key in [`PEER_SEQS`]. A log that is restored or read anew gets another.
    id: u64,
    /// The runs of the peer that have written it, newest first.
    runs: Vec<u64>,
    read: u64,
    /// The events up to this `seq` of this log may have been read before the break.
    floor: u64,
    checkpoints: Vec<Checkpoint>,
}

/// The peer's log up to `theirs` has every replicated event of this log up to `ours`.
#[derive(Serialize, Deserialize)]
struct Checkpoint {
    theirs: u64,
    ours: u64,
}

/// The events after a stream's start that its client has had from other members.
#[derive(Default)]
pub struct Overlap {
    /// The client's cursors in those members' logs, each with the id of its [`PeerLog`].
    cursors: Vec<(LogCursor, u64)>,
    /// No later event of this log is before those cursors.
    end: u64,
}

impl Overlap {
    pub fn is_empty(&self) -> bool {
        self.cursors.is_empty()
    }

    /// The other members' cursors that still matter to a client which has read up to `seq`.
    pub fn cursors_after(&self, seq: u64) -> impl Iterator<Item = LogCursor> {
        self.cursors.iter().filter(move |_| seq < self.end).map(|(cursor, _)| *cursor)
    }
}

impl Store {
    /// Where a client continues that has read up to each of `cursors`, which may be any members'.
    /// `None` if that cannot be known exactly.
    pub fn resume(&self, cursors: &[LogCursor]) -> Result<Option<(LogCursor, Overlap)>> {
        self.database.read(|transaction| {
            let mut peers = Vec::new();
            for row in transaction.open_table(PEER_LOGS)?.iter()? {
                peers.push(codec::decode::<PeerLog>(row?.1.value())?);
            }
            let end = runs(transaction)?.first().map_or(0, |run| run.last);
            let mut overlap = Overlap { cursors: Vec::new(), end };
            let (mut own, mut covered, mut floor) = (None, 0_u64, 0_u64);
            for &cursor in cursors {
                if continues(transaction, cursor)? {
                    own = Some(cursor);
                    continue;
                }
                let has_cursor =
                    |peer: &&PeerLog| peer.runs.contains(&cursor.run) && cursor.seq <= peer.read;
                let Some(peer) = peers.iter().find(has_cursor) else { return Ok(None) };
                let checkpoint = peer.checkpoints.iter().rfind(|it| it.theirs <= cursor.seq);
                covered = covered.max(checkpoint.map_or(0, |it| it.ours));
                floor = floor.max(peer.floor);
                overlap.cursors.push((cursor, peer.id));
            }
            // A checkpoint passes over local events, so this log's own cursor is better.
            let start = own.map_or_else(|| cursor_at(transaction, covered), Ok)?;
            Ok((start.seq >= floor).then_some((start, overlap)))
        })
    }

    /// Whether each of the events is in the overlap.
    pub fn find_in(&self, overlap: &Overlap, events: &[LoggedEvent]) -> Result<Vec<bool>> {
        self.database.read(|transaction| {
            let (seqs, mut found) = (transaction.open_table(PEER_SEQS)?, vec![false; events.len()]);
            for (event, is_found) in events.iter().zip(&mut found) {
                for &(cursor, peer) in &overlap.cursors {
                    let seq = seqs.get((event.id, peer))?;
                    *is_found |= seq.is_some_and(|seq| seq.value() <= cursor.seq);
                }
            }
            Ok(found)
        })
    }
}

/// Records the order of a batch that has just been ingested.
pub(super) fn record(
    transaction: &WriteTransaction,
    log: &mut Appender,
    member: &MemberId,
    (batch, order): (&LogBatch, &LogOrder),
) -> Result<()> {
    let mut table = transaction.open_table(PEER_LOGS)?;
    let stored = table.get(member.as_str())?.map(|row| codec::decode::<PeerLog>(row.value()));
    let unbroken = stored.transpose()?.filter(|peer| peer.read == order.after);
    let mut peer = unbroken.unwrap_or_else(|| PeerLog {
        id: u64::from_le_bytes(random()),
        runs: Vec::new(),
        read: order.after,
        floor: if order.after == 0 { 0 } else { log.last() },
        checkpoints: Vec::new(),
    });
    for (entry, &seq) in batch.entries.iter().zip(&order.seqs) {
        let (id, key) = match &entry.item {
            StreamItem::Event { key, .. } => (entry.offset.last, *key),
            StreamItem::Gap { .. } => (gap_id(entry.offset), None),
        };
        log.set_peer_seq(id.for_minion(&entry.minion), key, (peer.id, seq))?;
    }
    peer.read = batch.until.seq;
    if !peer.runs.contains(&batch.until.run) {
        peer.runs.insert(0, batch.until.run);
        peer.runs.truncate(MAX_RUNS);
    }
    if let Some(copied) = order.copied.iter().find(|cursor| log.has_reached(**cursor)) {
        peer.add(Checkpoint { theirs: order.end, ours: copied.seq });
    }
    table.insert(member.as_str(), codec::encode(&peer).as_slice())?;
    Ok(())
}

impl PeerLog {
    /// Older checkpoints are kept further apart, so a client that is not far behind rereads little.
    fn add(&mut self, new: Checkpoint) {
        let (all, latest) = (&mut self.checkpoints, new.theirs);
        if all.last().is_none_or(|last| last.theirs < new.theirs && last.ours < new.ours) {
            all.push(new);
        }
        if all.len() > MAX_CHECKPOINTS {
            let gap_for_age = |&index: &usize| {
                let gap = all[index + 1].theirs - all[index - 1].theirs;
                (u128::from(gap) << 32) / u128::from(latest - all[index].theirs)
            };
            let densest = (1..all.len() - 1).min_by_key(gap_for_age).expect("there are many");
            all.remove(densest);
        }
    }
}
