//! A run that this master owns: its record in memory, the writing of its journal, and its end.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use brine_access::{Principal, Via};
use brine_orchestration::{answer, return_of};
use brine_runtime::clock::Timestamp;
use brine_runtime::function::Return;
use brine_runtime::locked::Locked;
use brine_wire::codec;
use brine_wire::minion::jobs::Jid;
use brine_wire::peer::banks::Version;
use brine_wire::value::{Value, text};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::Runs;
use super::describe::{Progress, shown};
use super::record::{ActionKind, Entry, Record, RunEnd};
use super::store::{head_row, log_rows, progress_row};
use super::view::{Control, RunStatus, RunView};
use crate::cluster::banks::{Change, Pin, Receipt};
use crate::cluster::ownership::Owner;
use crate::content::git::Commits;
use crate::jobs::RunnerJob;
use crate::metrics;

/// A run whose journal is larger starts no further action.
const MAX_JOURNAL_BYTES: usize = 256 << 20;

/// The largest return that the job cache gets.
const MAX_CACHED_BYTES: usize = 16 << 20;

pub(super) const MAX_COMMENT_CHARS: usize = 2000;

/// How often entries that no action waits for are written, and other members' controls are read.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

const RETRY_DELAY: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Mode {
    Running,
    Paused,
    Cancelled,
    /// Another term has begun.
    Superseded,
}

pub(super) struct Run {
    pub(super) runs: Runs,
    pub(super) jid: Jid,
    pub(super) owner: Owner,
    /// Whose rights its actions have.
    pub(super) principal: Principal,
    pub(super) commits: Commits,
    /// When this master took it up after a restart or from another member.
    pub(super) adopted: Option<Instant>,
    pub(super) state: Mutex<State>,
    pub(super) mode: watch::Sender<Mode>,
    /// Signals each change of its view.
    pub(super) changed: watch::Sender<()>,
    /// Signals a control that was stored on this master.
    pub(super) controlled: Notify,
    log: tokio::sync::Mutex<Log>,
    _pin: Pin,
}

pub(super) struct State {
    pub(super) record: Record,
    pub(super) progress: Progress,
    pub(super) has_new_progress: bool,
    /// Why the journal cannot be written.
    pub(super) hold: Option<String>,
    /// Encoded entries.
    unwritten: Vec<Vec<u8>>,
    bytes: usize,
}

/// Where a term's log goes on. The default is its start.
#[derive(Default)]
pub(super) struct Position {
    pub(super) rows: u32,
    pub(super) bytes: usize,
    pub(super) revision: u64,
    pub(super) unreplicated: Vec<Change>,
}

struct Log {
    rows: u32,
    /// Orders the heads of one term.
    revision: u64,
    /// The rows that too few members have.
    unreplicated: Vec<Change>,
}

impl Run {
    pub(super) async fn new(
        runs: &Runs,
        record: Record,
        at: Position,
        is_adopted: bool,
    ) -> Arc<Self> {
        let unwritten = Vec::from_iter((at.rows == 0).then(|| codec::encode(&record)));
        let bytes = at.bytes + unwritten.first().map_or(0, Vec::len);
        let mut principal = record.principal.clone();
        // What a reaction starts stays a reaction's, so that it causes no loop.
        if !matches!(principal.via, Via::Reactor | Via::Hook) {
            principal.via = Via::Run;
        }
        let mode = if record.status == RunStatus::Paused { Mode::Paused } else { Mode::Running };
        let pin = runs.store.pin(record.jid).await;
        let (progress, has_new_progress, hold) = Default::default();
        Arc::new(Self {
            runs: runs.clone(),
            jid: record.jid,
            owner: record.owner,
            principal,
            commits: record.commits.clone(),
            adopted: is_adopted.then(Instant::now),
            state: State { record, progress, has_new_progress, hold, unwritten, bytes }.into(),
            mode: watch::Sender::new(mode),
            changed: watch::Sender::default(),
            controlled: Notify::new(),
            log: Log { rows: at.rows, revision: at.revision, unreplicated: at.unreplicated }.into(),
            _pin: pin,
        })
    }

    pub(super) fn view(&self) -> RunView {
        let state = self.state.locked();
        state.record.view(&state.progress, state.hold.clone())
    }

    /// Applies an entry. It is durable after the next [`commit`](Self::commit).
    pub(super) fn append(&self, entry: Entry) {
        let (encoded, mut state) = (codec::encode(&entry), self.state.locked());
        state.bytes += encoded.len();
        state.unwritten.push(encoded);
        state.record.apply(entry);
        self.changed.send_replace(());
    }

    pub(super) fn current_mode(&self) -> Mode {
        *self.mode.borrow()
    }

    pub(super) fn check(&self) -> Result<()> {
        match self.current_mode() {
            Mode::Running | Mode::Paused => Ok(()),
            Mode::Cancelled => bail!("the run was cancelled"),
            Mode::Superseded => bail!("another master has taken the run over"),
        }
    }

    pub(super) fn check_room(&self) -> Result<()> {
        let has_room = self.state.locked().bytes <= MAX_JOURNAL_BYTES;
        ensure!(has_room, "the run's record is larger than {} MiB", MAX_JOURNAL_BYTES >> 20);
        Ok(())
    }

    /// Completes once [`check`](Self::check) fails.
    pub(super) async fn stopped(&self) {
        let _ = self.mode.subscribe().wait_for(|mode| *mode >= Mode::Cancelled).await;
    }

    /// Returns once any successor will know every entry so far, and this master may still act. It
    /// waits out a full disk and a lost quorum, and fails only if the run has been taken over.
    pub(super) async fn commit(&self) -> Result<()> {
        let mut log = self.log.lock().await;
        while self.current_mode() != Mode::Superseded {
            match self.try_commit(&mut log).await {
                Ok(true) => {
                    self.set_hold(None);
                    return Ok(());
                }
                Ok(false) => self.set_mode(Mode::Superseded),
                Err(error) => {
                    self.set_hold(Some(format!("its journal cannot be written: {error:#}")));
                    sleep(RETRY_DELAY).await;
                }
            }
        }
        self.check()
    }

    /// Writes the entries so far, and gives the other members a moment to copy them. It fails only if
    /// this master's disk does.
    pub(super) async fn store(&self) -> Result<()> {
        let mut log = self.log.lock().await;
        if let Some(receipt) = self.write(&mut log).await?
            && self.runs.store.0.wait_for_majority(&receipt).await.is_ok()
        {
            log.unreplicated.clear();
        }
        Ok(())
    }

    async fn try_commit(&self, log: &mut Log) -> Result<bool> {
        let ownership = &self.runs.ownership;
        // Writing again is of no use while there is no quorum.
        if !log.unreplicated.is_empty() && !ownership.confirm(self.jid, self.owner).await? {
            return Ok(false);
        }
        if let Some(receipt) = self.write(log).await? {
            self.runs.store.0.wait_for_majority(&receipt).await?;
            log.unreplicated.clear();
        }
        ownership.confirm(self.jid, self.owner).await
    }

    /// Writes the rows that are unreplicated again, since a member that was away is not sent them.
    async fn write(&self, log: &mut Log) -> Result<Option<Receipt>> {
        let changes = {
            let mut state = self.state.locked();
            for encoded in std::mem::take(&mut state.unwritten) {
                log.unreplicated.extend(log_rows(
                    self.jid,
                    self.owner.term,
                    &mut log.rows,
                    &encoded,
                ));
            }
            if log.unreplicated.is_empty() {
                return Ok(None);
            }
            let mut changes = log.unreplicated.clone();
            changes.push(head_row(&state.record, self.next_version(log)));
            changes
        };
        self.runs.store.write(changes).await.map(Some)
    }

    fn next_version(&self, log: &mut Log) -> Version {
        log.revision = Timestamp::now().0.max(log.revision + 1);
        Version(self.owner.term.into(), log.revision)
    }

    fn set_hold(&self, hold: Option<String>) {
        let mut state = self.state.locked();
        if let (None, Some(why)) = (&state.hold, &hold) {
            tracing::warn!("run {} waits: {why}", self.jid);
        }
        if std::mem::replace(&mut state.hold, hold) != state.hold {
            self.changed.send_replace(());
        }
    }

    /// A run that has stopped does not go on in this term.
    fn set_mode(&self, mode: Mode) {
        let is_changed = self.mode.send_if_modified(|current| {
            let may_change = mode > *current || (*current, mode) == (Mode::Paused, Mode::Running);
            may_change && std::mem::replace(current, mode) != mode
        });
        let has_ended = self.state.locked().record.end.is_some();
        match mode {
            _ if !is_changed || has_ended => {}
            Mode::Running => self.append(Entry::Status(RunStatus::Running)),
            Mode::Paused => self.append(Entry::Status(RunStatus::Paused)),
            Mode::Cancelled | Mode::Superseded => {}
        }
    }

    pub(super) async fn read_control(&self) {
        let round = self.state.locked().record.round;
        match self.runs.store.control(self.jid, round).await {
            Ok(Some(Control::Pause)) => self.set_mode(Mode::Paused),
            Ok(Some(Control::Resume)) => self.set_mode(Mode::Running),
            Ok(Some(Control::Cancel)) => self.set_mode(Mode::Cancelled),
            Ok(None) => {}
            Err(error) => tracing::debug!("cannot read the control of run {}: {error:#}", self.jid),
        }
    }

    /// Applies controls. Returns once the run has been taken over.
    pub(super) async fn watch_controls(&self) {
        while !self.runs.ownership.is_superseded(self.jid, self.owner) {
            let _ = timeout(POLL_INTERVAL, self.controlled.notified()).await;
            self.read_control().await;
        }
        self.set_mode(Mode::Superseded);
    }

    /// Keeps the stored run current, for readers on other members.
    pub(super) async fn write_periodically(&self) -> Infallible {
        loop {
            sleep(POLL_INTERVAL).await;
            let has_entries = !self.state.locked().unwritten.is_empty();
            if has_entries {
                let _ = self.commit().await;
            }
            let version = self.next_version(&mut *self.log.lock().await);
            let row = {
                let mut state = self.state.locked();
                let is_new = std::mem::take(&mut state.has_new_progress);
                is_new.then(|| progress_row(self.jid, &state.progress, version)).flatten()
            };
            if let Some(row) = row {
                let _ = self.runs.store.write(vec![row]).await;
            }
        }
    }

    /// The run in the job cache.
    pub(super) fn job(&self) -> Result<RunnerJob> {
        let state = self.state.locked();
        let Record { call, principal, .. } = &state.record;
        Ok(self.runs.jobs.runner_job(self.jid, call, principal, true)?.of_stored_run())
    }

    /// Stores the end of the run. The job cache has the return first, so that whoever sees the end
    /// finds it there.
    pub(super) async fn end(&self, master_id: &str, outcome: Result<Return>) -> Result<()> {
        while !matches!(self.runs.ownership.confirm(self.jid, self.owner).await, Ok(true)) {
            self.commit().await?;
        }
        let is_cancelled = self.current_mode() == Mode::Cancelled;
        if is_cancelled {
            self.cancel_open_actions().await;
        }
        let status = match &outcome {
            Ok(Return { retcode: 0, .. }) => RunStatus::Succeeded,
            _ if is_cancelled => RunStatus::Cancelled,
            _ => RunStatus::Failed,
        };
        let (results, reason) = match outcome {
            Ok(returned) => (returned.value, None),
            Err(error) => {
                let reason =
                    (!is_cancelled).then(|| shown(&format!("{error:#}"), MAX_COMMENT_CHARS));
                (self.state.locked().record.results(), reason)
            }
        };
        let succeeded = status == RunStatus::Succeeded;
        let value = answer(master_id, results, succeeded);
        let json = text::encode(&value);
        let is_cached = json.len() <= MAX_CACHED_BYTES && !self.state.locked().record.has_secrets;
        let starter = self.state.locked().record.call.function.clone();
        let value =
            if is_cached { return_of(&starter, value) } else { Value::from("VALUE_TRIMMED") };
        if let Err(error) = self.job()?.finish(value, succeeded).await {
            tracing::warn!("the job cache lacks the return of run {}: {error:#}", self.jid);
        }
        (if succeeded { &metrics::RUNS_SUCCEEDED } else { &metrics::RUNS_FAILED }).inc();
        self.append(Entry::End(status, RunEnd { time: Timestamp::now(), reason, answer: json }));
        self.commit().await
    }

    async fn cancel_open_actions(&self) {
        let open = Vec::from_iter(self.state.locked().record.open_actions().cloned());
        for action in open {
            let cancelled = match action.kind {
                ActionKind::Job(..) => self.runs.jobs.cancel(action.jid).await.map(drop),
                ActionKind::Run(_) => self.runs.request(action.jid, Control::Cancel).await,
                ActionKind::Call(_) => Ok(()),
            };
            if let Err(error) = cancelled {
                tracing::warn!("cannot cancel {} of run {}: {error:#}", action.jid, self.jid);
            }
        }
    }
}
