//! The `git_pillar.*` and `fileserver.*` runners.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use brine_access::Denied;
use brine_runtime::function::Function;
use brine_sls::tree::{Layers, Tree, TreePath};
use brine_transport::CallError;
use brine_wire::minion::files::{GitPurpose, UpdateGit};
use serde::Deserialize;

use super::{Need, Runner, RunnerContext};
use crate::cluster::membership::Peer;
use crate::content::files::Backend;

pub(super) const RUNNERS: &[Runner] = &[
    Runner::of::<Environments>(Need::Granted),
    Runner::of::<FileList>(Need::Granted),
    Runner::of::<FileStatus>(Need::Named),
    Runner::of::<PillarStatus>(Need::Named),
    Runner::of::<UpdateFiles>(Need::Named),
    Runner::of::<UpdatePillar>(Need::Named),
];

#[derive(Deserialize)]
struct UpdatePillar {
    branch: Option<String>,
    repo: Option<String>,
}

impl Function<RunnerContext, ()> for UpdatePillar {
    const NAME: &str = "git_pillar.update";
    const HELP: &str =
        "Fetches the pillar's remotes on every reachable master, and says which have changed.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let Self { branch, repo } = self;
        run.reply(update(UpdateGit { purpose: GitPurpose::Pillar, branch, repo }, &run).await?)
            .await
    }
}

#[derive(Deserialize)]
struct UpdateFiles {
    backend: Option<Backend>,
}

impl Function<RunnerContext, ()> for UpdateFiles {
    const NAME: &str = "fileserver.update";
    const HELP: &str = "Fetches the file server's remotes on every reachable master.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        if self.backend != Some(Backend::Roots) {
            update(UpdateGit { purpose: GitPurpose::Files, branch: None, repo: None }, &run)
                .await?;
        }
        run.reply(true).await
    }
}

#[derive(Deserialize)]
struct PillarStatus {}

impl Function<RunnerContext, ()> for PillarStatus {
    const NAME: &str = "git_pillar.status";
    const HELP: &str =
        "Shows each remote's commit, the seconds since it was confirmed, and the last error.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        run.reply(run.master.git.pillar.status()).await
    }
}

#[derive(Deserialize)]
struct FileStatus {}

impl Function<RunnerContext, ()> for FileStatus {
    const NAME: &str = "fileserver.status";
    const HELP: &str =
        "As git_pillar.status, for the file server's remotes in the environment base.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        run.reply(run.master.git.files.status()).await
    }
}

#[derive(Deserialize)]
struct Environments {
    backend: Option<Backend>,
}

impl Function<RunnerContext, ()> for Environments {
    const NAME: &str = "fileserver.envs";
    const HELP: &str = "Lists the file server's environments.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        check_may_list(&run)?;
        run.reply(run.master.files.environments(self.backend).await?).await
    }
}

#[derive(Deserialize)]
struct FileList {
    saltenv: Option<String>,
    backend: Option<Backend>,
}

impl Function<RunnerContext, ()> for FileList {
    const NAME: &str = "fileserver.file_list";
    const HELP: &str = "Lists the files of an environment.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        check_may_list(&run)?;
        let list = |tree: &Layers| Ok(Vec::from_iter(tree.list()?.iter().map(TreePath::to_string)));
        let environment = self.saltenv.unwrap_or_else(|| "base".into());
        run.reply(run.master.files.with_tree(environment, self.backend, list).await?).await
    }
}

fn check_may_list(run: &RunnerContext) -> Result<()> {
    if !run.rights.is_full() && run.rights.hosts_for_function("cp.list_master").is_none() {
        bail!(Denied(
            "listing the file server needs a rule for cp.list_master on some host".into()
        ));
    }
    Ok(())
}

async fn update(request: UpdateGit, run: &RunnerContext) -> Result<BTreeMap<String, bool>> {
    let ask = async |peer: Peer| match peer.sender.call(request.clone()).await {
        Err(CallError::Link(lost)) => Err(lost.into()),
        answer => Ok(answer.err().map(|why| format!("on {}: {why}", peer.member))),
    };
    let (own, (failures, unreachable)) =
        tokio::join!(run.master.git.update(&request), run.master.cluster.broadcast(ask));
    if !unreachable.is_empty() {
        run.sink.warn(format!("not updated now, since it is unreachable: {unreachable}")).await?;
    }
    match (own?, Vec::from_iter(failures.into_iter().flatten())) {
        (changed, failures) if failures.is_empty() => Ok(changed),
        (_, failures) => bail!(failures.join("; ")),
    }
}
