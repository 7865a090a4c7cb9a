//! The `cluster.*` runners.

use std::time::Duration;

use anyhow::{Result, bail};
use brine_runtime::config::Seconds;
use brine_runtime::function::Function;
use brine_transport::Address;
use brine_wire::MemberId;
use serde::Deserialize;
use tokio::time::timeout;

use super::{Need, Runner, RunnerContext};
use crate::api::Master;
use crate::api::cluster::{removal, status};
use crate::cluster::membership::{self, View};
use crate::cluster::raft::Proposal;
use crate::minions::rotation;

pub(super) const RUNNERS: &[Runner] = &[
    Runner::of::<Add>(Need::Named),
    Runner::of::<Members>(Need::Named),
    Runner::of::<Recover>(Need::Named),
    Runner::of::<Remove>(Need::Named),
    Runner::of::<RotateKey>(Need::Named),
    Runner::of::<Status>(Need::Named),
];

/// How long to wait for a committed change to appear in this master's view.
const APPLY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
struct Members {}

impl Function<RunnerContext, ()> for Members {
    const NAME: &str = "cluster.members";
    const HELP: &str =
        "Shows the members, and the reason if this master is not ready or a peer is not connected.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        run.reply(membership::report(&run.master.cluster)).await
    }
}

#[derive(Deserialize)]
struct Status {}

impl Function<RunnerContext, ()> for Status {
    const NAME: &str = "cluster.status";
    const HELP: &str = "Shows each bank's digest, and how far each peer lags behind this master.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        run.reply(status::status(&run.master).await?).await
    }
}

#[derive(Deserialize)]
struct Add {
    address: Address,
    timeout: Option<Seconds>,
}

impl Function<RunnerContext, ()> for Add {
    const NAME: &str = "cluster.add";
    const HELP: &str = "Adds the master at HOST[:PORT], and waits until it has caught up.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let Master { cluster, raft, keys, .. } = &run.master;
        let limit = self.timeout.unwrap_or(Seconds::new(600)).0;
        let address = self.address.or_port(cluster.peer_port()?);
        keys.check_confirmed().await?;
        let (store, learner) =
            membership::prepare_add(&address, cluster, || raft.encoded_plans()).await?;
        raft.propose(Proposal::Add(store, learner)).await?;
        let has_vote = |view: &View| {
            let members = view.link_to(store)?.1.state.member_list.as_ref()?;
            (view.member_list() == Some(members) && members.members.get(&store)?.voter)
                .then_some(())
        };
        if timeout(limit, cluster.wait_for(has_vote)).await.is_err() {
            bail!("it is added, and has not caught up yet; see cluster.members");
        }
        Members {}.run(run).await
    }
}

#[derive(Deserialize)]
struct Remove {
    id: MemberId,
    force: Option<bool>,
}

impl Function<RunnerContext, ()> for Remove {
    const NAME: &str = "cluster.remove";
    const HELP: &str = "Removes the member with this id once the others have its data, and replaces \
        the master key. If data would be lost it refuses, unless force is true.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        removal::remove(&self.id, self.force.unwrap_or(false), &run.master, &run.sink).await?;
        Members {}.run(run).await
    }
}

#[derive(Deserialize)]
struct RotateKey {}

impl Function<RunnerContext, ()> for RotateKey {
    const NAME: &str = "cluster.rotate_key";
    const HELP: &str = "Replaces the key by which minions know this master or its cluster. Minions \
        switch automatically, and then reject the old key.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let Master { cluster, raft, connections, keys, .. } = &run.master;
        rotation::rotate(cluster, raft).await?;
        run.sink.warn(rotation::BACKUP_ADVICE.into()).await?;
        run.reply(rotation::announce(cluster, connections, keys).await).await
    }
}

#[derive(Deserialize)]
struct Recover {}

impl Function<RunnerContext, ()> for Recover {
    const NAME: &str = "cluster.recover";
    const HELP: &str =
        "After a permanent loss of quorum, shrinks the cluster to the reachable members.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let Master { cluster, raft, connections, .. } = &run.master;
        let before = cluster.with_view(View::key_version);
        membership::recover(cluster, || raft.encoded_plans()).await?;
        let _ = timeout(APPLY_TIMEOUT, cluster.wait_for(|view| view.leader().ok())).await;
        rotation::finish_removal(before, cluster, connections, &run.sink).await?;
        Members {}.run(run).await
    }
}
