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

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::time::Duration;

    use brine_runtime::database::Storage;
    use brine_wire::minion::events::{ClockReading, EventId, EventKey};
    use redb::backends::InMemoryBackend;

    use super::*;
    use crate::{LogInput, MasterEvent, Recipients, Retention};

    struct Member {
        store: Store,
        run: u64,
        end: u64,
    }

    impl Member {
        fn new(run: u64) -> Self {
            let storage = Storage::new("log".into(), |builder| {
                Ok(builder.create_with_backend(InMemoryBackend::new())?)
            });
            let retention = Retention { bytes: 1 << 30, age: Duration::from_secs(60) };
            let mut member = Self { store: Store::open(storage, retention).unwrap(), run, end: 0 };
            member.commit(&[]);
            member
        }

        fn commit(&mut self, inputs: &[LogInput]) {
            let now = ClockReading { run: self.run, steady: 0, wall: 0 };
            self.end = self.store.commit(now, inputs).unwrap().end;
        }

        fn publish(&mut self, tag: String, recipients: Recipients) {
            let event = MasterEvent::new(EventId::new(0, random()), tag, true.into()).unwrap();
            self.commit(&[LogInput::Master(event.with_recipients(recipients))]);
        }

        /// Reads up to `count` events as a client does. `None` if the cursors are refused.
        fn read(&self, cursors: &mut Vec<LogCursor>, count: u64) -> Option<Vec<String>> {
            let (start, overlap) = self.store.resume(cursors).unwrap()?;
            let span = self.store.read_span(start.seq, self.end.min(start.seq + count)).unwrap();
            let found = self.store.find_in(&overlap, &span.events).unwrap();
            *cursors = overlap.cursors_after(span.until.seq).chain([span.until]).collect();
            let new = span.events.into_iter().zip(found).filter(|(_, is_found)| !is_found);
            Some(new.map(|(event, _)| event.tag).filter(|tag| tag.starts_with("app/")).collect())
        }
    }

    fn copy(members: &mut [Member], from: usize, to: usize, is_recorded: bool) {
        let (peer, source) = (format!("m{from}").parse().unwrap(), &members[from]);
        let after = members[to].store.peer_cursor(&peer).unwrap();
        let after = source.store.resolve_cursor(after).unwrap();
        let mut batch = source.store.read_batch(after, source.end).unwrap();
        batch.order.take_if(|_| !is_recorded);
        members[to].commit(&[LogInput::Replicate { peer, batch, is_history: false }]);
    }

    #[test]
    fn a_client_that_moves_at_random_gets_each_replicated_event_once() {
        for seed in 0..4 {
            let (mut rng, mut members) =
                (fastrand::Rng::with_seed(seed), [1, 2, 3].map(Member::new));
            let (mut sent, mut seen, mut cursors) = (BTreeSet::new(), Vec::new(), Vec::new());
            for step in 0..2000 {
                let (one, tag) = (rng.usize(..3), format!("app/{}", step / 8));
                match rng.u8(..20) {
                    0 => members[one].publish("local".into(), Recipients::Local),
                    // Members may log one key under different ids.
                    1..8 => {
                        let key = EventKey::new(&tag);
                        members[one].publish(tag.clone(), Recipients::Cluster(Some(key)));
                        sent.insert(tag);
                    }
                    8..16 => copy(&mut members, one, (one + rng.usize(1..3)) % 3, true),
                    16 if rng.u8(..8) == 0 => {
                        members[one].run += 3;
                        members[one].commit(&[]);
                    }
                    // With every other seed the client starts late, when checkpoints are sparse.
                    _ if seed % 2 == 1 && step < 1500 => {}
                    _ => seen.extend(
                        members[one].read(&mut cursors, rng.u64(..20)).into_iter().flatten(),
                    ),
                }
            }
            (1..3).for_each(|from| copy(&mut members, from, 0, true));
            seen.extend(members[0].read(&mut cursors, 9999).unwrap());
            seen.sort();
            assert_eq!(seen, Vec::from_iter(sent), "seed {seed}");
        }
    }

    #[test]
    fn a_cursor_from_before_the_order_was_recorded_is_refused() {
        let mut members = [1, 2].map(Member::new);
        let publish = |members: &mut [Member], tag: &str, is_recorded| {
            members[0].publish(tag.into(), Recipients::Cluster(None));
            copy(members, 0, 1, is_recorded);
            copy(members, 1, 0, true);
            vec![members[0].store.cursor(members[0].end).unwrap()]
        };
        let mut early = publish(&mut members, "app/a", false);
        publish(&mut members, "app/b", true);
        let mut late = publish(&mut members, "app/c", true);
        publish(&mut members, "app/d", true);
        assert_eq!(members[1].read(&mut early, 9), None);
        assert_eq!(members[1].read(&mut late, 9).unwrap(), ["app/d"]);
    }
}
