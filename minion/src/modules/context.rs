//! The context of a function call: the process it runs in (the daemon or a one-shot call), and who
//! requested it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use brine_runtime::daemon::blocking;
use brine_runtime::ipc::{NotRunning, Replies};
use brine_transport::Sender;
use brine_wire::minion::jobs::Jid;
use brine_wire::minion::reactions::SenderId;
use brine_wire::{Call, ToMaster};

use super::request::MasterSession;
use super::{Return, RunSnapshot};
use crate::config::Config;
use crate::daemon::Minion;

#[derive(Clone)]
pub(crate) struct CallContext {
    pub(crate) config: Arc<Config>,
    pub(crate) process: Process,
    pub(crate) origin: Origin,
    /// The job that this call belongs to.
    pub(crate) jid: Option<Jid>,
    /// If that job is a reaction, the sender of the event that triggered it.
    pub(crate) caused_by: Option<SenderId>,
    /// The snapshot of the enclosing state run, if any.
    pub(crate) snapshot: Option<Arc<RunSnapshot>>,
    /// If set, all queries go to this master.
    pub(super) session: Option<Arc<MasterSession>>,
    /// The call that is being run.
    call: Arc<Call>,
}

#[derive(Clone)]
pub(crate) enum Process {
    Daemon(Minion),
    OneShot {
        /// `--local`: no master may be contacted.
        local: bool,
        /// `--timeout`: how long to wait for an unresponsive master.
        timeout: Duration,
    },
}

/// Who requested the call.
#[derive(Clone)]
pub(crate) enum Origin {
    /// `brine-call`.
    Call,
    /// A master's job, with the session that delivered it.
    Job(Sender<ToMaster>),
    /// The schedule or `startup_states`. As with a job, a user wrote the call and may read its
    /// return.
    Schedule,
    /// The minion itself, for example when it updates the mine.
    Internal,
}

impl CallContext {
    pub(crate) fn daemon(minion: Minion, origin: Origin) -> Self {
        Self::new(minion.config.clone(), Process::Daemon(minion), origin)
    }

    pub(crate) fn one_shot(config: Arc<Config>, local: bool, timeout: Duration) -> Self {
        Self::new(config, Process::OneShot { local, timeout }, Origin::Call)
    }

    fn new(config: Arc<Config>, process: Process, origin: Origin) -> Self {
        let (jid, caused_by, snapshot, session, call) = Default::default();
        Self { config, process, origin, jid, caused_by, snapshot, session, call }
    }

    pub(crate) fn in_job(self, jid: Jid) -> Self {
        Self { jid: Some(jid), ..self }
    }

    pub(super) fn for_call(self, call: &Call) -> Self {
        Self { call: Arc::new(call.clone()), ..self }
    }

    /// Forwards a one-shot call to the local daemon, for functions that need the daemon's state.
    /// Returns `None` if this is the daemon, or if no daemon is running.
    pub(super) async fn forward_to_daemon(&self) -> Result<Option<Return>> {
        self.call_daemon(self.call.clone()).await
    }

    /// Like [`forward_to_daemon`](Self::forward_to_daemon), for an arbitrary call.
    pub(super) async fn call_daemon(&self, call: Arc<Call>) -> Result<Option<Return>> {
        let Process::OneShot { .. } = self.process else { return Ok(None) };
        let config = self.config.clone();
        blocking(move || match Replies::request("brine-minion", &config.paths.sockets, &call) {
            Err(error) if error.is::<NotRunning>() => Ok(None),
            replies => replies?.only_item().map(Some),
        })
        .await
    }
}
