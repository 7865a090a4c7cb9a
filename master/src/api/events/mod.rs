//! A user's stream of events: those that match a tag and that the user may see, each with a cursor
//! from which a later stream continues.
//!
//! [`subject`] says what an event is about, once for all streams, and [`viewer`] judges that for one
//! user.

mod cursor;
mod subject;
mod viewer;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use brine_access::{Denied, Principal};
use brine_eventlog::Overlap;
use brine_matchers::Pattern;
use brine_runtime::ipc::ReplySink;
use brine_wire::peer::log::LogCursor;
use brine_wire::value::text;
use serde::{Deserialize, Serialize};

use super::Master;
use crate::events::{Batch, Reader, Tail};
use subject::Subject;
use viewer::{Verdict, Viewer};

/// How often a stream says how far it has read, while it has nothing to show.
const POSITION_INTERVAL: Duration = Duration::from_secs(5);

const MOVED: &str = "the event id is another member's, so events that each member logs for itself, \
    such as salt/auth and salt/key, may be missing or repeated here; those of minions, jobs and hooks \
    are exact";

pub(crate) type EventTail = Tail<Vec<Subject>>;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct EventQuery {
    /// A glob.
    pub(crate) tag: Option<String>,
    pub(crate) start: EventStart,
    /// Whether to wait for more at the end of the log.
    pub(crate) follow: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum EventStart {
    Now,
    Oldest,
    After(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum EventItem {
    /// The first item, and the last of a stream that does not follow.
    Position {
        cursor: String,
    },
    Event {
        cursor: String,
        tag: String,
        json: String,
    },
    /// Events were lost before they were read. The user might not have seen any of them.
    Gap {
        cursor: String,
    },
}

pub(super) enum Seen {
    Event {
        cursor: LogCursor,
        /// The minion that sent it.
        sender: Option<String>,
        tag: String,
        json: String,
    },
    /// `count` leaves out events that never reached this log.
    Missed { cursor: LogCursor, count: u64 },
}

pub(super) struct EventStream<'a> {
    master: &'a Master,
    principal: &'a Principal,
    tags: Pattern,
    reader: Reader<Vec<Subject>>,
    overlap: Arc<Overlap>,
    /// How many of the events that are absent from the log are no loss to this stream.
    removed_before: u64,
}

pub(super) async fn send(
    master: &Master,
    principal: &Principal,
    EventQuery { tag, start, follow }: EventQuery,
    sink: ReplySink,
) -> Result<()> {
    let Master { events: log, cluster, .. } = master;
    let (from, overlap) = match &start {
        EventStart::Now => (Some(log.cursor(None).await?), Overlap::default()),
        EventStart::Oldest => (None, Overlap::default()),
        EventStart::After(text) => {
            let (from, overlap) = log.resume(cluster, cursor::parse(text)?).await?;
            (Some(from), overlap)
        }
    };
    if !overlap.is_empty() {
        sink.warn(MOVED.into()).await?;
    }
    let mut stream = EventStream::open(master, principal, tag.as_deref(), from, follow).await?;
    stream.overlap = overlap.into();
    // If this member fails, another can continue only from a cursor up to which it has copied the log.
    let mut copied = stream.seq();
    log.wait_for_peers(cluster, 0..copied).await;
    sink.send(stream.position()).await?;
    let mut last_sent = Instant::now();
    while let Some(seen) = stream.next().await? {
        log.wait_for_peers(cluster, copied..stream.seq()).await;
        copied = stream.seq();
        if seen.is_empty() && last_sent.elapsed() < POSITION_INTERVAL {
            continue;
        }
        if seen.is_empty() {
            sink.send(stream.position()).await?;
        }
        for seen in seen {
            let item = match seen {
                Seen::Event { cursor, tag, json, .. } => {
                    let json = text::standard(&json).into_owned();
                    EventItem::Event { cursor: stream.cursor_text(cursor), tag, json }
                }
                Seen::Missed { cursor, .. } => {
                    EventItem::Gap { cursor: stream.cursor_text(cursor) }
                }
            };
            sink.send(item).await?;
        }
        last_sent = Instant::now();
    }
    sink.send(stream.position()).await
}

impl<'a> EventStream<'a> {
    /// Without `from`, it starts at the oldest event that is kept.
    pub(super) async fn open(
        master: &'a Master,
        principal: &'a Principal,
        tag: Option<&str>,
        from: Option<LogCursor>,
        follow: bool,
    ) -> Result<Self> {
        let log = &master.events;
        let (cursor, removed_before) = match from {
            Some(cursor) => (cursor, 0),
            None => (log.cursor(Some(0)).await?, log.removed_count().await?),
        };
        let (tags, reader) =
            (Pattern::glob(tag.unwrap_or("*")), master.event_tail.reader(log, cursor, follow));
        Ok(Self { master, principal, tags, reader, overlap: Arc::default(), removed_before })
    }

    /// What the user sees of the next batch, which may be nothing. `None` at the end.
    pub(super) async fn next(&mut self) -> Result<Option<Vec<Seen>>> {
        let start = self.reader.cursor.seq;
        let Some(batch) = self.reader.next().await? else { return Ok(None) };
        let rights = self.master.rights(self.principal)?;
        if rights.is_empty() {
            bail!(Denied("no rule is for this user any longer".into()));
        }
        let mut viewer =
            (!rights.is_full()).then(|| Viewer::new(self.master, self.principal, rights));
        let repeats = match self.overlap.cursors_after(start).count() {
            0 => Vec::new(),
            _ => self.master.events.find_in(&self.overlap, &batch).await?,
        };
        let (mut seen, mut position) = (Vec::new(), start);
        for (index, event) in batch.events.iter().enumerate() {
            let cursor = event.cursor;
            if cursor.seq <= start {
                continue;
            }
            let before = LogCursor { seq: cursor.seq - 1, logged: None, ..cursor };
            self.note_absent(&mut seen, before, before.seq - position);
            position = cursor.seq;
            if repeats.get(index) == Some(&true) {
                continue;
            }
            let is_wanted = self.tags.matches(&event.tag)?;
            let verdict = match &mut viewer {
                // The log's own reports of lost events are gaps, whichever tags were asked for.
                _ if !is_wanted && subject::reports_loss(&event.tag) => Verdict::Lost,
                _ if !is_wanted => Verdict::Hidden,
                None => Verdict::Shown,
                Some(viewer) => viewer.judge(&subjects(&batch, self.master).await?[index]).await?,
            };
            let json = match verdict {
                Verdict::Shown => event.json.clone(),
                Verdict::Narrowed(body) => text::encode(&body),
                Verdict::Hidden => continue,
                Verdict::Lost => {
                    add_missed(&mut seen, cursor, u64::from(is_wanted));
                    continue;
                }
            };
            let (sender, tag) = (event.sender.clone(), event.tag.clone());
            seen.push(Seen::Event { cursor, sender, tag, json });
        }
        self.note_absent(&mut seen, batch.until, batch.until.seq - position);
        Ok(Some(seen))
    }

    /// How far the log has been read.
    pub(super) fn seq(&self) -> u64 {
        self.reader.cursor.seq
    }

    fn position(&self) -> EventItem {
        EventItem::Position { cursor: self.cursor_text(self.reader.cursor) }
    }

    fn cursor_text(&self, cursor: LogCursor) -> String {
        cursor::text(self.overlap.cursors_after(cursor.seq).chain([cursor]))
    }

    fn note_absent(&mut self, seen: &mut Vec<Seen>, cursor: LogCursor, count: u64) {
        let expected = count.min(self.removed_before);
        self.removed_before -= expected;
        if count > expected {
            add_missed(seen, cursor, count - expected);
        }
    }
}

fn add_missed(seen: &mut Vec<Seen>, cursor: LogCursor, mut count: u64) {
    if let Some(Seen::Missed { count: earlier, .. }) =
        seen.pop_if(|last| matches!(last, Seen::Missed { .. }))
    {
        count += earlier;
    }
    seen.push(Seen::Missed { cursor, count });
}

/// The subject of each of the batch's events.
async fn subjects<'a>(
    batch: &'a Arc<Batch<Vec<Subject>>>,
    master: &Master,
) -> Result<&'a [Subject]> {
    if !batch.notes.initialized() {
        // A task of its own, since a stream whose client has stalled is no longer polled.
        let (batch, jobs) = (batch.clone(), master.jobs.clone());
        let task = tokio::spawn(async move {
            batch.notes.get_or_init(|| subject::of_all(&batch.events, &jobs)).await;
        });
        task.await?;
    }
    Ok(batch.notes.get().expect("the task has set it"))
}
