//! Reads a job's outcomes from the store, a page at a time, with a bit of memory for each target.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use brine_wire::ResourceType;
use brine_wire::jobs::{Jid, PartId};
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::report::{Miss, PlannedPart, Report, Rest};
use super::store::{Store, View};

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
    serde_json::from_slice(json)
        .unwrap_or_else(|why| format!("ERROR: the return is not valid JSON: {why}").into())
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Reading {
    /// The first that is heard of each target, as it comes.
    Live,
    /// The returns so far, and then where each other target stands.
    Final,
}

/// Gives one outcome for each of a job's targets.
pub(crate) struct Results {
    store: Arc<Store>,
    jid: Jid,
    function: String,
    reading: Reading,
    next_report: u32,
    /// Set once a final reading has come to the end of the log.
    next_part: Option<u32>,
    given: HashMap<u32, RoaringBitmap>,
    last_miss: HashMap<u32, Miss>,
    left: u64,
}

#[derive(Default)]
struct Page {
    outcomes: Vec<Outcome>,
    bytes: usize,
}

impl Results {
    pub(super) fn new(
        store: Arc<Store>,
        jid: Jid,
        function: String,
        targets: u64,
        reading: Reading,
    ) -> Self {
        let (given, last_miss) = Default::default();
        Self {
            store,
            jid,
            function,
            reading,
            next_report: 0,
            next_part: None,
            given,
            last_miss,
            left: targets,
        }
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.left == 0
    }

    /// Reads the disk. An empty page means that there is nothing more for now.
    pub(crate) fn next_page(&mut self) -> Result<Vec<Outcome>> {
        let (store, mut page) = (self.store.clone(), Page::default());
        store.read(|view| {
            if self.next_part.is_none() {
                view.reports(self.jid, self.next_report, |report| {
                    self.next_report += 1;
                    self.take_report(report, view, &mut page).map(|()| page.bytes < PAGE_BYTES)
                })?;
            }
            if self.reading == Reading::Final && page.outcomes.is_empty() && !self.is_complete() {
                view.parts(self.jid, *self.next_part.get_or_insert(0), |planned| {
                    let number = planned.part.number;
                    self.next_part = Some(number + 1);
                    let running = view.claim(PartId(self.jid, number))?.map(|_| Miss::Running);
                    let miss = running.or(self.last_miss.remove(&number)).unwrap_or(Miss::Waiting);
                    self.give_rest(&planned, &Verdict::Missing(miss), &mut page);
                    Ok(page.bytes < PAGE_BYTES)
                })?;
            }
            Ok(())
        })?;
        self.left -= page.outcomes.len() as u64;
        Ok(page.outcomes)
    }

    fn take_report(&mut self, report: Report, view: View<'_>, page: &mut Page) -> Result<()> {
        let (Report::Answers(number, _) | Report::Rest(number, _)) = report;
        let part = PartId(self.jid, number);
        let planned = view.part(part)?;
        let failure =
            |text: String| Verdict::Returned(1, Value::from(text).to_string().into_bytes());
        let rtype = &planned.part.rtype;
        let verdict = match report {
            Report::Rest(_, Rest::Missing(miss)) if self.reading == Reading::Final => {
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
