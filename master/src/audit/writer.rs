//! The thread that writes the audit log, with one commit for each group of entries.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::WarnOnce;
use brine_runtime::locked::Locked;
use brine_wire::codec;
use brine_wire::peer::audit::AuditCursor;
use serde_bytes::ByteBuf;
use tokio::sync::watch;

use super::entry::{Budget, Entry};
use super::store::{Committed, Retention, Store};
use super::strangers::Strangers;
use super::{AuditSettings, Unwritable};
use crate::data_dir::disk;
use crate::metrics;

/// How often the repeats of strangers are logged, and entries expire.
pub(super) const INTERVAL: Duration = Duration::from_secs(5);

/// How many entries wait in memory for a disk that cannot be written.
const MAX_UNSAVED: usize = 10_000;

/// How much older the entries can get while the master is stopped, in microseconds. A clock that is
/// wrong at startup therefore does not empty the log.
const MAX_DOWNTIME: u64 = 86_400_000_000;

pub(super) type Done = Box<dyn FnOnce(Result<(), Unwritable>) + Send>;

#[derive(Default)]
pub(super) struct Command {
    pub(super) entries: Vec<Entry>,
    /// The entries are true even if the commit fails, so they are kept for a later one.
    pub(super) is_retried: bool,
    /// A peer's entries.
    pub(super) copies: Vec<ByteBuf>,
    pub(super) cursor: Option<(String, AuditCursor)>,
    /// Also log the repeats of strangers.
    pub(super) flushes: bool,
    pub(super) done: Option<Done>,
}

#[derive(Clone, Default)]
pub(super) struct Status {
    pub(super) end: u64,
    pub(super) unsaved: usize,
    /// When actions were last removed for lack of room, and whose.
    pub(super) evicted: Option<(Instant, String)>,
}

pub(super) struct Writer {
    store: Arc<Store>,
    dir: PathBuf,
    settings: AuditSettings,
    member: String,
    strangers: Arc<Mutex<Strangers>>,
    status: watch::Sender<Status>,
    state: Committed,
    unsaved: Vec<ByteBuf>,
    last_time: u64,
    interval_start: Instant,
    /// The time by which entries expire, and when it was last advanced.
    clock: (u64, Instant),
    warning: WarnOnce,
}

impl Writer {
    pub(super) fn new(
        (store, state, dir): (Arc<Store>, Committed, PathBuf),
        settings: AuditSettings,
        member: String,
        strangers: Arc<Mutex<Strangers>>,
        status: watch::Sender<Status>,
    ) -> Self {
        let clock = match state.totals.clock {
            0 => Timestamp::now().0,
            saved => saved + MAX_DOWNTIME,
        };
        let writer = Self {
            store,
            dir,
            settings,
            member,
            strangers,
            status,
            state,
            unsaved: Vec::new(),
            last_time: 0,
            interval_start: Instant::now(),
            clock: (clock, Instant::now()),
            warning: WarnOnce::default(),
        };
        writer.publish();
        writer
    }

    pub(super) fn handle(&mut self, mut group: Vec<Command>) {
        let is_interval_over = self.interval_start.elapsed() >= INTERVAL;
        if is_interval_over || group.iter().any(|command| command.flushes) {
            let mut strangers = self.strangers.locked();
            let entries = strangers.take_repeats();
            group.push(Command { entries, is_retried: true, ..Command::default() });
            if is_interval_over {
                self.interval_start = Instant::now();
                strangers.start_interval();
            }
        }
        let (mut entries, mut cursors, mut waiting) = (Vec::new(), Vec::new(), Vec::new());
        for command in group {
            let own = Vec::from_iter(command.entries.into_iter().map(|entry| self.encode(entry)));
            if command.is_retried { &mut self.unsaved } else { &mut entries }.extend(own);
            entries.extend(command.copies);
            cursors.extend(command.cursor);
            waiting.extend(command.done);
        }
        let outcome = self.commit(entries, &cursors);
        self.publish();
        waiting.into_iter().for_each(|done| done(outcome.clone()));
    }

    /// Times increase strictly, so that a member's entries are listed in the order of their writes.
    fn encode(&mut self, entry: Entry) -> ByteBuf {
        self.last_time = Timestamp::now().0.max(self.last_time + 1);
        metrics::AUDIT_ENTRIES.inc();
        if entry.refusal.is_some() {
            metrics::AUDIT_REFUSALS.inc_by(entry.count);
        }
        let (time, id, master) = (self.last_time, fastrand::u64(..), self.member.clone());
        ByteBuf::from(codec::encode(&Entry { time, id, master, ..entry }))
    }

    fn commit(
        &mut self,
        mut entries: Vec<ByteBuf>,
        cursors: &[(String, AuditCursor)],
    ) -> Result<(), Unwritable> {
        let (retention, used) = (self.retention(), self.state.totals.bytes);
        let needs_trim = self.state.oldest.is_some_and(|oldest| oldest < retention.cutoff)
            || used.iter().zip(&retention.bytes).any(|(used, limit)| used > limit);
        let not_retried = entries.len();
        entries.append(&mut self.unsaved);
        if entries.is_empty() && cursors.is_empty() && !needs_trim {
            return Ok(());
        }
        match self.store.commit(&entries, cursors, Some(retention)) {
            Ok(state) => {
                self.state = state;
                self.warning.clear();
                Ok(())
            }
            Err(error) => {
                self.unsaved = entries.split_off(not_retried);
                self.unsaved.truncate(MAX_UNSAVED);
                let error = Unwritable(format!("{error:#}"));
                self.warning.warn(error.to_string());
                Err(error)
            }
        }
    }

    /// The clock follows the wall clock, but at most at twice the real speed, so that a jump into
    /// the future expires next to nothing before it is corrected.
    fn retention(&mut self) -> Retention {
        let elapsed = self.clock.1.elapsed().as_micros() as u64;
        let clock = Timestamp::now().0.min(self.clock.0 + 2 * elapsed);
        self.clock = (clock, Instant::now());
        let cutoff = match self.settings.keep_audit_seconds {
            0 => 0,
            seconds => clock.saturating_sub(u64::from(seconds) * 1_000_000),
        };
        let bytes = Budget::ALL.map(|budget| {
            let share = budget.share_of(self.settings.audit_max_bytes);
            match budget {
                // Nothing else that fills the disk may shorten the record of actions.
                Budget::Actions => share,
                _ => disk::limit(&self.dir, share, self.state.totals.bytes[budget as usize]),
            }
        });
        Retention { clock, cutoff, bytes }
    }

    fn publish(&self) {
        metrics::AUDIT_BYTES.set(self.state.totals.bytes.iter().sum());
        self.status.send_if_modified(|status| {
            let has_grown = std::mem::replace(&mut status.end, self.state.end) != self.state.end;
            status.unsaved = self.unsaved.len();
            if let Some(account) = self.state.evicted.clone().filter(|_| has_grown) {
                status.evicted = Some((Instant::now(), account));
            }
            has_grown
        });
    }
}
