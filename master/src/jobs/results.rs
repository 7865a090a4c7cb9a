//! Reads a job's outcomes from the store a page at a time, using one bit of memory per target.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, ensure};
use brine_orchestration::Verdict;
use brine_wire::ResourceType;
use brine_wire::minion::jobs::{Jid, PartId};
use brine_wire::minion::resource_states::StateCall;
use brine_wire::value::{Value, text};
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::report::{JobHeader, NoReturn, PartStatus, PlannedPart, Report};
use super::store::{ReportCursor, Store, View};
use crate::cluster::banks::Pin;

const STATES_HINT: &str = " States on resources need a minion later than release 0.1.0, and a driver needs `driver_states`.";

/// No more reports are added to a page once it reaches this size.
const PAGE_BYTES: usize = 256 << 10;

/// The size of an outcome, excluding its label and return.
const OUTCOME_OVERHEAD: usize = 32;

/// A target's label and status.
pub(crate) type Outcome = (String, TargetStatus);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum TargetStatus {
    /// The retcode, and the return as JSON.
    Returned(i32, #[serde(with = "serde_bytes")] Vec<u8>),
    Missing(NoReturn),
    /// The target's type does not have the function.
    Skipped(ResourceType),
}

impl TargetStatus {
    /// What a target's last status in a job says about whether it ran.
    pub(crate) fn verdict(&self) -> Verdict {
        match self {
            Self::Returned(retcode, json) => {
                Verdict::Returned { retcode: *retcode, value: parse_return(json) }
            }
            Self::Missing(NoReturn::NotConnected) => Verdict::NotRun("it is not connected".into()),
            Self::Missing(NoReturn::Expired(why)) => Verdict::NotRun(why.clone()),
            Self::Missing(why) => Verdict::Unknown(why.to_string()),
            Self::Skipped(_) => Verdict::Skipped,
        }
    }

    /// Whether the target did not run because of a user or a master.
    pub(crate) fn is_called_off(&self) -> bool {
        matches!(self, Self::Missing(why) if why.is_called_off())
    }

    pub(crate) fn state(&self) -> &'static str {
        match self {
            Self::Returned(..) => "returned",
            Self::Missing(reason) => reason.state(),
            Self::Skipped(_) => "skipped",
        }
    }
}

/// Parses a minion's return. Invalid JSON becomes an error string.
pub(crate) fn parse_return(json: &[u8]) -> Value {
    text::decode(json)
        .unwrap_or_else(|why| format!("ERROR: the return is not valid JSON: {why}").into())
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum ReadMode {
    /// Yields each target's first outcome as it arrives.
    Live,
    /// Yields the returns and failures as they arrive, and no target that may yet return.
    Returns,
    /// Yields the returns so far, then the current status of every other target. `is_orphan` means
    /// that the origin master has left the cluster permanently.
    Final { is_orphan: bool },
}

/// A reader that yields one outcome for each target of a job.
pub(crate) struct Results {
    store: Store,
    jid: Jid,
    _pin: Pin,
    function: String,
    mode: ReadMode,
    next_report: ReportCursor,
    /// Set once a `Final` read has reached the end of the report log.
    next_part: Option<u32>,
    emitted: HashMap<u32, RoaringBitmap>,
    last_reason: HashMap<u32, NoReturn>,
    targets: u64,
    has_spares: bool,
    remaining: u64,
    /// The labels that are still to be yielded, if not all.
    shown: Option<BTreeSet<String>>,
}

#[derive(Default)]
struct Page {
    outcomes: Vec<Outcome>,
    bytes: usize,
}

impl Results {
    pub(super) fn new(
        store: Store,
        (jid, _pin): (Jid, Pin),
        header: &JobHeader,
        mode: ReadMode,
    ) -> Self {
        let (function, remaining) = (header.call.function.clone(), header.targets);
        let (next_report, next_part, emitted, last_reason) = Default::default();
        let (targets, has_spares) = (header.targets, header.has_spares);
        Self {
            store,
            jid,
            _pin,
            function,
            mode,
            next_report,
            next_part,
            emitted,
            last_reason,
            targets,
            has_spares,
            remaining,
            shown: None,
        }
    }

    pub(super) fn show_only(&mut self, labels: BTreeSet<String>) {
        self.shown = Some(labels);
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.remaining == 0 || self.shown.as_ref().is_some_and(BTreeSet::is_empty)
    }

    /// Reads the reports again in another mode. No target is yielded twice.
    pub(super) fn restart(&mut self, mode: ReadMode) {
        (self.mode, self.next_report) = (mode, ReportCursor::default());
    }

    /// Visits all that [`next_page`](Self::next_page) yields for now.
    pub(crate) fn for_each(
        mut self,
        mut visit: impl FnMut(String, TargetStatus) -> Result<()>,
    ) -> Result<()> {
        loop {
            match self.next_page()? {
                end if end.is_empty() => return Ok(()),
                page => page.into_iter().try_for_each(|(label, status)| visit(label, status))?,
            }
        }
    }

    /// Reads the next page, blocking on the disk. An empty page means that there is nothing more
    /// for now.
    pub(crate) fn next_page(&mut self) -> Result<Vec<Outcome>> {
        loop {
            let mut page = self.read_page()?;
            let Some(shown) = self.shown.as_mut().filter(|_| !page.is_empty()) else {
                return Ok(page);
            };
            page.retain(|(label, _)| shown.remove(label));
            if !page.is_empty() {
                return Ok(page);
            }
        }
    }

    fn read_page(&mut self) -> Result<Vec<Outcome>> {
        let (store, mut page) = (self.store.clone(), Page::default());
        store.read(|view| {
            ensure!(view.bytes(self.jid)? > 0, "job {} was removed from the job cache", self.jid);
            if self.has_spares
                && let Some((header, _)) = view.job(self.jid)?
            {
                self.remaining +=
                    header.targets - std::mem::replace(&mut self.targets, header.targets);
            }
            if self.next_part.is_none() {
                let mut next = self.next_report.clone();
                view.reports(
                    self.jid,
                    (&mut next, matches!(self.mode, ReadMode::Final { .. })),
                    |report| {
                        self.apply_report(report, view, &mut page).map(|()| page.bytes < PAGE_BYTES)
                    },
                )?;
                self.next_report = next;
            }
            if let ReadMode::Final { is_orphan } = self.mode
                && page.outcomes.is_empty()
                && !self.is_complete()
            {
                view.parts(self.jid, *self.next_part.get_or_insert(0), |planned| {
                    let number = planned.part.number;
                    self.next_part = Some(number + 1);
                    let running = view.claim(PartId(self.jid, number))?.map(|_| NoReturn::Running);
                    let reason =
                        running.or(self.last_reason.remove(&number)).unwrap_or(NoReturn::Waiting);
                    let reason = if is_orphan { reason.orphaned() } else { reason };
                    self.emit_outstanding(&planned, &TargetStatus::Missing(reason), &mut page);
                    Ok(page.bytes < PAGE_BYTES)
                })?;
                ensure!(
                    !page.outcomes.is_empty(),
                    "job {} was only partly replicated when its master was lost",
                    self.jid
                );
            }
            Ok(())
        })?;
        self.remaining -= page.outcomes.len() as u64;
        Ok(page.outcomes)
    }

    pub(super) fn has_unstarted(mut self) -> Result<bool> {
        let is_unstarted = |it: &Outcome| {
            matches!(it.1, TargetStatus::Missing(NoReturn::Waiting | NoReturn::Queued))
        };
        loop {
            match self.next_page()? {
                empty if empty.is_empty() => return Ok(false),
                page if page.iter().any(is_unstarted) => return Ok(true),
                _ => {}
            }
        }
    }

    fn apply_report(&mut self, report: Report, view: View<'_>, page: &mut Page) -> Result<()> {
        let (Report::Returns(number, _) | Report::Status(number, _)) = report;
        let part = PartId(self.jid, number);
        let planned = view.part(part)?;
        let failure =
            |text: String| TargetStatus::Returned(1, Value::from(text).to_string().into_bytes());
        let rtype = &planned.part.rtype;
        let status = match report {
            Report::Status(_, PartStatus::Missing(reason)) if self.mode != ReadMode::Live => {
                self.last_reason.insert(number, reason);
                return Ok(());
            }
            Report::Status(_, PartStatus::Missing(reason)) => TargetStatus::Missing(reason),
            // The reason names the claimants, of which some may be hidden.
            Report::Status(_, PartStatus::Refused(_)) if self.shown.is_some() => {
                failure(format!("ERROR: this {rtype} is claimed by several minions"))
            }
            Report::Status(_, PartStatus::Refused(why)) => failure(why),
            Report::Status(_, PartStatus::Unsupported) if planned.named => failure(format!(
                "'{}' is not available for resources of type {rtype}.{}",
                self.function,
                if StateCall::is_name(&self.function) { STATES_HINT } else { "" }
            )),
            Report::Status(_, PartStatus::Unsupported) => TargetStatus::Skipped(rtype.clone()),
            Report::Returns(_, returns) => {
                let (ids, emitted) = (
                    Vec::from_iter(planned.part.ids.lines()),
                    self.emitted.entry(number).or_default(),
                );
                for target_return in returns {
                    let Some(id) = ids
                        .get(target_return.index as usize)
                        .filter(|_| emitted.insert(target_return.index))
                    else {
                        continue;
                    };
                    let json = match target_return.pieces {
                        0 => target_return.json,
                        count => {
                            [view.pieces(part, target_return.index, count)?, target_return.json]
                                .concat()
                        }
                    };
                    page.add(
                        planned.label(id),
                        TargetStatus::Returned(target_return.retcode, json),
                    );
                }
                return Ok(());
            }
        };
        self.emit_outstanding(&planned, &status, page);
        Ok(())
    }

    fn emit_outstanding(&mut self, planned: &PlannedPart, status: &TargetStatus, page: &mut Page) {
        let emitted = self.emitted.entry(planned.part.number).or_default();
        for (_, id) in
            (0..).zip(planned.part.ids.lines()).filter(|(index, _)| emitted.insert(*index))
        {
            page.add(planned.label(id), status.clone());
        }
    }
}

impl Page {
    fn add(&mut self, label: String, status: TargetStatus) {
        let json = if let TargetStatus::Returned(_, json) = &status { json.len() } else { 0 };
        self.bytes += OUTCOME_OVERHEAD + label.len() + json;
        self.outcomes.push((label, status));
    }
}
