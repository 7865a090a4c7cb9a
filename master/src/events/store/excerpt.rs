//! The log as a peer reads it, and this master's bookmarks in its peers' logs.

use anyhow::Result;
use brine_wire::MemberId;
use brine_wire::events::{Bookmark, Entry, EventKey, Excerpt, Step};
use redb::{ReadableTable, TableDefinition, WriteTransaction};

use super::row::{EVENTS, Origin, STUBS};
use super::{Store, body};

/// By the peer's id.
pub(super) const BOOKMARKS: TableDefinition<&str, (u64, u64)> = TableDefinition::new("bookmarks");

/// How much of the log one excerpt covers, give or take an event.
const EXCERPT_BYTES: usize = 1 << 20;

/// The most that an entry takes in a message beside its text.
const ENTRY_BYTES: usize = 160;

impl Store {
    /// What follows `after`, up to `end` at most, which must have been committed.
    pub(crate) fn excerpt(&self, after: Option<Bookmark>, end: Bookmark) -> Result<Excerpt> {
        let span = place(after, end) + 1..=end.seq;
        self.database.read(|transaction| {
            let (events, stubs) = (transaction.open_table(EVENTS)?, transaction.open_table(STUBS)?);
            let mut excerpt = Excerpt { entries: Vec::new(), until: end, last: end.seq };
            let mut bytes = 0;
            let mut is_full = |text: usize| {
                bytes += ENTRY_BYTES + text;
                bytes >= EXCERPT_BYTES
            };
            // Every stub lies before the first event.
            for stub in stubs.range(span.clone())? {
                let (seq, origin) = stub?;
                let origin = Origin::load(origin.value());
                excerpt.entries.push(entry(origin, Step::Gap { count: origin.lost })?);
                if is_full(origin.minion.len()) {
                    excerpt.until.seq = seq.value();
                    return Ok(excerpt);
                }
            }
            for row in events.range(span)? {
                let (seq, row) = row?;
                let (_, _, key, tag, json, origin) = row.value();
                if let Some(origin) = origin.map(Origin::load) {
                    let step = match origin.lost {
                        0 => Step::Event {
                            tag: tag.to_owned(),
                            fields: body::fields(json).to_owned(),
                            key: key.map(|key| EventKey(key.to_be_bytes())),
                        },
                        count => Step::Gap { count },
                    };
                    excerpt.entries.push(entry(origin, step)?);
                }
                if is_full(tag.len() + json.len()) {
                    excerpt.until.seq = seq.value();
                    break;
                }
            }
            Ok(excerpt)
        })
    }

    /// How far this master has copied a peer's log.
    pub(crate) fn bookmark(&self, peer: &MemberId) -> Result<Option<Bookmark>> {
        self.database.read(|transaction| {
            let bookmarks = transaction.open_table(BOOKMARKS)?;
            let row = bookmarks.get(peer.as_str())?;
            Ok(row.map(|row| row.value()).map(|(log, seq)| Bookmark { log, seq }))
        })
    }
}

/// The `seq` that a peer's bookmark stands for in the log that ends at `end`.
pub(crate) fn place(bookmark: Option<Bookmark>, end: Bookmark) -> u64 {
    bookmark.filter(|at| at.log == end.log && at.seq <= end.seq).map_or(0, |at| at.seq)
}

pub(super) fn save_bookmark(
    transaction: &WriteTransaction,
    peer: &MemberId,
    Bookmark { log, seq }: Bookmark,
) -> Result<()> {
    transaction.open_table(BOOKMARKS)?.insert(peer.as_str(), (log, seq))?;
    Ok(())
}

fn entry(Origin { minion, stream, mark, .. }: Origin, step: Step) -> Result<Entry> {
    Ok(Entry { minion: minion.parse()?, stream, mark, step })
}
