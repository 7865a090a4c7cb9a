//! The minion's local copy of its mine. The daemon and one-shot calls share the file, and always
//! send masters all of it.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use brine_runtime::clock::Timestamp;
use brine_runtime::config::Paths;
use brine_runtime::daemon::blocking;
use brine_runtime::storage::{self, Format};
use brine_transport::{CallError, Sender};
use brine_wire::minion::mine::{MineEntry, MineReply, MineUpdate};
use brine_wire::{Generation, ToMaster};

const FORMAT: Format = Format::MINE;

/// Maximum attempts to send the mine when other processes keep superseding it.
const MAX_ATTEMPTS: usize = 20;

pub(super) type Entries = BTreeMap<String, MineEntry>;

#[derive(Debug, thiserror::Error)]
pub(super) enum SendError {
    #[error(transparent)]
    Call(#[from] CallError),
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

/// The directory that contains the mine file.
#[derive(Clone)]
pub(super) struct MineCache(PathBuf);

impl MineCache {
    pub(super) fn new(paths: &Paths) -> Self {
        Self(paths.data.join("mine"))
    }

    pub(super) async fn read(&self) -> Result<MineUpdate> {
        let this = self.clone();
        blocking(move || this.load()).await
    }

    /// Edits the entries. Fails without changing anything if the mine would become too large.
    pub(super) async fn change(
        &self,
        edit: impl FnOnce(&mut Entries) + Send + 'static,
    ) -> Result<()> {
        self.rewrite(|mine| {
            let before = mine.entries.clone();
            edit(&mut mine.entries);
            if mine.entries != before {
                // Use the clock, so that after losing its disk the minion still outranks an offline
                // master's old copy.
                mine.generation = mine.generation.next().max(Generation(Timestamp::now().0));
            }
        })
        .await
    }

    /// Returns once the master has the current version of the mine, or a newer one.
    pub(super) async fn send(&self, master: &Sender<ToMaster>) -> Result<(), SendError> {
        for _ in 0..MAX_ATTEMPTS {
            match master.call(self.read().await?).await? {
                MineReply::Stored => return Ok(()),
                MineReply::Superseded(master_generation) => {
                    self.advance_past(master_generation).await?
                }
            }
        }
        Err(anyhow!("other processes kept sending this minion's mine at the same time").into())
    }

    /// Raises the generation above the master's, so that a minion whose disk was wiped or restored
    /// is not ignored.
    async fn advance_past(&self, master_generation: Generation) -> Result<()> {
        self.rewrite(move |mine| mine.generation = mine.generation.max(master_generation.next()))
            .await
    }

    /// Applies `edit` under the lock, and saves the file only if the generation changed.
    async fn rewrite(&self, edit: impl FnOnce(&mut MineUpdate) + Send + 'static) -> Result<()> {
        let this = self.clone();
        blocking(move || {
            let _lock = this.lock()?;
            let mut mine = this.load()?;
            let before = mine.generation;
            edit(&mut mine);
            mine.check_size()?;
            if mine.generation == before { Ok(()) } else { FORMAT.save(&this.file(), &mine) }
        })
        .await
    }

    /// Locks the directory, because the file itself gets replaced.
    fn lock(&self) -> Result<File> {
        self.0.parent().map(storage::private_dir).transpose()?;
        storage::private_dir(&self.0)?;
        storage::lock_dir(&self.0).with_context(|| format!("cannot lock {}", self.0.display()))
    }

    fn load(&self) -> Result<MineUpdate> {
        let mine = FORMAT.load(&self.file());
        Ok(mine.context("the mine is unreadable; remove its file to reset it")?.unwrap_or_default())
    }

    fn file(&self) -> PathBuf {
        self.0.join("entries")
    }
}
