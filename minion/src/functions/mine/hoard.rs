//! The minion's own copy of its mine. The service and one-shot calls share the file, and masters
//! are sent the whole of it.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use brine_common::clock::Timestamp;
use brine_common::service::blocking;
use brine_common::stored::{self, Format};
use brine_common::transport::Sender;
use brine_wire::mine::{MineEntry, MineReply, MineUpdate};
use brine_wire::{Generation, ToMaster};

use crate::config::Config;

const FORMAT: Format = Format::MINE;

/// How often the mine is sent again when another process has sent it meanwhile.
const ATTEMPTS: usize = 20;

pub(super) type Entries = BTreeMap<String, MineEntry>;

/// The folder that holds the file.
#[derive(Clone)]
pub(super) struct Hoard(PathBuf);

impl Hoard {
    pub(super) fn of(config: &Config) -> Self {
        Self(config.paths.data.join("mine"))
    }

    pub(super) async fn read(&self) -> Result<MineUpdate> {
        let this = self.clone();
        blocking(move || this.load()).await
    }

    /// A change that would make the mine too large is refused whole.
    pub(super) async fn change(
        &self,
        edit: impl FnOnce(&mut Entries) + Send + 'static,
    ) -> Result<()> {
        self.rewrite(|mine| {
            let before = mine.entries.clone();
            edit(&mut mine.entries);
            if mine.entries != before {
                // By the clock, so that it outranks what a master that is away has of a lost disk.
                mine.generation = mine.generation.next().max(Generation(Timestamp::now().0));
            }
        })
        .await
    }

    /// Returns once the master has the mine as it is now, or a later one.
    pub(super) async fn send(&self, master: &Sender<ToMaster>) -> Result<()> {
        for _ in 0..ATTEMPTS {
            match master.call(self.read().await?).await? {
                MineReply::Stored => return Ok(()),
                MineReply::Superseded(held) => self.rise_above(held).await?,
            }
        }
        bail!("others kept sending this minion's mine at the same time")
    }

    /// So that a minion whose disk was wiped or restored is not ignored.
    async fn rise_above(&self, held: Generation) -> Result<()> {
        self.rewrite(move |mine| mine.generation = mine.generation.max(held.next())).await
    }

    /// `edit` raises the generation if there is anything to save.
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

    /// The file itself is replaced, so the lock is on its folder.
    fn lock(&self) -> Result<File> {
        self.0.parent().map(stored::private_dir).transpose()?;
        stored::private_dir(&self.0)?;
        let folder = File::open(&self.0).and_then(|folder| folder.lock().map(|()| folder));
        folder.with_context(|| format!("cannot lock {}", self.0.display()))
    }

    fn load(&self) -> Result<MineUpdate> {
        let mine = FORMAT.load(&self.file());
        Ok(mine
            .context("the mine is unreadable; remove its file to start afresh")?
            .unwrap_or_default())
    }

    fn file(&self) -> PathBuf {
        self.0.join("entries")
    }
}
