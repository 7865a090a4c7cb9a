//! Jobs, from a resolved target to the job cache.
//!
//! A `plan` cuts the targets into parts. The `dispatcher` runs each job's `schedule`, and keeps a
//! log of `report`s in the `store`. Whoever wants the `results` reads that log at their own pace,
//! so a job never waits for a client, and goes on without one. A `relay` joins the minions that are
//! connected to other members of the cluster.

mod adoption;
mod announce;
mod cache;
mod dispatcher;
mod job;
mod plan;
mod relay;
mod report;
mod results;
mod schedule;
#[cfg(test)]
mod schedule_tests;
mod store;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use brine_common::control::Outlet;
use brine_common::service::blocking;
use brine_common::settings;
use brine_common::target::{Target, TargetSpec, Term, Test};
use brine_wire::jobs::Jid;
use brine_wire::{StoreId, codec};
pub(crate) use cache::Record;
use dispatcher::{Command, Dispatcher, Surroundings};
use plan::Plan;
pub(crate) use plan::{BatchSize, Wish};
pub(crate) use relay::{claim, receive, take_claim, take_returns};
pub(crate) use report::{Header, Miss, Pace};
use results::Reading;
pub(crate) use results::{Outcome, Results, Verdict, parse_return};
use serde::{Deserialize, Serialize};
use store::Store;
use tokio::sync::{oneshot, watch};

use crate::banks::{Bank, Pin};
use crate::cluster::Cluster;
use crate::events::EventLog;
use crate::inquiry::{Inquiry, some_of};
use crate::keys::Epochs;
use crate::service::Master;
use crate::sessions::Roster;
use crate::targeting::Resolved;
use crate::worker::Worker;

/// The most that a job's function, arguments and target may take, so that an order fits a message.
const CALL_BYTES: usize = 3 << 20;

/// What the open jobs that are reactions may weigh. That is about 15,000 small ones.
const REACTING_BYTES: usize = 64 << 20;

/// The pause before a reaction that could not be stored is submitted again.
const RESUBMISSION: Duration = Duration::from_secs(1);

settings! {
    pub(crate) struct JobSettings {
        /// For how many seconds a job that has ended stays in the job cache. 0 keeps all.
        keep_jobs_seconds: u32 = 86_400,
    }
}

impl JobSettings {
    pub(crate) fn keep(&self) -> Option<Duration> {
        Some(Duration::from_secs(self.keep_jobs_seconds.into())).filter(|keep| !keep.is_zero())
    }
}

/// What `brine` is told of its job.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Progress {
    Started(Jid, Box<Header>),
    Outcomes(Vec<Outcome>),
}

#[derive(Clone)]
pub(crate) struct Jobs {
    own: StoreId,
    worker: Worker<Command>,
    turns: Arc<relay::Turns>,
    store: Store,
    cluster: Cluster,
    committed: watch::Receiver<()>,
    reacting: watch::Sender<usize>,
}

impl Jobs {
    /// Takes up the jobs that were open when the master stopped.
    pub(crate) fn open(
        bank: &Bank,
        settings: &JobSettings,
        roster: &Roster,
        epochs: Epochs,
        events: &EventLog,
        cluster: &Cluster,
    ) -> Result<Self> {
        let (store, own) = (Store(bank.clone()), cluster.look(|view| view.store));
        let reacting = watch::Sender::default();
        let around = Surroundings {
            own,
            cluster: cluster.clone(),
            roster: roster.clone(),
            epochs,
            events: events.clone(),
            runtime: tokio::runtime::Handle::current(),
            reacting: reacting.clone(),
        };
        let (commits, committed) = watch::channel(());
        let mut dispatcher = Dispatcher::new(store.clone(), around, settings.keep(), commits)?;
        Ok(Self {
            worker: Worker::spawn("jobs", dispatcher::TICK, move |group| dispatcher.handle(group))?,
            own,
            turns: Arc::default(),
            store,
            cluster: cluster.clone(),
            committed,
            reacting,
        })
    }

    pub(crate) async fn room_for_reactions(&self) {
        let _ = self.reacting.subscribe().wait_for(|weight| *weight < REACTING_BYTES).await;
    }

    /// As [`submit`](Self::submit), but tries until the job is stored.
    pub(crate) fn insist(&self, plan: Plan) -> impl Future<Output = ()> + use<> {
        let (jobs, mut attempt) = (self.clone(), self.submit(plan.clone()));
        async move {
            while attempt.await.is_err() {
                tokio::time::sleep(RESUBMISSION).await;
                attempt = jobs.submit(plan.clone());
            }
        }
    }

    /// Jobs start in the order of the calls. The future ends when this one is on disk.
    fn submit(&self, plan: Plan) -> impl Future<Output = Result<(Jid, Pin)>> + use<> {
        let (reply, stored) = oneshot::channel();
        self.worker.tell(Command::Submit(plan, reply));
        async move { stored.await?.map_err(|why| anyhow!(why)) }
    }

    /// Sends the first outcome of each target as it comes.
    async fn follow(&self, job: (Jid, Pin), header: Header, outlet: &Outlet) -> Result<()> {
        let mut results = Results::new(self.store.clone(), job, &header, Reading::Live);
        let mut committed = self.committed.clone();
        while !results.is_complete() {
            committed.mark_unchanged();
            let page;
            (page, results) = blocking(move || (results.next_page(), results)).await;
            match page? {
                nothing if nothing.is_empty() => committed.changed().await?,
                outcomes => outlet.send(Progress::Outcomes(outcomes)).await?,
            }
        }
        Ok(())
    }
}

/// Starts a job, and with `follow` reports on it until every target is accounted for.
pub(crate) async fn run(
    spec: &TargetSpec,
    wish: Wish,
    follow: bool,
    master: Master,
    outlet: Outlet,
) -> Result<()> {
    let inquiry = Inquiry::new(spec, &master)?;
    let mut unknown = match &inquiry.target {
        Target::Term(Term { test: Test::Ids(ids), .. }) if ids.len() > 1 => ids.clone(),
        _ => Default::default(),
    };
    let mut resolved = inquiry.resolve(&outlet).await?;
    if !unknown.is_empty() {
        (resolved, unknown) = blocking(move || {
            resolved.iter().for_each(|member| _ = unknown.remove(member.id));
            (resolved, unknown)
        })
        .await;
    }
    if !unknown.is_empty() {
        let ids = some_of(unknown.keys().map(|id| format!("{id:?}")));
        outlet
            .warn(format!("the list names what is neither a minion nor a resource: {ids}"))
            .await?;
    }
    let plan = prepare(wish, resolved, &master).await?;
    let header = plan.header.clone();
    let (jid, pin) = master.jobs.submit(plan).await?;
    outlet.send(Progress::Started(jid, header.clone().into())).await?;
    if follow { master.jobs.follow((jid, pin), header, &outlet).await } else { Ok(()) }
}

/// Fails if the job is too large, or has nothing to run on.
pub(crate) async fn prepare(wish: Wish, resolved: Resolved, master: &Master) -> Result<Plan> {
    let bytes = codec::encode(&wish).len();
    ensure!(
        bytes <= CALL_BYTES,
        "the job's target and arguments have {bytes} bytes, and the limit is 3 MiB"
    );
    let (Master { catalog, roster, .. }, epochs) = (master.clone(), master.keys.epochs());
    let plan = blocking(move || {
        let function = wish.call.function.clone();
        let (lacks, epoch) = (|scope: &_| catalog.lacks(scope, &function), |id: &_| epochs.of(id));
        plan::plan(wish, &resolved, lacks, epoch, |id| roster.instance(id).is_some())
    })
    .await;
    match plan.header.skipped.values().sum() {
        _ if plan.header.targets > 0 => Ok(plan),
        0 => bail!(
            "No minions matched the target, nor any resource, so nothing was run. `brine --explain` shows why."
        ),
        1 => bail!(
            "nothing was run: the resource that matches does not have {}",
            plan.header.call.function
        ),
        skipped => bail!(
            "nothing was run: the {skipped} resources that match do not have {}",
            plan.header.call.function
        ),
    }
}
