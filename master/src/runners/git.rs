//! `git_pillar.*` and `fileserver.*`

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use brine_common::function::Function;
use brine_common::transport::CallError;
use brine_common::tree::{Layers, Tree, TreePath};
use brine_wire::files::{Purpose, UpdateGit};
use serde::Deserialize;

use super::{Run, Runner};
use crate::cluster::Peer;
use crate::files::Backend;

pub(super) const RUNNERS: &[Runner] = &[
    Runner::of::<Environments>(),
    Runner::of::<FileList>(),
    Runner::of::<FileStatus>(),
    Runner::of::<PillarStatus>(),
    Runner::of::<UpdateFiles>(),
    Runner::of::<UpdatePillar>(),
];

#[derive(Deserialize)]
struct UpdatePillar {
    branch: Option<String>,
    repo: Option<String>,
}

impl Function<Run, ()> for UpdatePillar {
    const NAME: &str = "git_pillar.update";
    const HELP: &str =
        "Fetches the pillar's remotes on every master within reach, and says which have changed.";

    async fn run(self, run: Run) -> Result<()> {
        let Self { branch, repo } = self;
        run.answer(update(UpdateGit { purpose: Purpose::Pillar, branch, repo }, &run).await?).await
    }
}

#[derive(Deserialize)]
struct UpdateFiles {
    backend: Option<Backend>,
}

impl Function<Run, ()> for UpdateFiles {
    const NAME: &str = "fileserver.update";
    const HELP: &str = "Fetches the file server's remotes on every master within reach.";

    async fn run(self, run: Run) -> Result<()> {
        if self.backend != Some(Backend::Roots) {
            update(UpdateGit { purpose: Purpose::Files, branch: None, repo: None }, &run).await?;
        }
        run.answer(true).await
    }
}

#[derive(Deserialize)]
struct PillarStatus {}

impl Function<Run, ()> for PillarStatus {
    const NAME: &str = "git_pillar.status";
    const HELP: &str =
        "Shows each remote's commit, the seconds since it was confirmed, and the last error.";

    async fn run(self, run: Run) -> Result<()> {
        run.answer(run.master.git.pillar.status()).await
    }
}

#[derive(Deserialize)]
struct FileStatus {}

impl Function<Run, ()> for FileStatus {
    const NAME: &str = "fileserver.status";
    const HELP: &str =
        "As git_pillar.status, for the file server's remotes in the environment base.";

    async fn run(self, run: Run) -> Result<()> {
        run.answer(run.master.git.files.status()).await
    }
}

#[derive(Deserialize)]
struct Environments {
    backend: Option<Backend>,
}

impl Function<Run, ()> for Environments {
    const NAME: &str = "fileserver.envs";
    const HELP: &str = "Lists the file server's environments.";

    async fn run(self, run: Run) -> Result<()> {
        run.answer(run.master.files.environments(self.backend).await?).await
    }
}

#[derive(Deserialize)]
struct FileList {
    saltenv: Option<String>,
    backend: Option<Backend>,
}

impl Function<Run, ()> for FileList {
    const NAME: &str = "fileserver.file_list";
    const HELP: &str = "Lists the files of an environment.";

    async fn run(self, run: Run) -> Result<()> {
        let list = |tree: &Layers| Ok(Vec::from_iter(tree.list()?.iter().map(TreePath::to_string)));
        let environment = self.saltenv.unwrap_or_else(|| "base".into());
        run.answer(run.master.files.with_tree(environment, self.backend, list).await?).await
    }
}

async fn update(request: UpdateGit, run: &Run) -> Result<BTreeMap<String, bool>> {
    let ask = async |peer: Peer| match peer.sender.call(request.clone()).await {
        Err(CallError::Link(lost)) => Err(lost.into()),
        answer => Ok(answer.err().map(|why| format!("on {}: {why}", peer.member))),
    };
    let (own, (failures, absent)) =
        tokio::join!(run.master.git.update(&request), run.master.cluster.canvass(ask));
    if !absent.is_empty() {
        run.outlet.warn(format!("not updated now, since it is out of reach: {absent}")).await?;
    }
    match (own?, Vec::from_iter(failures.into_iter().flatten())) {
        (changed, failures) if failures.is_empty() => Ok(changed),
        (_, failures) => bail!(failures.join("; ")),
    }
}
