//! Banks in which each minion is a group of one row, whose version begins with the minion's epoch.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_common::service::{Complaint, blocking};
use brine_wire::MinionId;
use brine_wire::banks::{Mark, Name, Pick, Version};
use brine_wire::peer_link::Decision;

use super::{Bank, Change};
use crate::cluster::Catalog;

/// Rows that are void are looked for this soon after a key changes, and this often otherwise.
const AFTER_A_KEY: Duration = Duration::from_secs(1);
const OTHERWISE: Duration = Duration::from_secs(600);

pub(crate) type Marks = BTreeMap<Name, Mark>;

pub(crate) fn group(minion: &MinionId) -> Name {
    Name::from(minion.as_str())
}

impl Bank {
    /// The key of each minion's row.
    pub(crate) fn key(&self) -> &'static [u8] {
        self.name.as_str().as_bytes()
    }

    pub(crate) fn rows_of(&self, groups: impl IntoIterator<Item = Name>) -> Pick {
        let among = Some(groups.into_iter().collect());
        Pick { key: Name::from(self.key()), from: Name::new(), among }
    }

    /// What the masters within reach hold. A write does not wait for one that is away.
    pub(crate) async fn marks(&self, mut pick: Pick) -> Result<Marks> {
        let mut marks = Marks::new();
        loop {
            let picked = self.glean(&pick).await?;
            marks.extend(picked.rows.into_iter().map(|(group, row)| (group, row.mark)));
            let Some(next) = picked.next else { return Ok(marks) };
            pick.from = next;
        }
    }

    /// Deletes the rows that this master holds, here and on the others.
    pub(crate) fn clear(&self) -> Result<()> {
        self.delete(self.read(|snapshot| snapshot.groups())?.into_iter().map(|it| (it, None)))
    }

    /// Readers pass over a void row at once. This frees its space, and tells the other masters.
    pub(crate) async fn keep_purging(self, catalog: Catalog) {
        let (mut last, mut complaint) = (None::<(u64, Instant)>, Complaint::default());
        loop {
            let revision = catalog.revision().keys;
            if last.is_none_or(|(seen, at)| seen != revision || at.elapsed() > OTHERWISE) {
                let (bank, catalog) = (self.clone(), catalog.clone());
                match blocking(move || bank.purge(&catalog)).await {
                    Ok(()) => last = Some((revision, Instant::now())),
                    Err(error) => {
                        complaint.warn(format!("cannot purge the bank {}: {error:#}", self.name))
                    }
                }
            }
            tokio::time::sleep(AFTER_A_KEY).await;
        }
    }

    /// A row whose epoch is later than its key's record has only overtaken that, and stays.
    fn purge(&self, catalog: &Catalog) -> Result<()> {
        self.delete(catalog.keys().into_iter().map(|(minion, record)| {
            let last_void = match record.decision {
                Decision::Accepted => record.epoch.0.saturating_sub(1),
                Decision::Rejected | Decision::Deleted => record.epoch.0,
            };
            (group(&minion).into_vec(), Some(Version(last_void, u64::MAX)))
        }))
    }

    /// Each group goes up to the version that is given, or else up to the one that is held.
    fn delete(&self, groups: impl Iterator<Item = (Vec<u8>, Option<Version>)>) -> Result<()> {
        let changes = self.read(|snapshot| {
            let mut changes = Vec::new();
            for (group, through) in groups {
                if let Some(held) = snapshot.version(&group, self.key())?
                    && through.is_none_or(|through| held <= through)
                {
                    changes.push(Change::delete(&group, through.unwrap_or(held)));
                }
            }
            Ok(changes)
        })?;
        if changes.is_empty() { Ok(()) } else { self.write(changes).map(drop) }
    }
}
