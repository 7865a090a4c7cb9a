//! The parts of a job that concern its owner: adopting it from another member, and holding it while
//! this member cannot tell that it still owns it.
//!
//! A run's job is held until there is a quorum. A plain batch needs none, so it soon goes on alone.
//! Another member may then drive it too, and only the minions' keys keep a target from running twice.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_wire::StoreId;
use brine_wire::minion::jobs::{Jid, PartId};

use super::{Job, MAX_DOWNTIME, RECONNECT_GRACE};
use crate::cluster::ownership::Owner;
use crate::jobs::job_events::{self, PendingEvent};
use crate::jobs::report::{NoReturn, PartStatus, Report};
use crate::jobs::store::{ReportCursor, Store, Tenure, View, Write, group};

/// How often an idle job's state is written, so that a successor can tell how long it had no owner.
const HEARTBEAT: Duration = Duration::from_secs(60);

/// How long a plain batch waits for a quorum. An election takes less.
const QUORUM_PATIENCE: Duration = Duration::from_secs(3);

/// What this member knows of its term.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Confirmation {
    Confirmed,
    MissingSince(Instant),
    /// The batch goes on without one.
    Waived,
}

impl Job {
    /// Loads another member's job for `owner`. Returns `None` if only part of it was replicated, in
    /// which case it has started on no target.
    pub(in crate::jobs) fn adopt(
        (jid, owner): (Jid, Owner),
        store: &Store,
        now: Instant,
        events: &mut Vec<PendingEvent>,
    ) -> Result<Option<Self>> {
        let pin = store.0.pin_for_write(&group(jid));
        store.read(|view| {
            let Some(stored) = view.job(jid)? else { return Ok(None) };
            let mut targets = 0;
            view.parts(jid, 0, |planned| {
                targets += u64::from(planned.size);
                Ok(true)
            })?;
            if targets != stored.0.targets {
                return Ok(None);
            }
            let mut job = Self::resume((jid, pin), stored, view, (now, false))?;
            (job.tenure, job.report_count) = (Some(Tenure::of_term(owner.term)), 0);
            job.restate(view)?;
            if view.has_cancellation(jid)? {
                job.cancel();
            }
            view.reports(jid, (&mut ReportCursor::at_copies(), true), |report| {
                job.record_copy(report, now, events);
                Ok(true)
            })?;
            Ok(Some(job))
        })
    }

    /// `None` if the job stays with its origin.
    pub(in crate::jobs) fn owner(&self, store: StoreId) -> Option<Owner> {
        self.tenure.map(|tenure| Owner { store, term: tenure.term })
    }

    /// The term that a quorum must confirm before the job dispatches a part or applies a timeout.
    pub(in crate::jobs) fn term_to_confirm(&self, store: StoreId) -> Option<Owner> {
        self.owner(store).filter(|_| self.confirmation != Confirmation::Waived)
    }

    /// Lets the job go on, now that a quorum has confirmed its term.
    pub(in crate::jobs) fn confirm(&mut self, now: Instant) {
        self.confirmation = Confirmation::Confirmed;
        self.go_on(now, now);
    }

    pub(in crate::jobs) fn handle_no_quorum(&mut self, now: Instant) {
        match self.confirmation {
            Confirmation::Confirmed => {
                self.confirmation = Confirmation::MissingSince(now);
                self.schedule.hold();
            }
            Confirmation::MissingSince(since)
                if self.header.run.is_some() || now < since + QUORUM_PATIENCE => {}
            Confirmation::MissingSince(_) | Confirmation::Waived => {
                self.confirmation = Confirmation::Waived;
                // Minions that were connected through the lost members need time to come here.
                self.go_on(now, now + RECONNECT_GRACE);
            }
        }
    }

    /// A target that this member has not started is lost, if another may be driving the batch too.
    pub(super) fn allow_for_other_owner(&self, status: PartStatus) -> PartStatus {
        let is_successor = self.header.run.is_none() && self.tenure.is_some_and(|it| it.term > 0);
        let why = match &status {
            PartStatus::Missing(NoReturn::NotConnected | NoReturn::Expired(_))
                if self.confirmation == Confirmation::Waived =>
            {
                "this master has not started it there, but has no quorum, so another may have"
            }
            PartStatus::Missing(NoReturn::NotConnected) if is_successor => {
                "it is not connected, and the batch's previous master may have started it there"
            }
            _ => return status,
        };
        PartStatus::Missing(NoReturn::Lost(why.into()))
    }

    /// Minions' timeouts start again at `timeouts_from`.
    fn go_on(&mut self, now: Instant, timeouts_from: Instant) {
        let idle = now.saturating_duration_since(self.written_at);
        if self.header.run.is_none() && idle > HEARTBEAT + MAX_DOWNTIME {
            self.schedule.stop(NoReturn::after_downtime());
        }
        self.is_dirty |= idle > HEARTBEAT;
        self.schedule.release(timeouts_from);
    }

    /// Writes the claims and the reasons for missing returns again in the new term. What the
    /// previous owner still writes of either then has no effect.
    fn restate(&mut self, view: View<'_>) -> Result<()> {
        let mut reasons = BTreeMap::new();
        view.reports(self.jid, (&mut ReportCursor::default(), false), |report| {
            if let Report::Status(number, status @ PartStatus::Missing(_)) = report {
                reasons.insert(number, status);
            }
            Ok(true)
        })?;
        for (number, status) in reasons {
            self.report(Report::Status(number, status));
        }
        for number in 0..self.part_bytes.len() as u32 {
            let part = PartId(self.jid, number);
            self.unsaved.push(Write::Claim(part, view.claim(part)?));
        }
        Ok(())
    }

    /// Records returns that another member stored while the job had no owner. A failure among them
    /// stops a job with `failhard` before any slot is filled.
    fn record_copy(&mut self, report: Report, now: Instant, events: &mut Vec<PendingEvent>) {
        let Report::Returns(number, mut returns) = report else { return };
        returns.retain(|target_return| {
            let is_new = self.schedule.awaits(number, Some(target_return.index));
            if is_new {
                self.handle_return(number, target_return, now);
            }
            is_new
        });
        if !returns.is_empty() {
            events.push(job_events::returns(PartId(self.jid, number), &returns));
            self.report(Report::Returns(number, returns));
        }
    }
}
