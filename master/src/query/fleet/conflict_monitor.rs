//! Scans for resources that several minions claim whenever inventories change, and reports them as
//! events and in `status`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_index::shared_types;
use brine_matchers::{TargetKind, TargetSpec};
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::blocking;
use brine_runtime::spelling::counted;
use brine_wire::value::json;
use brine_wire::{MinionId, ResourceType, Scope};
use serde::Serialize;
use tokio::sync::watch;
use tokio::time::timeout;

use super::{Resolver, TargetQuery, abbreviated_list};
use crate::cluster::membership::Revision;
use crate::events::EventLog;
use crate::inventory::registry::Registry;
use crate::inventory::shards::QueryResult;
use crate::query::targeting::{Collectors, Conflict};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// After a scan, the monitor pauses for this multiple of the scan's duration.
const PAUSE_FACTOR: u32 = 20;

/// If the last scan took less than this, a requested scan skips the pause.
const QUICK_SCAN: Duration = Duration::from_millis(250);

/// How long a caller waits for a scan before it falls back to the last report.
const SCAN_TIMEOUT: Duration = Duration::from_secs(1);

const RETRY_DELAY: Duration = Duration::from_secs(2);

/// Maximum ids and minions listed for one scope.
const MAX_LISTED: usize = 10;

#[derive(Clone, Default)]
pub(crate) struct ConflictMonitor {
    /// Counts the requests for a report.
    requests: watch::Sender<u64>,
    /// The latest report, with the value of `requests` that it is current for.
    latest: watch::Sender<(u64, Arc<ConflictReport>)>,
}

#[derive(Default)]
pub(crate) struct ConflictReport {
    pub(crate) scopes: BTreeMap<Scope, ScopeConflicts>,
    /// Number of resources in conflict.
    count: u64,
    /// For each type, the number of records minus the number of resources. Includes collectors'
    /// copies.
    pub(crate) duplicates: BTreeMap<ResourceType, u64>,
}

/// The resources of one scope that another minion also claims.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct ScopeConflicts {
    count: u64,
    ids: Vec<String>,
    /// The minions that claim the first of these resources.
    minions: Vec<MinionId>,
    #[serde(skip)]
    all_minions: Arc<[MinionId]>,
}

impl ConflictMonitor {
    /// Returns the report, which is current unless scans are slow or failing.
    pub(crate) async fn report(&self) -> Arc<ConflictReport> {
        let mut latest = self.latest.subscribe();
        self.requests.send_modify(|requests| *requests += 1);
        let request = *self.requests.borrow();
        let _ = timeout(SCAN_TIMEOUT, latest.wait_for(|(answered, _)| *answered >= request)).await;
        self.latest.borrow().1.clone()
    }

    pub(crate) async fn run(self, resolver: Resolver, events: EventLog) {
        let (mut requests, mut scanner) =
            (self.requests.subscribe(), Scanner::new(resolver, events));
        let (mut is_requested, mut is_quick, mut next_scan) = (false, true, Instant::now());
        loop {
            let request = *requests.borrow_and_update();
            let started = Instant::now();
            if (started >= next_scan || (is_requested && is_quick)) && scanner.may_be_stale() {
                let outcome;
                (outcome, scanner) = blocking(move || (scanner.update(), scanner)).await;
                let took = started.elapsed();
                is_quick = outcome.is_ok() && took < QUICK_SCAN;
                next_scan = Instant::now() + outcome.map_or(RETRY_DELAY, |()| took * PAUSE_FACTOR);
            }
            self.latest.send_replace((request, scanner.report.clone()));
            is_requested = timeout(POLL_INTERVAL, requests.changed()).await.is_ok();
        }
    }
}

impl ConflictReport {
    pub(crate) fn problem(&self) -> Option<String> {
        let minions = BTreeSet::from_iter(self.scopes.keys().map(|scope| &scope.minion));
        (self.count > 0).then(|| {
            format!(
                "jobs fail on {} in conflict between the minions {}; see resource.conflicts",
                counted(self.count, "resource"),
                abbreviated_list(minions.into_iter().map(MinionId::to_string))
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
                let minions = all.iter().take(MAX_LISTED).cloned().collect();
                ScopeConflicts { count: 0, ids: Vec::new(), minions, all_minions: all.clone() }
            });
            entry.count += 1;
            if entry.ids.len() < MAX_LISTED {
                entry.ids.push(id.clone());
            }
        }
    }
}

struct Scanner {
    resolver: Resolver,
    events: EventLog,
    started: Timestamp,
    report: Arc<ConflictReport>,
    /// The inputs from which the report was built. `None` before the first scan.
    inputs: Option<ScanInputs>,
}

struct ScanInputs {
    revision: Revision,
    collectors: Arc<Collectors>,
    fingerprint: u128,
}

impl Scanner {
    fn new(resolver: Resolver, events: EventLog) -> Self {
        Self { resolver, events, started: Timestamp::now(), report: Arc::default(), inputs: None }
    }

    fn may_be_stale(&self) -> bool {
        self.inputs.as_ref().is_none_or(|inputs| {
            inputs.revision != self.resolver.sync_digest.revision()
                || !Arc::ptr_eq(&inputs.collectors, &self.resolver.collectors.get())
        })
    }

    /// Rescans if the inputs changed. Blocks on the disk, and possibly on peers.
    fn update(&mut self) -> Result<()> {
        let (revision, collectors) =
            (self.resolver.sync_digest.revision(), self.resolver.collectors.get());
        let fingerprint = fingerprint(&self.resolver.registry);
        let is_same =
            |it: &ScanInputs| it.fingerprint == fingerprint && it.collectors == collectors;
        if !self.inputs.as_ref().is_some_and(is_same) {
            let report = if fingerprint == 0 { ConflictReport::default() } else { self.scan()? };
            self.publish_events(&report);
            self.report = report.into();
        }
        self.inputs = Some(ScanInputs { revision, collectors, fingerprint });
        Ok(())
    }

    fn scan(&self) -> Result<ConflictReport> {
        let resources = TargetSpec::new(TargetKind::Compound, "not T@minion");
        let query = TargetQuery::new(&resources, &self.resolver)?.including_per_host();
        let report = self.resolver.registry.index().with_retries(|| {
            let resolved = query.select_shared_types()?;
            let mut report = ConflictReport {
                duplicates: resolved.duplicates_by_type(),
                ..ConflictReport::default()
            };
            resolved.conflicts().try_for_each(|conflict| conflict.map(|it| report.add(it)))?;
            QueryResult::Ok(report)
        });
        Ok(report?)
    }

    /// Fires an event for each scope that is newly in conflict. Of scopes that conflict with each
    /// other, only the most recently changed gets one.
    fn publish_events(&self, report: &ConflictReport) {
        let Resolver { sync_digest, cluster, .. } = &self.resolver;
        let times = |scope: &Scope| {
            let times = sync_digest
                .with_head(scope, |it| (it.changed.unwrap_or(it.registered), it.registered));
            times.unwrap_or((Timestamp::now().0, Timestamp::now().0))
        };
        let new = report.scopes.iter().filter(|(scope, _)| !self.report.scopes.contains_key(scope));
        let mut new =
            Vec::from_iter(new.map(|(scope, conflicts)| (times(scope), scope, conflicts)));
        new.sort_by_key(|&((changed, _), scope, _)| Reverse((changed, scope)));
        let mut reported = HashSet::new();
        for ((changed, registered), Scope { minion, rtype }, conflicts) in new {
            if reported.contains(&(rtype, minion)) {
                continue;
            }
            reported.extend(conflicts.all_minions.iter().map(|minion| (rtype, minion)));
            let ScopeConflicts { count, ids, minions, .. } = conflicts;
            let predates_startup = registered < self.started.0;
            if predates_startup && self.inputs.is_none() {
                // This master already reported it before it restarted.
                continue;
            }
            tracing::warn!(
                "{} of type {rtype} of minion {minion} are claimed by other minions too; see \
                 resource.conflicts",
                counted(*count, "resource")
            );
            let mut body = json!({"id": minion, "type": rtype, "count": count, "ids": ids, "minions": minions});
            if predates_startup && !cluster.with_view(|view| view.is_standalone()) {
                // The masters that were running at the time have already reacted to it.
                body["history"] = true.into();
            }
            self.events.publish_shared(
                format!("brine/resource/{minion}/{rtype}/conflict"),
                body,
                changed,
                "",
            );
        }
    }
}

/// A hash of the records of all types that several minions have, or 0 if there is no such type.
fn fingerprint(registry: &Registry) -> u128 {
    let (shard_map, snapshot) = (registry.shard_map(), registry.snapshot());
    let replicated = snapshot.chunks().filter(|chunk| !shard_map.covers(chunk.scope()));
    let sharded = shard_map.shards(|_| true).into_iter().map(|shard| (shard.scope, shard.chunk));
    let chunks =
        Vec::from_iter(replicated.map(|chunk| (chunk.scope(), chunk.name())).chain(sharded));
    let shared = shared_types(chunks.iter().map(|(scope, _)| *scope));
    let hashes = chunks.iter().filter(|(scope, _)| shared.contains(&scope.rtype));
    let prefixes = hashes.filter_map(|(_, chunk)| chunk.hash.0.first_chunk());
    prefixes.fold(0, |sum, prefix| sum ^ u128::from_le_bytes(*prefix))
}
