//! Jobs that start once under a key. Whoever repeats the request, on any member, attaches to the
//! job.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brine_access::{Principal, Rights};
use brine_matchers::TargetSpec;
use brine_runtime::daemon::blocking;
use brine_runtime::ipc::{NotFound, ReplySink};
use brine_wire::minion::jobs::{Jid, PartId};
use brine_wire::minion::reactions::{Dedup, ReactionKey, SenderId};
use brine_wire::{Call, Epoch, MinionId, StoreId, codec};
use serde::{Deserialize, Serialize};

use super::plan::{BatchSize, Plan};
use super::report::{JobHeader, JobOptions, NoReturn, PercentBatch, RunContext};
use super::request::{NoTargets, check_size};
use super::results::{ReadMode, Results, TargetStatus};
use super::targets::{JobTarget, meta_of, parts_of};
use super::{Jobs, no_such_job};
use crate::cluster::ownership::Owner;
use crate::content::git::Commits;
use crate::query::fleet::{Resolver, Unadmitted};

const NO_RECORD: &str = "no record of it is left, and the target has not answered since";

/// Names a job before it starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct JobKey {
    pub(crate) jid: Jid,
    /// The member that may start the job without claiming a term.
    pub(super) creator: StoreId,
}

#[derive(Debug, Clone)]
pub(crate) struct KeyedJob {
    pub(crate) key: JobKey,
    pub(crate) targets: Vec<JobTarget>,
    pub(crate) call: Call,
    /// What the job cache and the audit log show as the target.
    pub(crate) spec: TargetSpec,
    pub(crate) options: JobOptions,
    pub(crate) batch: Option<BatchSize>,
    /// The commits of the job's files and pillar.
    pub(crate) commits: Commits,
    /// The variables in the environment of its commands.
    pub(crate) variables: BTreeMap<String, String>,
}

impl JobKey {
    /// Makes a minion run the job once, whichever members dispatch it.
    pub(super) fn dedup(self) -> Dedup {
        let key = ReactionKey::first_at(Duration::from_micros(self.jid.0));
        let key = key.derive(codec::encode(&(self.jid, self.creator)));
        Dedup { key, depth: 0, sender: SenderId::default() }
    }
}

impl KeyedJob {
    fn plan(self, principal: &Principal) -> Result<Plan> {
        let Self { key, targets, call, spec, options, batch, commits, variables } = self;
        ensure!(!targets.is_empty(), NoTargets);
        let counted = targets.len() as u64;
        let batch = batch.map(|size| match size {
            BatchSize::Targets(targets) => targets,
            BatchSize::Percent(percent) => PercentBatch { percent, counted }.size(0),
        });
        let mut header = JobHeader {
            call,
            meta: meta_of(&spec, principal),
            account: None,
            targets: counted,
            skipped: BTreeMap::new(),
            unknown: Default::default(),
            batch,
            percent_batch: None,
            has_spares: false,
            options,
            run: Some(RunContext { commits, variables }),
            reaction_depth: None,
        };
        header.meta.dedup = Some(key.dedup());
        check_size(&header)?;
        let mut plan = Plan::new(header, parts_of(&targets, batch));
        plan.attribute_to(principal);
        Ok(plan)
    }
}

impl Jobs {
    pub(crate) fn new_key(&self) -> JobKey {
        JobKey { jid: self.new_jid(), creator: self.store_id }
    }

    /// Starts the job unless a member has, and sends lists of outcomes until each target has had one.
    pub(crate) async fn run_keyed(
        &self,
        (principal, rights): (&Principal, &Rights),
        job: KeyedJob,
        resolver: &Resolver,
        sink: ReplySink,
    ) -> Result<()> {
        let (key, jid) = (job.key, job.key.jid);
        let (found, is_record_lost) = match self.find(jid).await? {
            Some(found) => (found, false),
            None => {
                let names: Unadmitted =
                    job.targets.iter().map(|it| (&it.scope, it.id.as_str())).collect();
                resolver.limited_to(rights).admit_listed(rights, &job.call, names).await?;
                // The job must be stored under its lock, even if the caller leaves and tries again.
                let is_new =
                    tokio::spawn(self.clone().start_once(key, job.plan(principal)?)).await??;
                let is_own_key = key.creator == self.store_id && self.jids.is_of_this_process(jid);
                let found = self.find(jid).await?.ok_or_else(|| NotFound(no_such_job(jid)))?;
                (found, is_new && !is_own_key)
            }
        };
        let (pin, header, _) = found;
        let results = Results::new(self.store.clone(), (jid, pin), &header, ReadMode::Returns);
        let mut follower = self.follow(jid, results);
        while let Some(mut outcomes) = follower.next_page().await? {
            // The job may have run before, and left the cache. Only a minion's answer can tell.
            for (_, status) in outcomes.iter_mut().filter(|_| is_record_lost) {
                if let TargetStatus::Missing(reason) = status {
                    *reason = NoReturn::Lost(NO_RECORD.into());
                }
            }
            sink.send(outcomes).await?;
        }
        Ok(())
    }

    /// Returns whether it was this call that started the job.
    async fn start_once(self, key: JobKey, mut plan: Plan) -> Result<bool> {
        let _lock =
            self.key_locks.acquire(*blake3::hash(&key.jid.0.to_be_bytes()).as_bytes()).await;
        let (jid, store) = (key.jid, self.store.clone());
        if blocking(move || store.read(|view| view.job(jid))).await?.is_some() {
            return Ok(false);
        }
        let mut owner = Owner { store: key.creator, term: 0 };
        // The creator may have stored the job just before it was cut off.
        if !self.ownership.is_local(owner) || self.ownership.is_superseded(jid, owner) {
            owner = self.ownership.take_over(jid, owner).await?;
            if self.adopt(jid, owner).await? {
                return Ok(false);
            }
        }
        plan.term = Some(owner.term);
        self.submit_as(jid, plan).await.map(|_| true)
    }

    /// The commits of a job that the minion is running. A minion gets no other old commits, since
    /// they may have secrets that it is no longer meant to have.
    pub(crate) async fn commits_of(
        &self,
        part: PartId,
        sender: (MinionId, Epoch),
    ) -> Result<Commits> {
        let read = || {
            let (store, sender) = (self.store.clone(), sender.clone());
            blocking(move || {
                store.read(|view| {
                    let is_own =
                        view.find_part(part)?.is_some_and(|it| (it.minion, it.epoch) == sender);
                    let job = view.job(part.0)?;
                    let job = job.filter(|(_, it)| is_own && (it.is_open || it.awaits_late_return));
                    Ok(job.and_then(|(header, _)| header.run).map(|run| run.commits))
                })
            })
        };
        if let Some(commits) = read().await? {
            return Ok(commits);
        }
        let _found = self.find(part.0).await?;
        read().await?.with_context(|| format!("job {} is not running on this minion", part.0))
    }
}
