//! The `status` and `backup.create` runners.

use std::path::PathBuf;

use anyhow::Result;
use brine_runtime::daemon::blocking;
use brine_runtime::function::Function;
use serde::Deserialize;

use super::{Need, ReplyItem, Runner, RunnerContext};
use crate::api::backup::{self, BackupError};
use crate::api::status::MasterStatus;

pub(super) const RUNNERS: &[Runner] =
    &[Runner::of::<CreateBackup>(Need::Named), Runner::of::<Status>(Need::Named)];

#[derive(Deserialize)]
struct Status {}

impl Function<RunnerContext, ()> for Status {
    const NAME: &str = "status";
    const HELP: &str = "Shows on one screen how this master is doing, or as data with --out=json.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let status = MasterStatus::of(&run.master).await?;
        match run.wants_json {
            true => run.reply(status).await,
            false => run.sink.send(ReplyItem::Text(status.screen())).await,
        }
    }
}

#[derive(Deserialize)]
struct CreateBackup {
    path: Option<PathBuf>,
}

impl Function<RunnerContext, ()> for CreateBackup {
    const NAME: &str = "backup.create";
    const HELP: &str = "Copies this master's key and stored data, as they are at one moment, into a \
        new directory, and verifies the copy. The default is one under backups in cachedir.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let paths = run.master.paths.clone();
        let created = blocking(move || backup::create(&paths, self.path)).await;
        if let Err(BackupError::DamagedChunks { names, .. }) = &created {
            // Read the damaged chunks, because a failed read makes the registry request them again.
            let chunks = run.master.registry.chunks(names.clone()).await;
            blocking(move || chunks.iter().flatten().for_each(|chunk| drop(chunk.body()))).await;
            run.sink
                .warn("the damaged chunks have been requested again; retry later".into())
                .await?;
        }
        run.reply(created?).await
    }
}
