//! Handles Ctrl-C while `brine` runs a job.

use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Result, bail};
use brine_runtime::locked::Locked;
use brine_runtime::spelling::counted;
use brine_wire::minion::jobs::Jid;
use nix::sys::signal::{SigSet, Signal};

use super::connection::Connection;
use crate::api::request::Request;
use crate::jobs::{CancelledJob, Ticket};

/// The conventional exit status after SIGINT.
pub(super) const INTERRUPTED: i32 = 130;

#[derive(Default)]
pub(super) struct InterruptHandler {
    jid: OnceLock<Jid>,
    /// Locked from Ctrl-C until the process exits.
    handling: Mutex<()>,
}

impl InterruptHandler {
    /// Installs a handler that cancels the job with this ticket, if any, and exits. Call this
    /// before starting any other thread.
    pub(super) fn install(ticket: Option<Ticket>, master: &Connection) -> Result<Arc<Self>> {
        let (signals, interrupt) = (SigSet::from(Signal::SIGINT), Arc::new(Self::default()));
        signals.thread_block()?;
        let (this, master) = (interrupt.clone(), master.clone());
        std::thread::spawn(move || {
            let _ = signals.wait();
            let _handling = this.handling.locked();
            // Let a second Ctrl-C kill the process if the master does not answer.
            let _ = signals.thread_unblock();
            let cancel = |ticket| this.cancel(ticket, &master);
            eprintln!("\n{}", this.describe(ticket.map(cancel)));
            std::process::exit(INTERRUPTED);
        });
        Ok(interrupt)
    }

    pub(super) fn set_jid(&self, jid: Jid) {
        self.jid.get_or_init(|| jid);
    }

    /// Blocks forever after Ctrl-C, so that the process exits with the handler's message and
    /// status.
    pub(super) fn wait_if_interrupted(&self) {
        drop(self.handling.locked());
    }

    fn cancel(&self, ticket: Ticket, master: &Connection) -> Result<CancelledJob> {
        match (
            master.send::<CancelledJob>(&Request::Interrupt(ticket))?.only_item()?,
            self.jid.get(),
        ) {
            // A load balancer may have chosen another member, which does not know the ticket.
            (None, Some(&jid)) if master.is_remote() => {
                Ok(Some((jid, master.send(&Request::Cancel(jid))?.only_item()?)))
            }
            (None, None) if master.is_remote() => bail!("this master does not know the job"),
            (cancelled, _) => Ok(cancelled),
        }
    }

    fn describe(&self, cancelled: Option<Result<CancelledJob>>) -> String {
        let returns = |jid: &Jid| format!("See its returns with: brine-run jobs.lookup_jid {jid}");
        match (cancelled, self.jid.get()) {
            (Some(Ok(Some((jid, targets)))), _) => format!(
                "The job is cancelled on the {} that had not started, and continues where it is running. {}",
                counted(targets, "target"),
                returns(&jid)
            ),
            (Some(Ok(None)), Some(jid)) => format!("The job has ended. {}", returns(jid)),
            (Some(Ok(None)), None) => "The job is not running, and will not start.".into(),
            (Some(Err(error)), Some(jid)) => {
                format!("The job continues: {error:#}. Stop it with: brine-run jobs.cancel {jid}")
            }
            (None, Some(jid)) => format!("The job continues. {}", returns(jid)),
            (_, None) => "The job may have started. See: brine-run jobs.list_jobs".into(),
        }
    }
}
