//! Stored runs of an orchestration.
//!
//! A run is a `record`, which its owner changes only by adding entries to a journal in the `store`.
//! The owner executes the engine over the `journal`, so a restart, a takeover and a resumption are the
//! same thing: `adoption`. An action (`job_action`, `calls`) starts only once any successor would know
//! of it. Users `read` and `control` a run on any member.

mod adoption;
mod calls;
mod control;
mod describe;
mod job_action;
mod journal;
mod read;
mod record;
mod run;
mod start;
mod store;
mod view;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;
use brine_access::Principal;
use brine_orchestration::Host;
pub(crate) use brine_orchestration::starts_run;
use brine_runtime::clock::Timestamp;
use brine_runtime::ipc::ReplyStream;
use brine_runtime::locked::Locked;
use brine_wire::Call;
use brine_wire::minion::jobs::Jid;
use brine_wire::value::Value;
use futures_util::future::BoxFuture;

pub(crate) use self::calls::Callee;
pub(crate) use self::read::Follower;
use self::run::Run;
pub(crate) use self::start::Started;
use self::store::Store;
pub(crate) use self::view::*;
use crate::cluster::banks::{Bank, Pin};
use crate::cluster::membership::Cluster;
use crate::cluster::ownership::{Owner, Ownership};
use crate::content::git::Commits;
use crate::jobs::{Jobs, KeyedJob, TargetsRequest};

/// How a run reaches `api::handle`, which decides and audits each action.
pub(crate) trait RunClient: Send + Sync {
    fn host(
        &self,
        principal: Principal,
        jid: Jid,
        started: Timestamp,
        commits: Commits,
    ) -> Arc<dyn Host>;

    fn commits(&self) -> BoxFuture<'_, Result<Commits>>;

    /// Fails if the principal no longer has any rights.
    fn check_rights(&self, principal: &Principal) -> Result<()>;

    fn may_run_job(&self, principal: &Principal, call: &Call) -> bool;

    fn targets(&self, principal: Principal, request: TargetsRequest) -> ReplyStream;

    fn job(&self, principal: Principal, job: KeyedJob) -> ReplyStream;

    /// Returns the answer, which a function that fails may have too.
    fn call(
        &self,
        principal: Principal,
        callee: Callee,
        call: Call,
        jid: Jid,
    ) -> BoxFuture<'_, (Value, Result<()>)>;
}

#[derive(Clone)]
pub(crate) struct Runs {
    store: Store,
    cluster: Cluster,
    ownership: Ownership,
    jobs: Jobs,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    client: OnceLock<Arc<dyn RunClient>>,
    /// The runs that this master executes.
    owned: Mutex<BTreeMap<Jid, Arc<Run>>>,
    /// The account of each run that is being compiled.
    starting: Mutex<BTreeMap<Jid, String>>,
    /// Held while a stored run is taken up, so that this master executes it only once.
    adopting: tokio::sync::Mutex<()>,
    /// The runs that were unfinished at startup, which must not expire before they are taken up.
    unfinished: Mutex<Vec<(Jid, Owner, Pin)>>,
    /// Why a run could not be taken up.
    failure: Mutex<Option<String>>,
}

impl Runs {
    /// Call this before the bank starts to expire groups.
    pub(crate) fn open(
        bank: &Bank,
        jobs: &Jobs,
        (cluster, ownership): (&Cluster, &Ownership),
        is_restored: bool,
    ) -> Result<Self> {
        let (store, shared) = (Store(bank.clone()), Shared::default());
        let unfinished = store.unfinished(is_restored)?.into_iter();
        shared.unfinished.locked().extend(
            unfinished
                .map(|(jid, owner)| (jid, owner, bank.pin_for_write(&crate::jobs::group(jid)))),
        );
        let (cluster, ownership, jobs) = (cluster.clone(), ownership.clone(), jobs.clone());
        Ok(Self { store, cluster, ownership, jobs, shared: shared.into() })
    }

    pub(crate) fn connect(&self, client: Arc<dyn RunClient>) {
        self.shared.client.get_or_init(|| client);
    }

    /// How many runs this master executes.
    pub(crate) fn count(&self) -> usize {
        self.shared.owned.locked().len()
    }

    pub(crate) fn problems(&self) -> Vec<String> {
        let owned = Vec::from_iter(self.shared.owned.locked().values().cloned());
        let mut held =
            owned.iter().filter_map(|run| Some((run.jid, run.state.locked().hold.clone()?)));
        let held = held.next().map(|(jid, why)| match held.count() {
            0 => format!("run {jid} waits: {why}"),
            others => format!("run {jid} and {others} more wait: {why}"),
        });
        held.into_iter().chain(self.shared.failure.locked().clone()).collect()
    }

    fn client(&self) -> &dyn RunClient {
        &**self.shared.client.get().expect("the server connects it before any request")
    }

    fn owned(&self, jid: Jid) -> Option<Arc<Run>> {
        let run = self.shared.owned.locked().get(&jid).cloned();
        run.filter(|run| !self.ownership.is_superseded(jid, run.owner))
    }

    fn member(&self) -> String {
        self.cluster.with_view(|view| view.member.to_string())
    }
}
