//! Decides which jobs a user sees and may cancel.
//!
//! A user sees their own jobs. They see another's on those of its targets on which they may make the
//! same call themselves, and nothing of its other targets.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Result, bail};
use brine_access::{Denied, Hosts, Principal, Rights};
use brine_matchers::{Entity, Names};
use brine_runtime::daemon::blocking;
use brine_runtime::ipc::NotFound;
use brine_wire::Scope;
use brine_wire::minion::jobs::Jid;

use super::report::PlannedPart;
use super::{CachedJob, JobHeader, Jobs, no_such_job};
use crate::query::fleet::Resolver;

/// A narrowed target lists at most this many ids.
const MAX_LISTED: usize = 100;

/// The job cache as one user sees it.
#[derive(Clone)]
pub(crate) struct JobViewer {
    account: String,
    rights: Rights,
    resolver: Resolver,
    jobs: Jobs,
}

/// How much of a job a user may see, by its header alone.
pub(crate) enum Sight {
    Whole,
    Hidden,
    /// Only those of its targets that are among these.
    Among(Hosts),
}

impl JobViewer {
    pub(crate) fn new(
        principal: &Principal,
        rights: &Rights,
        resolver: &Resolver,
        jobs: &Jobs,
    ) -> Self {
        let (account, rights) = (principal.account(), rights.clone());
        Self { account, rights, resolver: resolver.clone(), jobs: jobs.clone() }
    }

    pub(crate) fn sees_all(&self) -> bool {
        self.rights.is_full()
    }

    pub(crate) fn sight(&self, header: &JobHeader) -> Sight {
        if self.sees_all() || header.account.as_ref() == Some(&self.account) {
            return Sight::Whole;
        }
        let hosts = self.rights.hosts_for(&header.call);
        if header.is_runner() || hosts.is_none() {
            return Sight::Hidden;
        }
        // The hosts that a test of pillar selected would reveal their pillar.
        let reads_pillar = || self.rights.hosts_for_function("pillar.items").is_all();
        match hosts.is_all() && (!may_test_pillar(header) || reads_pillar()) {
            true => Sight::Whole,
            false => Sight::Among(hosts),
        }
    }

    /// Describes only the targets that the user sees. `None` if they do not see the job.
    pub(crate) async fn header(&self, jid: Jid, header: JobHeader) -> Result<Option<JobHeader>> {
        Ok(match self.sight(&header) {
            Sight::Whole => Some(header),
            Sight::Hidden => None,
            Sight::Among(hosts) => {
                let labels = self.labels(jid, &hosts).await?;
                (!labels.is_empty()).then(|| narrowed(header, &labels))
            }
        })
    }

    /// A hidden job gets the same error as one that does not exist.
    pub(crate) async fn look_up(&self, jid: Jid) -> Result<CachedJob> {
        let mut job = self.jobs.look_up(jid).await?;
        let labels = match self.sight(&job.header) {
            Sight::Whole => return Ok(job),
            Sight::Hidden => BTreeSet::new(),
            Sight::Among(hosts) => self.labels(jid, &hosts).await?,
        };
        if labels.is_empty() {
            bail!(NotFound(no_such_job(jid)));
        }
        job.header = narrowed(job.header, &labels);
        job.results.show_only(labels);
        Ok(job)
    }

    /// Returns the number of targets that the job will no longer start on.
    pub(crate) async fn cancel(&self, jid: Jid) -> Result<u64> {
        self.check_cancel(jid).await?;
        self.jobs.cancel(jid).await?.ok_or_else(|| NotFound(no_such_job(jid)).into())
    }

    /// Fails unless the job is the user's own, or they may make its call on all its targets.
    pub(crate) async fn check_cancel(&self, jid: Jid) -> Result<()> {
        if self.sees_all() {
            return Ok(());
        }
        let Some((_pin, header, _)) = self.jobs.find(jid).await? else { return Ok(()) };
        let admitted = match self.sight(&header) {
            Sight::Whole => return Ok(()),
            Sight::Among(hosts) if hosts.is_all() => return Ok(()),
            Sight::Among(hosts) => self.labels(jid, &hosts).await?.len() as u64,
            Sight::Hidden => 0,
        };
        match admitted {
            0 => bail!(NotFound(no_such_job(jid))),
            // A spare that has not been used yet could be any host.
            all if all == header.targets && !header.has_spares => Ok(()),
            _ => bail!(Denied(format!(
                "job {jid} is another user's, and no rule admits its call on all its targets"
            ))),
        }
    }

    /// Those of `ids` that are among `hosts`, for each scope.
    pub(crate) async fn admitted_ids(
        &self,
        hosts: &Hosts,
        ids: Vec<(Scope, Vec<String>)>,
    ) -> Result<Vec<Vec<String>>> {
        let admitted = self.resolver.hosts_among(hosts).await?;
        let (mut shares, mut undecided) = (HashMap::new(), Names::default());
        let mut judged = Vec::new();
        for (scope, ids) in ids {
            let share = shares.entry(scope.clone()).or_insert_with(|| admitted.share(&scope));
            let verdicts = Vec::from_iter(ids.into_iter().map(|id| {
                let verdict = share.has(&Entity::new(&id, &scope.rtype, &scope.minion, None));
                if verdict.is_none() {
                    undecided.insert(&scope.rtype, &id);
                }
                (id, verdict)
            }));
            judged.push((scope, verdicts));
        }
        let by_grains = match undecided.count() {
            0 => undecided,
            _ => {
                let limited = self.resolver.limited_to_hosts(hosts.clone(), Hosts::none());
                limited.existing(Arc::new(undecided)).await?
            }
        };
        let kept = judged.into_iter().map(|(scope, verdicts)| {
            let kept = verdicts.into_iter().filter(|(id, verdict)| {
                verdict.unwrap_or_else(|| by_grains.contains(&scope.rtype, id))
            });
            kept.map(|(id, _)| id).collect()
        });
        Ok(kept.collect())
    }

    /// The labels of the job's targets that are among `hosts`.
    pub(crate) async fn labels(&self, jid: Jid, hosts: &Hosts) -> Result<BTreeSet<String>> {
        let parts = self.jobs.parts(jid).await?;
        let ids = Vec::from_iter(parts.iter().map(|planned| {
            (planned.scope(), planned.part.ids.lines().map(str::to_owned).collect())
        }));
        let mut labels = BTreeSet::new();
        for (planned, ids) in parts.iter().zip(self.admitted_ids(hosts, ids).await?) {
            labels.extend(ids.iter().map(|id| planned.label(id)));
        }
        Ok(labels)
    }
}

impl Jobs {
    /// For judging a job's events. `None` if the job has left the cache.
    pub(crate) async fn header_of(&self, jid: Jid) -> Result<Option<JobHeader>> {
        let store = self.store.clone();
        match blocking(move || store.read(|view| view.job(jid))).await? {
            Some((header, _)) => Ok(Some(header)),
            None => Ok(self.find(jid).await?.map(|(_, header, _)| header)),
        }
    }

    async fn parts(&self, jid: Jid) -> Result<Vec<PlannedPart>> {
        let (_found, store) = (self.find(jid).await?, self.store.clone());
        blocking(move || {
            let mut parts = Vec::new();
            store.read(|view| {
                view.parts(jid, 0, |planned| {
                    parts.push(planned);
                    Ok(true)
                })
            })?;
            Ok(parts)
        })
        .await
    }
}

/// Stands in for a job's target, which could name hidden hosts or their grains.
pub(crate) fn listed_target<'a>(labels: impl IntoIterator<Item = &'a String>) -> String {
    let mut labels = labels.into_iter().map(String::as_str);
    let mut listed = Vec::from_iter(labels.by_ref().take(MAX_LISTED));
    listed.extend(labels.next().map(|_| "..."));
    listed.join(",")
}

fn narrowed(mut header: JobHeader, labels: &BTreeSet<String>) -> JobHeader {
    (header.meta.tgt, header.meta.tgt_type) = (listed_target(labels), "list".into());
    (header.targets, header.batch, header.percent_batch) = (labels.len() as u64, None, None);
    header.skipped.clear();
    header.unknown.clear();
    header
}

fn may_test_pillar(header: &JobHeader) -> bool {
    let tests = ["I@", "J@"].iter().any(|prefix| header.meta.tgt.contains(prefix));
    tests || header.meta.tgt_type.starts_with("pillar")
}
