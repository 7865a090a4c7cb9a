//! Stores runs in the `jobs` bank. A run's rows are in the group of its job, so they replicate, expire
//! and are backed up with it.
//!
//! Each term has its own log: a copy of the whole record, and then entries. The run is the log of the
//! latest term whose copy is complete, so nothing that an earlier owner still writes can change it.

use anyhow::{Context, Result};
use brine_runtime::daemon::blocking;
use brine_wire::codec;
use brine_wire::minion::jobs::Jid;
use brine_wire::peer::banks::{Name, Pick, Version};
use brine_wire::value::text;
use serde::{Deserialize, Serialize};

use super::describe::Progress;
use super::record::Record;
use super::view::{Control, RunSummary};
use crate::cluster::banks::{Bank, Change, Pin, Receipt, Snapshot};
use crate::cluster::ownership::Owner;
use crate::jobs::{group, jid_of};

// The first byte of a row's key. The job cache has the lower ones.
const HEAD: &[u8] = &[16];
/// The latest [`Control`], with its round.
const CONTROL: &[u8] = &[17];
const PROGRESS: &[u8] = &[18];
/// Has the version that the head had in a backup that was restored.
const RESTORED: &[u8] = &[19];
/// Followed by the term and the row's number.
const LOG: &[u8] = &[20];

/// A longer entry takes several rows. A row's first byte says whether another follows. The size
/// leaves the bank room for its own data in a page of 1 MiB.
const PIECE_BYTES: usize = (1 << 20) - 1024;

/// The most that is stored of a step's progress, and of all steps'.
pub(super) const MAX_PROGRESS_BYTES: usize = 4 << 20;

/// What lists and takeovers need to know of a run.
#[derive(Serialize, Deserialize)]
pub(super) struct Head {
    pub(super) owner: Owner,
    pub(super) account: String,
    pub(super) summary: RunSummary,
}

/// A run, as far as this master has its rows.
pub(super) struct Stored {
    pub(super) record: Record,
    pub(super) progress: Progress,
    /// How many rows of the log have been read, and their size.
    pub(super) rows: u32,
    pub(super) bytes: usize,
    /// The version of the head.
    pub(super) version: Version,
    /// It comes from a backup, so it may lack steps that have run.
    pub(super) is_restored: bool,
}

#[derive(Clone)]
pub(super) struct Store(pub(super) Bank);

impl Store {
    pub(super) async fn write(&self, changes: Vec<Change>) -> Result<Receipt> {
        let bank = self.0.clone();
        blocking(move || bank.write(changes)).await
    }

    pub(super) async fn pin(&self, jid: Jid) -> Pin {
        let bank = self.0.clone();
        blocking(move || bank.pin_for_write(&group(jid))).await
    }

    /// Copies the run from the other members.
    pub(super) async fn fetch(&self, jid: Jid) -> Result<Pin> {
        self.0.fetch_group(&group(jid)).await
    }

    /// Reads the local rows. With `earlier`, it reads only what has been added.
    pub(super) async fn read(&self, jid: Jid, earlier: Option<Stored>) -> Result<Option<Stored>> {
        let bank = self.0.clone();
        blocking(move || bank.read(|snapshot| read(snapshot, jid, earlier))).await
    }

    /// The rows of a term's log, to be written again.
    pub(super) async fn log(&self, jid: Jid, term: u32) -> Result<Vec<Change>> {
        let (bank, range) = (self.0.clone(), (log_key(term, 0), log_key(term, u32::MAX)));
        let read = move || {
            let mut rows = Vec::new();
            bank.read(|snapshot| {
                snapshot.range(&group(jid), (&range.0, &range.1), |key, value| {
                    rows.push(Change::put(&group(jid), key, value.to_vec()));
                    Ok(true)
                })
            })?;
            anyhow::Ok(rows)
        };
        blocking(read).await
    }

    /// Every run of the cluster, oldest first.
    pub(super) async fn heads(&self) -> Result<Vec<(Jid, Head)>> {
        let (mut heads, mut next) = (Vec::new(), Some(Name::new()));
        while let Some(from) = next {
            let page = self.0.pick(&Pick { key: HEAD.to_vec().into(), from, among: None }).await?;
            for (group, row) in &page.rows {
                heads.push((jid_of(group)?, codec::decode(&row.value)?));
            }
            next = page.next;
        }
        Ok(heads)
    }

    /// The unfinished runs that this master has rows of. It notes in each that it `is_restored`.
    pub(super) fn unfinished(&self, is_restored: bool) -> Result<Vec<(Jid, Owner)>> {
        let (mut runs, mut marks) = (Vec::new(), Vec::new());
        self.0.read(|snapshot| {
            for group in snapshot.groups()? {
                let Some((head, version)) = head(snapshot, &group)? else { continue };
                if !head.summary.status.has_ended() {
                    runs.push((jid_of(&group)?, head.owner));
                    marks.push(Change::put_at(&group, RESTORED, version, Vec::new()));
                }
            }
            Ok(())
        })?;
        if is_restored && !marks.is_empty() {
            self.0.write(marks)?;
        }
        Ok(runs)
    }

    /// What a user last asked of this round, on any reachable member.
    pub(super) async fn control(&self, jid: Jid, round: u32) -> Result<Option<Control>> {
        let among = Some([Name::from(group(jid))].into_iter().collect());
        let pick = Pick { key: CONTROL.to_vec().into(), from: Name::new(), among };
        let Some(row) = self.0.pick_best_effort(&pick).await?.rows.into_values().next() else {
            return Ok(None);
        };
        let (of_round, control): (u32, Control) = codec::decode(&row.value)?;
        Ok((of_round == round).then_some(control))
    }

    /// Nothing in its round replaces a cancellation.
    pub(super) async fn write_control(
        &self,
        jid: Jid,
        round: u32,
        control: Control,
    ) -> Result<Receipt> {
        let bank = self.0.clone();
        let write = move || {
            let last = bank.read(|snapshot| snapshot.version(&group(jid), CONTROL))?;
            let number = match last.filter(|last| last.0 == u64::from(round)) {
                _ if control == Control::Cancel => u64::MAX,
                last => last.map_or(0, |last| last.1.saturating_add(1).min(u64::MAX - 1)),
            };
            let (version, value) =
                (Version(round.into(), number), codec::encode(&(round, control)));
            bank.write(vec![Change::put_at(&group(jid), CONTROL, version, value)])
        };
        blocking(write).await
    }
}

pub(super) fn head_row(record: &Record, version: Version) -> Change {
    let head = Head {
        owner: record.owner,
        account: record.principal.account(),
        summary: record.summary(),
    };
    Change::put_at(&group(record.jid), HEAD, version, codec::encode(&head))
}

pub(super) fn progress_row(jid: Jid, progress: &Progress, version: Version) -> Option<Change> {
    let texts = Vec::from_iter(progress.iter().map(|(tag, value)| (tag, text::encode(value))));
    let value = codec::encode(&texts);
    (value.len() <= MAX_PROGRESS_BYTES)
        .then(|| Change::put_at(&group(jid), PROGRESS, version, value))
}

/// The rows of an encoded entry or record, which are counted in `rows`.
pub(super) fn log_rows(jid: Jid, term: u32, rows: &mut u32, encoded: &[u8]) -> Vec<Change> {
    let (mut pieces, mut changes) = (encoded.chunks(PIECE_BYTES).peekable(), Vec::new());
    while let Some(piece) = pieces.next() {
        let value = [&[u8::from(pieces.peek().is_some())][..], piece].concat();
        changes.push(Change::put(&group(jid), &log_key(term, *rows), value));
        *rows += 1;
    }
    changes
}

fn head(snapshot: &Snapshot, group: &[u8]) -> Result<Option<(Head, Version)>> {
    let Some(value) = snapshot.get(group, HEAD)? else { return Ok(None) };
    Ok(Some((codec::decode(&value)?, snapshot.version(group, HEAD)?.unwrap_or_default())))
}

fn read(snapshot: &Snapshot, jid: Jid, mut earlier: Option<Stored>) -> Result<Option<Stored>> {
    let group = group(jid);
    let Some((head, version)) = head(snapshot, &group)? else { return Ok(None) };
    for term in (0..=head.owner.term).rev() {
        let (mut record, mut rows, mut bytes) = match earlier
            .take_if(|it| it.record.owner.term == term)
        {
            Some(Stored { record, rows, bytes, .. }) => (record, rows, bytes),
            None => match entry_at(snapshot, jid, term, 0)? {
                Some((encoded, rows)) => (codec::decode::<Record>(&encoded)?, rows, encoded.len()),
                None => continue,
            },
        };
        while let Some((encoded, next)) = entry_at(snapshot, jid, term, rows)? {
            record.apply(codec::decode(&encoded)?);
            (rows, bytes) = (next, bytes + encoded.len());
        }
        let mut progress = Progress::new();
        if let Some(value) = snapshot.get(&group, PROGRESS)? {
            let texts: Vec<(String, String)> = codec::decode(&value)?;
            progress.extend(
                texts.into_iter().filter_map(|(tag, json)| Some((tag, text::decode(&json).ok()?))),
            );
        }
        let is_restored = snapshot.version(&group, RESTORED)? >= Some(version);
        return Ok(Some(Stored { record, progress, rows, bytes, version, is_restored }));
    }
    Ok(None)
}

/// The entry that starts at a row, and the number of the row after it. Rows arrive in any order, so
/// a log ends at the first that is missing.
fn entry_at(
    snapshot: &Snapshot,
    jid: Jid,
    term: u32,
    mut row: u32,
) -> Result<Option<(Vec<u8>, u32)>> {
    let mut encoded = Vec::new();
    while let Some(value) = snapshot.get(&group(jid), &log_key(term, row))? {
        let (has_more, piece) = value.split_first().context("a row of the run is empty")?;
        encoded.extend_from_slice(piece);
        row += 1;
        if *has_more == 0 {
            return Ok(Some((encoded, row)));
        }
    }
    Ok(None)
}

fn log_key(term: u32, row: u32) -> Vec<u8> {
    [LOG, &term.to_be_bytes(), &row.to_be_bytes()].concat()
}
