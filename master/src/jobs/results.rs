//! Reads a job's outcomes from the store, a page at a time, with a bit of memory for each target.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use brine_wire::ResourceType;
use brine_wire::jobs::{Jid, PartId};
use brine_wire::value::{Value, text};
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::report::{Header, Miss, PlannedPart, Report, Rest};
use super::store::{Bookmark, Store, View};
use crate::banks::Pin;

/// No report is added to a page that has this much.
const PAGE_BYTES: usize = 256 << 10;

/// What an outcome takes beside its label and its return.
const OUTCOME_BYTES: usize = 32;

/// A target's label, and what became of it.
pub(crate) type Outcome = (String, Verdict);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Verdict {
    /// The retcode, and the return as JSON.
    Returned(i32, #[serde(with = "serde_bytes")] Vec<u8>),
    Missing(Miss),
    /// Its type lacks the function.
    Skipped(ResourceType),
}

/// A minion's JSON as a value. Bytes that are not JSON become a text that says so.
pub(crate) fn parse_return(json: &[u8]) -> Value {
    text::decode(json)
        .unwrap_or_else(|why| format!("ERROR: the return is not valid JSON: {why}").into())
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Reading {
    /// The first that is heard of each target, as it comes.
    Live,
    /// The returns so far, and then where each other target stands.
    /// An orphan's master has left the cluster for good.
    Final { is_orphan: bool },
}

/// Gives one outcome for each of a job's targets.
pub(crate) struct Results {
    store: Store,
    jid: Jid,
    _pin: Pin,
    function: String,
    reading: Reading,
    next_report: Bookmark,
    /// Set once a final reading has come to the end of the log.
    next_part: Option<u32>,
    given: HashMap<u32, RoaringBitmap>,
    last_miss: HashMap<u32, Miss>,
    targets: u64,
    has_spares: bool,
    left: u64,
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
        header: &Header,
        reading: Reading,
    ) -> Self {
        let (function, left) = (header.call.function.clone(), header.targets);
        let (next_report, next_part, given, last_miss) = Default::default();
        let (targets, has_spares) = (header.targets, header.has_spares);
        Self {
            store,
            jid,
            _pin,
            function,
            reading,
            next_report,
            next_part,
            given,
            last_miss,
            targets,
            has_spares,
            left,
        }
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.left == 0
    }

    /// Reads the disk. An empty page means that there is nothing more for now.
    pub(crate) fn next_page(&mut self) -> Result<Vec<Outcome>> {
        let (store, mut page) = (self.store.clone(), Page::default());
        store.read(|view| {
            ensure!(view.bytes(self.jid)? > 0, "job {} has left the job cache", self.jid);
            if self.has_spares
                && let Some((header, _)) = view.job(self.jid)?
            {
                self.left += header.targets - std::mem::replace(&mut self.targets, header.targets);
            }
            if self.next_part.is_none() {
                let mut next = self.next_report.clone();
                view.reports(self.jid, (&mut next, self.reading != Reading::Live), |report| {
                    self.take_report(report, view, &mut page).map(|()| page.bytes < PAGE_BYTES)
                })?;
                self.next_report = next;
            }
            if let Reading::Final { is_orphan } = self.reading
                && page.outcomes.is_empty()
                && !self.is_complete()
            {
                view.parts(self.jid, *self.next_part.get_or_insert(0), |planned| {
                    let number = planned.part.number;
                    self.next_part = Some(number + 1);
                    let running = view.claim(PartId(self.jid, number))?.map(|_| Miss::Running);
                    let miss = running.or(self.last_miss.remove(&number)).unwrap_or(Miss::Waiting);
                    let miss = if is_orphan { miss.without_master() } else { miss };
                    self.give_rest(&planned, &Verdict::Missing(miss), &mut page);
                    Ok(page.bytes < PAGE_BYTES)
                })?;
                ensure!(
                    !page.outcomes.is_empty(),
                    "only a part of job {} had come from its master when that was lost",
                    self.jid
                );
            }
            Ok(())
        })?;
        self.left -= page.outcomes.len() as u64;
        Ok(page.outcomes)
    }

    pub(super) fn has_unstarted(mut self) -> Result<bool> {
        let is_unstarted =
            |it: &Outcome| matches!(it.1, Verdict::Missing(Miss::Waiting | Miss::Held));
        loop {
            match self.next_page()? {
                end if end.is_empty() => return Ok(false),
                page if page.iter().any(is_unstarted) => return Ok(true),
                _ => {}
            }
        }
    }

    fn take_report(&mut self, report: Report, view: View<'_>, page: &mut Page) -> Result<()> {
        let (Report::Answers(number, _) | Report::Rest(number, _)) = report;
        let part = PartId(self.jid, number);
        let planned = view.part(part)?;
        let failure =
            |text: String| Verdict::Returned(1, Value::from(text).to_string().into_bytes());
        let rtype = &planned.part.rtype;
        let verdict = match report {
            Report::Rest(_, Rest::Missing(miss)) if self.reading != Reading::Live => {
                self.last_miss.insert(number, miss);
                return Ok(());
            }
            Report::Rest(_, Rest::Missing(miss)) => Verdict::Missing(miss),
            Report::Rest(_, Rest::Refused(why)) => failure(why),
            Report::Rest(_, Rest::Lacking) if planned.named => failure(format!(
                "'{}' is not available for resources of type {rtype}.",
                self.function
            )),
            Report::Rest(_, Rest::Lacking) => Verdict::Skipped(rtype.clone()),
            Report::Answers(_, answers) => {
                let (ids, given) = (
                    Vec::from_iter(planned.part.ids.lines()),
                    self.given.entry(number).or_default(),
                );
                for answer in answers {
                    let Some(id) =
                        ids.get(answer.index as usize).filter(|_| given.insert(answer.index))
                    else {
                        continue;
                    };
                    let json = match answer.pieces {
                        0 => answer.json,
                        count => [view.pieces(part, answer.index, count)?, answer.json].concat(),
                    };
                    page.add(planned.label(id), Verdict::Returned(answer.retcode, json));
                }
                return Ok(());
            }
        };
        self.give_rest(&planned, &verdict, page);
        Ok(())
    }

    fn give_rest(&mut self, planned: &PlannedPart, verdict: &Verdict, page: &mut Page) {
        let given = self.given.entry(planned.part.number).or_default();
        for (_, id) in (0..).zip(planned.part.ids.lines()).filter(|(index, _)| given.insert(*index))
        {
            page.add(planned.label(id), verdict.clone());
        }
    }
}

impl Page {
    fn add(&mut self, label: String, verdict: Verdict) {
        let json = if let Verdict::Returned(_, json) = &verdict { json.len() } else { 0 };
        self.bytes += OUTCOME_BYTES + label.len() + json;
        self.outcomes.push((label, verdict));
    }
}
