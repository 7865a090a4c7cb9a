//! The job cache on disk.

use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Context, Result};
use brine_common::clock::Timestamp;
use brine_common::stored::Format;
use brine_wire::jobs::{Jid, PartId};
use brine_wire::{InstanceId, codec};
use redb::{ReadTransaction, ReadableTable, TableDefinition, WriteTransaction};
use serde::de::DeserializeOwned;

use super::report::{Header, PlannedPart, Report};
use crate::database::Database;

const FORMAT: Format = Format { name: "jobs", version: 1 };

type Rows = TableDefinition<'static, (u64, u32), &'static [u8]>;

const HEADERS: TableDefinition<u64, &[u8]> = TableDefinition::new("headers");
/// Whether a job is still open, and when something last happened in it.
const ACTIVITY: TableDefinition<u64, (bool, u64)> = TableDefinition::new("activity");
const PARTS: Rows = TableDefinition::new("parts");
const REPORTS: Rows = TableDefinition::new("reports");
/// The parts that are running, each with the process that claimed it.
const CLAIMS: TableDefinition<(u64, u32), [u8; 16]> = TableDefinition::new("claims");
/// The leading pieces of large returns, by job, part, target and number.
const PIECES: TableDefinition<(u64, u32, u32, u8), &[u8]> = TableDefinition::new("pieces");

pub(super) enum Write {
    Header(Jid, Vec<u8>),
    Activity(Jid, Activity),
    Part(Jid, PlannedPart),
    /// With its place in the job's log.
    Report(Jid, u32, Report),
    Claim(PartId, Option<InstanceId>),
    Piece(PartId, u32, u8, Vec<u8>),
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Activity {
    pub(super) is_open: bool,
    pub(super) last: Timestamp,
}

pub(super) struct Store(Database);

impl Store {
    pub(super) fn open(data: &Path) -> Result<Self> {
        Database::open(&data.join("jobs.redb"), FORMAT, |transaction| {
            apply(transaction, Vec::new())
        })
        .map(Self)
    }

    pub(super) fn write(&self, writes: Vec<Write>) -> Result<()> {
        self.0.write(|transaction| apply(transaction, writes))
    }

    /// Reads from one moment's state.
    pub(super) fn read<T>(&self, read: impl FnOnce(View<'_>) -> Result<T>) -> Result<T> {
        self.0.read(|transaction| read(View(transaction)))
    }

    pub(super) fn delete(&self, jobs: &[Jid]) -> Result<()> {
        self.0.write(|transaction| {
            for &jid in jobs {
                transaction.open_table(HEADERS)?.remove(jid.0)?;
                transaction.open_table(ACTIVITY)?.remove(jid.0)?;
                transaction.open_table(PARTS)?.retain_in(rows(jid, 0), |_, _| false)?;
                transaction.open_table(REPORTS)?.retain_in(rows(jid, 0), |_, _| false)?;
                let pieces = (jid.0, 0, 0, 0)..=(jid.0, u32::MAX, u32::MAX, u8::MAX);
                transaction.open_table(PIECES)?.retain_in(pieces, |_, _| false)?;
            }
            Ok(())
        })
    }
}

#[derive(Clone, Copy)]
pub(super) struct View<'a>(&'a ReadTransaction);

impl View<'_> {
    /// Every job, oldest first.
    pub(super) fn jobs(self) -> Result<Vec<(Jid, Activity)>> {
        let table = self.0.open_table(ACTIVITY)?;
        table
            .iter()?
            .map(|row| Ok(row.map(|(jid, row)| (Jid(jid.value()), activity(row.value())))?))
            .collect()
    }

    pub(super) fn job(self, jid: Jid) -> Result<Option<(Header, Activity)>> {
        let (headers, activities) = (self.0.open_table(HEADERS)?, self.0.open_table(ACTIVITY)?);
        let rows = headers.get(jid.0)?.zip(activities.get(jid.0)?);
        rows.map(|(header, row)| Ok((codec::decode(header.value())?, activity(row.value()))))
            .transpose()
    }

    pub(super) fn part(self, PartId(jid, number): PartId) -> Result<PlannedPart> {
        let table = self.0.open_table(PARTS)?;
        let row = table
            .get((jid.0, number))?
            .with_context(|| format!("job {jid} has left the job cache"))?;
        Ok(codec::decode(row.value())?)
    }

    /// Visits the job's parts from `first` on, for as long as `visit` returns true.
    pub(super) fn parts(
        self,
        jid: Jid,
        first: u32,
        visit: impl FnMut(PlannedPart) -> Result<bool>,
    ) -> Result<()> {
        self.visit(PARTS, jid, first, visit)
    }

    /// Visits the job's log from place `first` on, for as long as `visit` returns true.
    pub(super) fn reports(
        self,
        jid: Jid,
        first: u32,
        visit: impl FnMut(Report) -> Result<bool>,
    ) -> Result<()> {
        self.visit(REPORTS, jid, first, visit)
    }

    pub(super) fn claim(self, PartId(jid, number): PartId) -> Result<Option<InstanceId>> {
        Ok(self.0.open_table(CLAIMS)?.get((jid.0, number))?.map(|row| InstanceId(row.value())))
    }

    /// The first `count` pieces of a target's return, joined.
    pub(super) fn pieces(
        self,
        PartId(jid, number): PartId,
        index: u32,
        count: u8,
    ) -> Result<Vec<u8>> {
        let (table, mut json) = (self.0.open_table(PIECES)?, Vec::new());
        for row in table.range((jid.0, number, index, 0)..(jid.0, number, index, count))? {
            json.extend_from_slice(row?.1.value());
        }
        Ok(json)
    }

    fn visit<T: DeserializeOwned>(
        self,
        table: Rows,
        jid: Jid,
        first: u32,
        mut visit: impl FnMut(T) -> Result<bool>,
    ) -> Result<()> {
        let table = self.0.open_table(table)?;
        for row in table.range(rows(jid, first))? {
            if !visit(codec::decode(row?.1.value())?)? {
                break;
            }
        }
        Ok(())
    }
}

fn apply(transaction: &WriteTransaction, writes: Vec<Write>) -> Result<()> {
    let (mut headers, mut activities) =
        (transaction.open_table(HEADERS)?, transaction.open_table(ACTIVITY)?);
    let (mut parts, mut reports) =
        (transaction.open_table(PARTS)?, transaction.open_table(REPORTS)?);
    let (mut claims, mut pieces) =
        (transaction.open_table(CLAIMS)?, transaction.open_table(PIECES)?);
    for write in writes {
        match write {
            Write::Header(jid, header) => drop(headers.insert(jid.0, &*header)?),
            Write::Activity(jid, now) => drop(activities.insert(jid.0, (now.is_open, now.last.0))?),
            Write::Part(jid, planned) => {
                drop(parts.insert((jid.0, planned.part.number), &*codec::encode(&planned))?)
            }
            Write::Report(jid, place, report) => {
                drop(reports.insert((jid.0, place), &*codec::encode(&report))?)
            }
            Write::Claim(PartId(jid, number), Some(instance)) => {
                drop(claims.insert((jid.0, number), instance.0)?)
            }
            Write::Claim(PartId(jid, number), None) => drop(claims.remove((jid.0, number))?),
            Write::Piece(PartId(jid, part), index, number, json) => {
                drop(pieces.insert((jid.0, part, index, number), &*json)?)
            }
        }
    }
    Ok(())
}

fn rows(jid: Jid, first: u32) -> RangeInclusive<(u64, u32)> {
    (jid.0, first)..=(jid.0, u32::MAX)
}

fn activity((is_open, last): (bool, u64)) -> Activity {
    Activity { is_open, last: Timestamp(last) }
}
