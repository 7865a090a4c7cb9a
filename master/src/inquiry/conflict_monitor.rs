//! Looks for resources that several minions claim whenever inventories change, and reports them as
//! events and to `status`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_common::clock::Timestamp;
use brine_common::service::blocking;
use brine_common::spelling::counted;
use brine_common::target::{TargetKind, TargetSpec};
use brine_wire::value::json;
use brine_wire::{MinionId, ResourceType, Scope};
use serde::Serialize;
use tokio::sync::watch;
use tokio::time::timeout;

use super::{Inquiry, some_of};
use crate::cluster::Revision;
use crate::index::shared_types;
use crate::registry::Registry;
use crate::service::Master;
use crate::targeting::{Collectors, Conflict};

const POLL: Duration = Duration::from_millis(500);

/// A scan is followed by a pause of this many times its length.
const PAUSE_FACTOR: u32 = 20;

/// If the last scan took less than this, one that is asked for does not wait for the pause.
const QUICK: Duration = Duration::from_millis(250);

/// How long a caller waits for a scan, before it takes the last report.
const SCAN_TIMEOUT: Duration = Duration::from_secs(1);

const RETRY: Duration = Duration::from_secs(2);

/// The most ids and minions that are named for one scope.
const NAMED: usize = 10;

#[derive(Clone, Default)]
pub(crate) struct ConflictMonitor {
    /// Counts the requests for a report.
    requests: watch::Sender<u64>,
    /// The latest report, and the number of requests that it answers.
    latest: watch::Sender<(u64, Arc<Report>)>,
}

#[derive(Default)]
pub(crate) struct Report {
    pub(crate) scopes: BTreeMap<Scope, ScopeConflicts>,
    /// How many resources are in conflict.
    count: u64,
    /// For each type, how many more records than resources it has. Collectors' copies count too.
    pub(crate) repeats: BTreeMap<ResourceType, u64>,
}

/// The resources of one scope that another minion claims too.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct ScopeConflicts {
    count: u64,
    ids: Vec<String>,
    /// The claimants of the first of them.
    minions: Vec<MinionId>,
    #[serde(skip)]
    all_minions: Arc<[MinionId]>,
}

impl ConflictMonitor {
    /// It is up to date, unless scans are slow or failing.
    pub(crate) async fn report(&self) -> Arc<Report> {
        let mut latest = self.latest.subscribe();
        self.requests.send_modify(|requests| *requests += 1);
        let request = *self.requests.borrow();
        let _ = timeout(SCAN_TIMEOUT, latest.wait_for(|(answered, _)| *answered >= request)).await;
        self.latest.borrow().1.clone()
    }

    pub(crate) async fn run(self, master: Master) {
        let (mut requests, mut scanner) = (self.requests.subscribe(), Scanner::new(master));
        let (mut is_asked, mut is_quick, mut next_scan) = (false, true, Instant::now());
        loop {
            let request = *requests.borrow_and_update();
            let began = Instant::now();
            if (began >= next_scan || (is_asked && is_quick)) && scanner.may_be_stale() {
                let outcome;
                (outcome, scanner) = blocking(move || (scanner.update(), scanner)).await;
                let took = began.elapsed();
                is_quick = outcome.is_ok() && took < QUICK;
                next_scan = Instant::now() + outcome.map_or(RETRY, |()| took * PAUSE_FACTOR);
            }
            self.latest.send_replace((request, scanner.report.clone()));
            is_asked = timeout(POLL, requests.changed()).await.is_ok();
        }
    }
}

impl Report {
    pub(crate) fn problem(&self) -> Option<String> {
        let minions = BTreeSet::from_iter(self.scopes.keys().map(|scope| &scope.minion));
        (self.count > 0).then(|| {
            format!(
                "jobs fail on {} in conflict between the minions {}; see resource.conflicts",
                counted(self.count, "resource"),
                some_of(minions.into_iter().map(MinionId::to_string))
            )
        })
    }

    fn add(&mut self, Conflict { rtype, id, claimants }: Conflict<'_>) {
        self.count += 1;
        let mut shared = None::<Arc<[_]>>;
        for &minion in &claimants {
            let scope = Scope { minion: minion.clone(), rtype: rtype.clone() };
            let entry = self.scopes.entry(scope).or_insert_with(|| {
                let all =
                    shared.get_or_insert_with(|| claimants.iter().copied().cloned().collect());
                let minions = all.iter().take(NAMED).cloned().collect();
                ScopeConflicts { count: 0, ids: Vec::new(), minions, all_minions: all.clone() }
            });
            entry.count += 1;
            if entry.ids.len() < NAMED {
                entry.ids.push(id.clone());
            }
        }
    }
}

struct Scanner {
    master: Master,
    started: Timestamp,
    report: Arc<Report>,
    /// What the report was made from. `None` before the first.
    source: Option<Source>,
}

struct Source {
    revision: Revision,
    collectors: Arc<Collectors>,
    fingerprint: u128,
}

impl Scanner {
    fn new(master: Master) -> Self {
        Self { master, started: Timestamp::now(), report: Arc::default(), source: None }
    }

    fn may_be_stale(&self) -> bool {
        self.source.as_ref().is_none_or(|source| {
            source.revision != self.master.catalog.revision()
                || !Arc::ptr_eq(&source.collectors, &self.master.collectors.get())
        })
    }

    /// It waits for the disk, and may wait for peers.
    fn update(&mut self) -> Result<()> {
        let (revision, collectors) = (self.master.catalog.revision(), self.master.collectors.get());
        let fingerprint = fingerprint(&self.master.registry);
        let is_same = |it: &Source| it.fingerprint == fingerprint && it.collectors == collectors;
        if !self.source.as_ref().is_some_and(is_same) {
            let report = if fingerprint == 0 { Report::default() } else { self.scan()? };
            self.announce(&report);
            self.report = report.into();
        }
        self.source = Some(Source { revision, collectors, fingerprint });
        Ok(())
    }

    fn scan(&self) -> Result<Report> {
        let resources = TargetSpec::new(TargetKind::Compound, "not T@minion");
        let inquiry = Inquiry::new(&resources, &self.master)?.of_inventory();
        self.master.registry.index().retrying(|| {
            let resolved = inquiry.select_contestable()?;
            let mut report = Report { repeats: resolved.repeats_by_type(), ..Report::default() };
            resolved.conflicts().try_for_each(|conflict| conflict.map(|it| report.add(it)))?;
            Ok(report)
        })
    }

    /// Fires an event for each scope that has come into conflict. Of those that have done so with
    /// each other, the one that changed last stands for all.
    fn announce(&self, report: &Report) {
        let Master { catalog, events, cluster, .. } = &self.master;
        let times = |scope: &Scope| {
            let times =
                catalog.with_head(scope, |it| (it.changed.unwrap_or(it.registered), it.registered));
            times.unwrap_or((Timestamp::now().0, Timestamp::now().0))
        };
        let new = report.scopes.iter().filter(|(scope, _)| !self.report.scopes.contains_key(scope));
        let mut new =
            Vec::from_iter(new.map(|(scope, conflicts)| (times(scope), scope, conflicts)));
        new.sort_by_key(|&((changed, _), scope, _)| Reverse((changed, scope)));
        let mut told = HashSet::new();
        for ((changed, registered), Scope { minion, rtype }, conflicts) in new {
            if told.contains(&(rtype, minion)) {
                continue;
            }
            told.extend(conflicts.all_minions.iter().map(|minion| (rtype, minion)));
            let ScopeConflicts { count, ids, minions, .. } = conflicts;
            let is_earlier = registered < self.started.0;
            if is_earlier && self.source.is_none() {
                // This master reported it before its restart.
                continue;
            }
            tracing::warn!(
                "{} of type {rtype} of minion {minion} are claimed by other minions too; see \
                 resource.conflicts",
                counted(*count, "resource")
            );
            let mut body = json!({"id": minion, "type": rtype, "count": count, "ids": ids, "minions": minions});
            if is_earlier && !cluster.look(|view| view.is_alone()) {
                // The members that were up have reacted to it.
                body["history"] = true.into();
            }
            events.publish_shared(
                format!("brine/resource/{minion}/{rtype}/conflict"),
                body,
                changed,
                "",
            );
        }
    }
}

/// Changes with the records of any type that several minions have. It is 0 if there is no such type.
fn fingerprint(registry: &Registry) -> u128 {
    let (atlas, snapshot) = (registry.atlas(), registry.snapshot());
    let whole = snapshot.chunks().filter(|chunk| !atlas.covers(chunk.scope()));
    let spread = atlas.shards(|_| true).into_iter().map(|shard| (shard.scope, shard.chunk));
    let chunks = Vec::from_iter(whole.map(|chunk| (chunk.scope(), chunk.name())).chain(spread));
    let shared = shared_types(chunks.iter().map(|(scope, _)| *scope));
    let hashes = chunks.iter().filter(|(scope, _)| shared.contains(&scope.rtype));
    let starts = hashes.filter_map(|(_, chunk)| chunk.hash.0.first_chunk());
    starts.fold(0, |sum, start| sum ^ u128::from_le_bytes(*start))
}
