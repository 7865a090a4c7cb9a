//! The job cache, stored as rows of the `jobs` bank. Each job is one group, so its rows are placed
//! together.

use anyhow::{Context, Result};
use brine_runtime::clock::Timestamp;
use brine_wire::minion::jobs::{Jid, PartId};
use brine_wire::minion::reactions::ReactionKey;
use brine_wire::peer::banks::{Name, Pick, Version};
use brine_wire::{InstanceId, StoreId, codec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::report::{JobHeader, PartStatus, PlannedPart, Report};
use crate::cluster::banks::{Bank, Change, Receipt, Snapshot};
use crate::cluster::ownership::Owner;

/// The version of the rows of term 0. It is above that of any row that is versioned by time.
const FIRST_TERM_VERSION: u64 = 1 << 62;

/// The first number in the key of a report of a later term than 0. The term and the index follow.
const LATER_TERM: u32 = u32::MAX - 1;

/// The first byte of a row's key. It is followed by big-endian numbers, so that keys sort
/// numerically. Those from 16 on are for stored runs.
#[derive(Clone, Copy)]
enum RowKind {
    JobHeader = 1,
    State = 2,
    Part = 3,
    /// The minion instance that is running a part, if any.
    Claim = 4,
    /// A leading piece of a large return, keyed by part, target and piece number.
    Piece = 5,
    Report = 6,
    /// A report that another member stored while the origin was unreachable, keyed by part and
    /// first target.
    Copy = 7,
    /// Another member has cancelled the job.
    Cancellation = 8,
    /// In the group of an idempotency key: its job, or a member's claim on it.
    Idempotency = 9,
    /// The group of the job's idempotency key.
    KeyGroup = 10,
}

pub(super) enum Write {
    JobHeader(Jid, Vec<u8>),
    State(Jid, JobState),
    Part(Jid, PlannedPart),
    /// A report and its index in the job's log.
    Report(Jid, u32, Report),
    Copy(Jid, Report),
    Claim(PartId, Option<InstanceId>),
    Piece(PartId, u32, u8, Vec<u8>),
    Cancellation(Jid),
    /// A key's group, the row's name and its value.
    Idempotency(Jid, Vec<u8>, Vec<u8>),
    KeyGroup(Jid, Jid),
    /// Deletes the job on every member.
    Eviction(Jid),
    /// A write by the owner of a job that can be taken over. It replaces no row of a later owner.
    Fenced(Tenure, Box<Write>),
}

/// Orders the writes of a job's successive owners.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Tenure {
    pub(super) term: u32,
    /// How many rows the owner has written.
    pub(super) revision: u64,
}

impl Tenure {
    pub(super) fn of_term(term: u32) -> Self {
        Self { term, revision: 0 }
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct JobState {
    /// The master that runs the job. Other members write only copies, pieces and cancellations.
    #[serde(rename = "asker")]
    pub(super) origin: StoreId,
    pub(super) is_open: bool,
    /// A target is marked lost, so a late return may still arrive.
    #[serde(rename = "is_owed")]
    pub(super) awaits_late_return: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_cancelled: bool,
    #[serde(rename = "last")]
    pub(super) updated_at: Timestamp,
    /// The run's deduplication key, if the minion started the run itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "adopted")]
    pub(super) local_run_key: Option<ReactionKey>,
    /// The job is a runner's that has not ended. It is not open, since no minion is to get it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_running_runner: bool,
    /// The runner is a stored run, which outlives its master's process.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_stored_run: bool,
    /// Present if another member may take the job over.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) tenure: Option<Tenure>,
}

impl JobState {
    pub(super) fn closed(origin: StoreId) -> Self {
        Self {
            origin,
            is_open: false,
            awaits_late_return: false,
            is_cancelled: false,
            updated_at: Timestamp::now(),
            local_run_key: None,
            is_running_runner: false,
            is_stored_run: false,
            tenure: None,
        }
    }

    pub(super) fn owner(&self) -> Option<Owner> {
        self.tenure.map(|tenure| Owner { store: self.origin, term: tenure.term })
    }
}

/// A position in a job's reports: first each owner's log, then the copies.
#[derive(Clone)]
pub(super) struct ReportCursor(Vec<u8>);

impl Default for ReportCursor {
    fn default() -> Self {
        Self(key(RowKind::Report, &[]))
    }
}

impl ReportCursor {
    pub(super) fn at_copies() -> Self {
        Self(key(RowKind::Copy, &[]))
    }
}

/// One page of the cluster's jobs, oldest first, and the start of the next page.
pub(super) type JobPage<T> = (Vec<(Jid, T)>, Option<Name>);

#[derive(Clone)]
pub(super) struct Store(pub(super) Bank);

impl Store {
    pub(super) fn write(&self, writes: Vec<Write>) -> Result<Receipt> {
        self.0.write(writes.into_iter().map(|write| write.into_change(None)).collect())
    }

    /// Reads from a snapshot of this master's local rows.
    pub(super) fn read<T>(&self, read: impl FnOnce(View<'_>) -> Result<T>) -> Result<T> {
        self.0.read(|snapshot| read(View(snapshot)))
    }

    pub(super) async fn headers(&self, from: Name) -> Result<JobPage<JobHeader>> {
        self.list(RowKind::JobHeader, from).await
    }

    pub(super) async fn job_states(&self, from: Name) -> Result<JobPage<JobState>> {
        self.list(RowKind::State, from).await
    }

    /// Filters `jobs` to those for which a reachable member has stored a cancellation.
    pub(super) async fn cancelled_among(&self, jobs: &[Jid]) -> Result<Vec<Jid>> {
        let among = Some(jobs.iter().map(|jid| Name::from(group(*jid))).collect());
        let pick = Pick { key: key(RowKind::Cancellation, &[]).into(), from: Name::new(), among };
        self.0.stamps(pick).await?.keys().map(|group| jid(group)).collect()
    }

    async fn list<T: DeserializeOwned>(&self, kind: RowKind, from: Name) -> Result<JobPage<T>> {
        let page = self.0.pick(&Pick { key: key(kind, &[]).into(), from, among: None }).await?;
        let rows =
            page.rows.iter().map(|(group, row)| Ok((jid(group)?, codec::decode(&row.value)?)));
        Ok((rows.collect::<Result<_>>()?, page.next))
    }
}

#[derive(Clone, Copy)]
pub(super) struct View<'a>(&'a Snapshot<'a>);

impl View<'_> {
    /// The jobs stored on this master, oldest first.
    pub(super) fn jobs(self) -> Result<Vec<(Jid, JobState)>> {
        let mut jobs = Vec::new();
        for group in self.0.groups()? {
            let jid = jid(&group)?;
            jobs.extend(self.get(jid, RowKind::State, &[])?.map(|job_state| (jid, job_state)));
        }
        Ok(jobs)
    }

    pub(super) fn job(self, jid: Jid) -> Result<Option<(JobHeader, JobState)>> {
        Ok(self.get(jid, RowKind::JobHeader, &[])?.zip(self.get(jid, RowKind::State, &[])?))
    }

    /// The job's size on disk.
    pub(super) fn bytes(self, jid: Jid) -> Result<u64> {
        self.0.bytes(&group(jid))
    }

    pub(super) fn find_part(self, PartId(jid, number): PartId) -> Result<Option<PlannedPart>> {
        self.get(jid, RowKind::Part, &[number])
    }

    pub(super) fn part(self, part: PartId) -> Result<PlannedPart> {
        self.find_part(part)?
            .with_context(|| format!("job {} was removed from the job cache", part.0))
    }

    /// Visits the job's parts from `first` on, until `visit` returns false.
    pub(super) fn parts(
        self,
        jid: Jid,
        first: u32,
        mut visit: impl FnMut(PlannedPart) -> Result<bool>,
    ) -> Result<()> {
        let range = (&*key(RowKind::Part, &[first]), &*key(RowKind::Part, &[u32::MAX]));
        self.0.range(&group(jid), range, |_, value| visit(codec::decode(value)?))
    }

    /// Visits the origin's reports, and then the copies if `copies` is set, until `visit` returns
    /// false. An earlier owner's reasons for missing returns are left out: it may have been cut off.
    pub(super) fn reports(
        self,
        jid: Jid,
        (from, copies): (&mut ReportCursor, bool),
        mut visit: impl FnMut(Report) -> Result<bool>,
    ) -> Result<()> {
        let last = key(if copies { RowKind::Copy } else { RowKind::Report }, &[u32::MAX; 2]);
        let state: Option<JobState> = self.get(jid, RowKind::State, &[])?;
        let current = report_key(state.and_then(|it| it.tenure).map_or(0, |it| it.term), 0);
        self.0.range(&group(jid), (&from.0.clone(), &last), |key, value| {
            from.0 = [key, &[0]].concat();
            match codec::decode(value)? {
                Report::Status(_, PartStatus::Missing(_)) if key < &current[..] => Ok(true),
                report => visit(report),
            }
        })
    }

    pub(super) fn has_cancellation(self, jid: Jid) -> Result<bool> {
        Ok(self.0.get(&group(jid), &key(RowKind::Cancellation, &[]))?.is_some())
    }

    pub(super) fn claim(self, PartId(jid, number): PartId) -> Result<Option<InstanceId>> {
        Ok(self.get(jid, RowKind::Claim, &[number])?.flatten())
    }

    /// The rows in an idempotency key's group whose names start with `name`.
    pub(super) fn idempotency_rows(self, of_key: Jid, name: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (first, mut rows) = ([&key(RowKind::Idempotency, &[])[..], name].concat(), Vec::new());
        self.0.range(&group(of_key), (&first, &[u8::MAX]), |key, value| {
            rows.extend(key.starts_with(&first).then(|| value.to_vec()));
            Ok(true)
        })?;
        Ok(rows)
    }

    pub(super) fn key_group(self, jid: Jid) -> Result<Option<Jid>> {
        self.get(jid, RowKind::KeyGroup, &[])
    }

    /// Concatenates the first `count` pieces of a target's return.
    pub(super) fn pieces(
        self,
        PartId(jid, part): PartId,
        index: u32,
        count: u8,
    ) -> Result<Vec<u8>> {
        let mut json = Vec::new();
        for number in 0..count.into() {
            json.extend(
                self.0
                    .get(&group(jid), &key(RowKind::Piece, &[part, index, number]))?
                    .unwrap_or_default(),
            );
        }
        Ok(json)
    }

    fn get<T: DeserializeOwned>(
        self,
        jid: Jid,
        kind: RowKind,
        numbers: &[u32],
    ) -> Result<Option<T>> {
        let value = self.0.get(&group(jid), &key(kind, numbers))?;
        Ok(value.map(|value| codec::decode(&value)).transpose()?)
    }
}

impl Write {
    /// The job whose readers may find a new outcome, or its end, after this write.
    pub(super) fn job_with_news(&self) -> Option<Jid> {
        match self {
            Self::State(jid, _) | Self::Report(jid, ..) | Self::Copy(jid, _) => Some(*jid),
            Self::Fenced(_, write) => write.job_with_news(),
            _ => None,
        }
    }

    fn into_change(self, tenure: Option<Tenure>) -> Change {
        let is_owners = matches!(
            self,
            Self::JobHeader(..)
                | Self::State(..)
                | Self::Part(..)
                | Self::Report(..)
                | Self::Claim(..)
        );
        let (jid, key, value) = match self {
            Self::JobHeader(jid, header) => (jid, key(RowKind::JobHeader, &[]), header),
            Self::State(jid, now) => (jid, key(RowKind::State, &[]), codec::encode(&now)),
            Self::Part(jid, planned) => {
                (jid, key(RowKind::Part, &[planned.part.number]), codec::encode(&planned))
            }
            Self::Report(jid, report_index, report) => (
                jid,
                report_key(tenure.map_or(0, |it| it.term), report_index),
                codec::encode(&report),
            ),
            Self::Copy(jid, report) => {
                let numbers = match &report {
                    Report::Returns(part, returns) => {
                        [*part, returns.first().map_or(0, |it| it.index)]
                    }
                    Report::Status(part, _) => [*part, u32::MAX],
                };
                (jid, key(RowKind::Copy, &numbers), codec::encode(&report))
            }
            Self::Claim(PartId(jid, part), instance) => {
                (jid, key(RowKind::Claim, &[part]), codec::encode(&instance))
            }
            Self::Piece(PartId(jid, part), index, number, json) => {
                (jid, key(RowKind::Piece, &[part, index, number.into()]), json)
            }
            Self::Cancellation(jid) => (jid, key(RowKind::Cancellation, &[]), Vec::new()),
            Self::Idempotency(jid, name, row) => {
                (jid, [key(RowKind::Idempotency, &[]), name].concat(), row)
            }
            Self::KeyGroup(jid, of_key) => {
                (jid, key(RowKind::KeyGroup, &[]), codec::encode(&of_key))
            }
            Self::Eviction(jid) => return Change::evict(&group(jid)),
            Self::Fenced(tenure, write) => return write.into_change(Some(tenure)),
        };
        match tenure.filter(|_| is_owners) {
            Some(Tenure { term, revision }) => {
                let version = Version(FIRST_TERM_VERSION + u64::from(term), revision);
                Change::put_at(&group(jid), &key, version, value)
            }
            None => Change::put(&group(jid), &key, value),
        }
    }
}

pub(crate) fn group(jid: Jid) -> [u8; 8] {
    jid.0.to_be_bytes()
}

pub(crate) fn jid(group: &[u8]) -> Result<Jid> {
    Ok(Jid(u64::from_be_bytes(
        group.try_into().context("a group in the job cache has an invalid job id")?,
    )))
}

fn report_key(term: u32, index: u32) -> Vec<u8> {
    match term {
        0 => key(RowKind::Report, &[index]),
        _ => key(RowKind::Report, &[LATER_TERM, term, index]),
    }
}

fn key(kind: RowKind, numbers: &[u32]) -> Vec<u8> {
    [kind as u8].into_iter().chain(numbers.iter().flat_map(|number| number.to_be_bytes())).collect()
}
