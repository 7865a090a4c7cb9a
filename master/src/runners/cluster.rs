//! `cluster.*`

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_common::config::Seconds;
use brine_common::function::Function;
use brine_common::transport::Address;
use brine_wire::MemberId;
use serde::Deserialize;
use tokio::time::timeout;

use super::{Run, Runner};
use crate::cluster::{self, View};
use crate::consensus::Petition;

pub(super) const RUNNERS: &[Runner] = &[
    Runner::of::<Add>(),
    Runner::of::<Members>(),
    Runner::of::<Recover>(),
    Runner::of::<Remove>(),
    Runner::of::<Status>(),
];

/// How long to wait for a change that is committed to show in this master's own view.
const SHOWING: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
struct Members {}

impl Function<Run, ()> for Members {
    const NAME: &str = "cluster.members";
    const HELP: &str = "Shows the members, and why this master is not ready or any is not linked.";

    async fn run(self, run: Run) -> Result<()> {
        run.answer(cluster::report(&run.master.cluster)).await
    }
}

#[derive(Deserialize)]
struct Status {}

impl Function<Run, ()> for Status {
    const NAME: &str = "cluster.status";
    const HELP: &str = "Shows each bank's digest, and how far each peer lags behind this master.";

    async fn run(self, run: Run) -> Result<()> {
        run.answer(cluster::status(&run.master).await?).await
    }
}

#[derive(Deserialize)]
struct Add {
    address: Address,
    timeout: Option<Seconds>,
}

impl Function<Run, ()> for Add {
    const NAME: &str = "cluster.add";
    const HELP: &str = "Adds the master at HOST[:PORT], and waits until it has caught up.";

    async fn run(self, run: Run) -> Result<()> {
        let (cluster, limit) = (&run.master.cluster, self.timeout.unwrap_or(Seconds::new(600)).0);
        let store = cluster::add(&self.address, &run.master).await?;
        let has_vote = |view: &View| {
            let roll = view.link_to(store)?.1.greeting.roll.as_ref()?;
            (view.roll() == Some(roll) && roll.seats.get(&store)?.voter).then_some(())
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
}

impl Function<Run, ()> for Remove {
    const NAME: &str = "cluster.remove";
    const HELP: &str = "Removes the member with this id, whether or not it is running.";

    async fn run(self, run: Run) -> Result<()> {
        let (cluster, id) = (run.master.cluster.clone(), &self.id);
        let is_member =
            |view: &View| view.roll().is_some_and(|roll| roll.members().contains_key(id));
        ensure!(
            cluster.look(|view| view.planned() > 1 || view.member != *id),
            "{id} is the only master"
        );
        let store = cluster.look(|view| view.roll()?.members().get(id).copied());
        let store = store
            .with_context(|| format!("the cluster has no member {id}; see cluster.members"))?;
        cluster.look(View::check_quorum).map_err(anyhow::Error::msg)?;
        let bequeathed = run.master.banks.bequeath(store).await;
        bequeathed.with_context(|| {
            format!("what {id} holds cannot be saved; to remove it anyway, stop it first")
        })?;
        let removed = cluster.wait_for(|view| (!is_member(view)).then_some(()));
        let mut removed = std::pin::pin!(removed);
        tokio::select! {
            // A master that removes itself may hear of it before the leader's answer can come.
            biased;
            () = &mut removed => {}
            granted = run.master.council.petition(Petition::Remove(id.clone())) => {
                granted?;
                let _ = timeout(SHOWING, removed).await;
            }
        }
        Members {}.run(run).await
    }
}

#[derive(Deserialize)]
struct Recover {}

impl Function<Run, ()> for Recover {
    const NAME: &str = "cluster.recover";
    const HELP: &str =
        "After a quorum is lost for good, makes the members within reach the whole cluster.";

    async fn run(self, run: Run) -> Result<()> {
        cluster::recover(&run.master).await?;
        let _ = timeout(SHOWING, run.master.cluster.wait_for(|view| view.leader().ok())).await;
        Members {}.run(run).await
    }
}
