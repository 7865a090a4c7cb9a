//! Queries about what a target selects. They are answered without contacting any minion.

mod admission;
mod admitted;
mod conflict_monitor;
mod reach;
mod sql;
mod warnings;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub(crate) use admission::Unadmitted;
pub(crate) use admitted::{Admitted, Share};
use anyhow::{Result, bail};
use brine_matchers::{
    Names, Nodegroups, PillarMatches, Target, TargetKind, TargetSpec, Term, Test,
};
use brine_runtime::cli::UsageError;
use brine_runtime::daemon::blocking;
use brine_runtime::ipc::ReplySink;
use brine_wire::{MinionId, ResourceType};
pub(crate) use conflict_monitor::{ConflictMonitor, ScopeConflicts};
pub(crate) use reach::Reach;
use serde::{Deserialize, Serialize};
pub(crate) use sql::{RowSink, SqlLimits, SqlSettings};
pub(crate) use warnings::warn_of_conflicts;

use brine_index::{Claim, Snapshot};
use brine_runtime::reloadable::Reloadable;

use super::targeting::distributed::{self, DistributedQuery};
use super::targeting::{self, CollectorStatus, Collectors, Counts, ResolveContext, Resolved};
use crate::cluster::membership::{Cluster, SyncDigest};
use crate::content::pillar::Pillars;
use crate::inventory::registry::Registry;
use crate::inventory::shards::{QueryError, QueryResult};
use crate::metrics;
use crate::minions::keys::Keys;
use crate::minions::sessions::Connections;

/// Approximate size of the pieces in which text is sent to a client.
pub(crate) const PIECE_BYTES: usize = 64 << 10;

/// Maximum ids listed in a warning.
const MAX_LISTED: usize = 5;

/// Everything that decides what a target selects.
#[derive(Clone)]
pub(crate) struct Resolver {
    pub(crate) nodegroups: Reloadable<Nodegroups>,
    pub(crate) collectors: Reloadable<Collectors>,
    pub(crate) cluster: Cluster,
    pub(crate) sync_digest: SyncDigest,
    pub(crate) registry: Registry,
    pub(crate) keys: Keys,
    pub(crate) connections: Connections,
    pub(crate) pillars: Pillars,
    pub(crate) sql: SqlLimits,
    pub(crate) reach: Reach,
}

/// A parsed target. Each query on it is answered from one snapshot of the fleet.
#[derive(Clone)]
pub(crate) struct TargetQuery {
    pub(crate) target: Target,
    /// The specs from which `target` was parsed. An SQL query is not among them.
    specs: Vec<TargetSpec>,
    nodegroups: Arc<Nodegroups>,
    resolver: Resolver,
    /// The minions whose match depends on a pillar that is not cached.
    missing_pillar: BTreeSet<MinionId>,
    /// Whether to exclude per-host resources that the target does not explicitly select, as a job
    /// does.
    is_for_job: bool,
    /// Whether a connected collector takes precedence over one that is declared earlier.
    prefers_connected: bool,
    /// The warnings of the SQL query that chose the targets.
    sql_warnings: Vec<String>,
    /// Whether it also selects outside the resolver's reach.
    includes_hidden: bool,
}

/// One row of `brine --explain`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Explanation {
    pub(crate) term: String,
    pub(crate) count: u64,
    pub(crate) how: String,
    pub(crate) ms: f64,
}

impl TargetQuery {
    /// Creates a query that selects what a job would run on. A malformed target is a usage error.
    pub(crate) fn new(spec: &TargetSpec, resolver: &Resolver) -> Result<Self> {
        let nodegroups = resolver.nodegroups.get();
        let target =
            Target::parse(spec, &nodegroups).map_err(|error| UsageError(error.to_string()))?;
        Ok(Self::of_target(target, vec![spec.clone()], nodegroups, resolver))
    }

    fn of_target(
        target: Target,
        specs: Vec<TargetSpec>,
        nodegroups: Arc<Nodegroups>,
        resolver: &Resolver,
    ) -> Self {
        Self {
            target,
            specs,
            nodegroups,
            resolver: resolver.clone(),
            missing_pillar: BTreeSet::new(),
            is_for_job: true,
            prefers_connected: true,
            sql_warnings: Vec::new(),
            includes_hidden: false,
        }
    }

    /// Makes the query select every matching record, including per-host resources.
    pub(crate) fn including_per_host(self) -> Self {
        Self { is_for_job: false, ..self }
    }

    /// Makes the query select in the whole fleet, for a job that is then admitted or refused as a
    /// whole. Its warnings and its tests of pillar stay within the resolver's limits.
    pub(crate) fn including_hidden(self) -> Self {
        Self { includes_hidden: true, ..self }
    }

    /// Narrows the target by a compound expression.
    pub(crate) fn and(mut self, compound: &str) -> Result<Self> {
        let spec = TargetSpec::new(TargetKind::Compound, compound);
        let also = Target::parse(&spec, &self.nodegroups)?;
        self.target = Target::And(vec![self.target, also]);
        self.specs.push(spec);
        Ok(self)
    }

    /// Rejects a target that matches on pillar. `caller` names the feature in the error.
    pub(crate) fn reject_pillar(self, caller: &str) -> Result<Self> {
        if self.target.needs_pillar() {
            bail!(UsageError(format!("the target of {caller} cannot match pillar")));
        }
        Ok(self)
    }

    /// Resolves the target, and warns the user about undecided minions and terms that look like
    /// mistakes.
    pub(crate) async fn resolve(self, sink: &ReplySink) -> Result<Resolved> {
        self.log_sql_warnings();
        let (query, resolved) = self.execute(Self::select_and_read_ids).await?;
        query.warn(resolved.undecided(), resolved.len() > 0, sink).await?;
        Ok(resolved)
    }

    /// Like [`resolve`](Self::resolve), for a caller that reads the records instead of the ids.
    pub(crate) async fn resolve_records(self, sink: &ReplySink) -> Result<Resolved> {
        let (query, resolved) = self.execute(Self::select).await?;
        query.warn(resolved.undecided(), resolved.len() > 0, sink).await?;
        Ok(resolved)
    }

    /// Resolves a target that every master evaluates independently, such as that of a reaction's
    /// job. Only a minion can detect a duplicate job, so all masters must pick the same collector,
    /// regardless of which are connected.
    pub(crate) async fn resolve_deterministic(mut self) -> Result<Resolved> {
        self.prefers_connected = false;
        self.log_sql_warnings();
        Ok(self.execute(Self::select_and_read_ids).await?.1)
    }

    /// Blocks on the disk, and possibly on peers. Does not evaluate pillar terms.
    pub(crate) fn resolve_blocking(&self) -> Result<Resolved> {
        Ok(self.resolver.registry.index().with_retries(|| self.select())?)
    }

    fn select(&self) -> QueryResult<Resolved> {
        let _timing = metrics::QueryTimer::start();
        self.dispatch(targeting::resolve, |distributed| distributed.resolve())
    }

    /// Resolves only as much of the target as is needed to find all of its conflicts.
    fn select_shared_types(&self) -> QueryResult<Resolved> {
        self.dispatch(targeting::resolve, |distributed| distributed.resolve_shared_types())
    }

    fn count_blocking(&self) -> QueryResult<Counts> {
        self.dispatch(
            |snapshot, context, target| Ok(targeting::resolve(snapshot, context, target)?.counts()),
            |distributed| distributed.count(),
        )
    }

    /// Reads the ids once, so that corruption is detected while the query can still be retried.
    fn select_and_read_ids(&self) -> QueryResult<Resolved> {
        let resolved = self.select()?;
        resolved.iter().try_for_each(|entity| entity.map(drop))?;
        Ok(resolved)
    }

    /// Counts the selection by type, with the same warnings as [`resolve`](Self::resolve).
    pub(crate) async fn count(self, sink: &ReplySink) -> Result<BTreeMap<ResourceType, u64>> {
        let (query, counts) = self.execute(timed(Self::count_blocking)).await?;
        query.warn(&counts.undecided, !counts.by_type.is_empty(), sink).await?;
        Ok(counts.by_type)
    }

    /// Resolves only as much of the target as is needed to find all of its conflicts.
    pub(crate) async fn resolve_conflicts(self) -> Result<Resolved> {
        Ok(self.execute(timed(Self::select_shared_types)).await?.1)
    }

    /// Evaluates any remaining pillar terms, then runs `evaluate` on a blocking thread. Retries if
    /// the index had to be rebuilt.
    async fn execute<T: Send + 'static>(
        mut self,
        evaluate: impl Fn(&Self) -> QueryResult<T> + Send + 'static,
    ) -> Result<(Self, T)> {
        // The blocking thread then need not wait for the reach.
        self.resolver.hosts().await?;
        let mut pillar_matches = None;
        if self.target.needs_pillar() {
            let readable = self.resolver.pillar_hosts().await?;
            let among = move |minion: &MinionId| readable.contains(minion);
            pillar_matches = Some(self.resolver.pillars.evaluate(&self.target, among).await?);
        }
        blocking(move || {
            if let Some(pillar_matches) = pillar_matches {
                self.missing_pillar = self.undecided_by_pillar(&pillar_matches)?;
                self.target.resolve_pillar(&pillar_matches.into());
            }
            let result = self.resolver.registry.index().with_retries(|| evaluate(&self))?;
            Ok((self, result))
        })
        .await
    }

    /// Returns the minions without a cached pillar for which the result depends on that pillar.
    fn undecided_by_pillar(&self, pillar_matches: &PillarMatches) -> Result<BTreeSet<MinionId>> {
        let accepted = self.resolver.accepted()?;
        let unknown =
            Vec::from_iter(accepted.iter().filter(|minion| !pillar_matches.contains(minion)));
        if unknown.is_empty() {
            return Ok(BTreeSet::new());
        }
        let selected = |assume_match| {
            let (mut query, mut assumed) = (self.clone().and("T@minion")?, pillar_matches.clone());
            unknown.iter().for_each(|&it| assumed.assume(&self.target, it.clone(), assume_match));
            query.target.resolve_pillar(&assumed.into());
            anyhow::Ok(BTreeSet::from_iter(query.resolve_blocking()?.minions()))
        };
        Ok(&selected(true)? - &selected(false)?)
    }

    /// Runs `local` if this master's index has all the data, and otherwise `sharded`, which queries
    /// the chunks' owners.
    fn dispatch<T>(
        &self,
        local: impl FnOnce(Arc<Snapshot>, ResolveContext<'_>, &Target) -> QueryResult<T>,
        sharded: impl Fn(DistributedQuery<'_>) -> QueryResult<T>,
    ) -> QueryResult<T> {
        let Self { target, specs, nodegroups, .. } = self;
        let unlimited = self.includes_hidden.then(|| self.resolver.unlimited());
        let resolver = unlimited.as_ref().unwrap_or(&self.resolver);
        let (accepted, parsed) = (resolver.accepted()?, (target, &specs[..], &**nodegroups));
        let per_host_flag =
            |scope: &_| resolver.sync_digest.with_head(scope, |head| head.per_host).flatten();
        let context = ResolveContext {
            accepted: &accepted,
            collector_status: &resolver.collector_status(self.prefers_connected),
            per_host: if self.is_for_job { Some(&per_host_flag) } else { None },
        };
        let answer = resolver
            .read_shards(|inventories| sharded(DistributedQuery::new(inventories, context, parsed)))
            .and_then(|answer| match answer {
                Some(answer) => Ok(answer),
                None => local(resolver.restrict(resolver.registry.snapshot())?, context, target),
            });
        answer.map_err(|error| self.resolver.conceal(error))
    }
}

/// Wraps a query so that the metrics record it.
fn timed<T>(evaluate: impl Fn(&TargetQuery) -> T) -> impl Fn(&TargetQuery) -> T {
    move |query| {
        let _timing = metrics::QueryTimer::start();
        evaluate(query)
    }
}

impl Resolver {
    pub(crate) fn collector_status(&self, prefers_connected: bool) -> CollectorStatus {
        let is_connected =
            |minion: &_| prefers_connected && self.connections.instance(minion).is_some();
        CollectorStatus::new(self.collectors.get(), is_connected)
    }

    /// Returns the grains of `type:id` from each minion that claims it, ordered by minion id.
    /// Blocks on the disk, and possibly on peers.
    pub(crate) fn find(&self, rtype: &ResourceType, id: &str) -> Result<Vec<Claim>> {
        let index = self.registry.index();
        let claims = index.with_retries(|| {
            match self.read_shards(|inventories| distributed::find(inventories, rtype, id))? {
                Some(claims) => QueryResult::Ok(claims),
                None => Ok(self.restrict(index.snapshot())?.find(rtype, id)?),
            }
        });
        Ok(claims.map_err(|error| self.conceal(error))?)
    }

    /// Those of `names` that exist within the reach.
    pub(crate) async fn existing(&self, names: Arc<Names>) -> Result<Names> {
        let target = Target::Term(Term { text: String::new(), test: Test::Names(names) });
        let query = TargetQuery::of_target(target, Vec::new(), self.nodegroups.get(), self);
        let list = |query: &TargetQuery| {
            let (resolved, mut existing) = (query.select()?, Names::default());
            for entity in resolved.iter() {
                let entity = entity?;
                existing.insert(&entity.scope.rtype, &entity.id);
            }
            QueryResult::Ok(existing)
        };
        Ok(query.including_per_host().execute(list).await?.1)
    }

    /// Sends the sorted labels, each followed by a newline.
    pub(crate) async fn preview(&self, spec: &TargetSpec, sink: ReplySink) -> Result<()> {
        let blocking_sink = sink.clone();
        let send = move |query: &TargetQuery| {
            let resolved = query.select()?;
            send_labels(&resolved, &blocking_sink).map(|()| resolved)
        };
        let (query, resolved) = TargetQuery::evaluate(spec, self).await?.execute(send).await?;
        query.warn(resolved.undecided(), resolved.len() > 0, &sink).await?;
        warn_of_conflicts(resolved, &sink).await
    }

    /// Sends a row for each term, and a last one for the whole target.
    pub(crate) async fn explain(&self, spec: &TargetSpec, sink: ReplySink) -> Result<()> {
        let explain = |query: &TargetQuery| {
            query.dispatch(
                |snapshot, context, target| targeting::explain(&snapshot, context, target),
                |distributed| distributed.explain(),
            )
        };
        let began = std::time::Instant::now();
        let query = TargetQuery::evaluate(spec, self).await?;
        // An SQL query has no terms, and has already run.
        let (query, reports, started) = match spec.kind {
            TargetKind::Query => (query, Vec::new(), began),
            _ => {
                let (query, reports) = query.execute(timed(explain)).await?;
                (query, reports, std::time::Instant::now())
            }
        };
        let row = |term, count, how, time: std::time::Duration| Explanation {
            term,
            count,
            how,
            ms: time.as_micros() as f64 / 1e3,
        };
        let rows = reports.into_iter().map(|report| {
            // The cost counts the values of hidden records too.
            let how =
                if self.hides_any() { "within your rules".into() } else { report.cost.to_string() };
            row(report.text, report.count, how, report.time)
        });
        let mut rows: Vec<_> = rows.collect();
        let count = query.count(&sink).await?.values().sum();
        rows.push(row(spec.text.clone(), count, "the whole target".into(), started.elapsed()));
        sink.send(rows).await
    }
}

fn send_labels(resolved: &Resolved, sink: &ReplySink) -> QueryResult<()> {
    let (mut labels, mut has_sent) = (String::new(), false);
    for entity in resolved.iter() {
        // Once part of the list has been sent, the query must not be retried.
        let entity =
            entity.map_err(|why| if has_sent { QueryError::Other(why.into()) } else { why })?;
        labels.extend([&entity.label(), "\n"]);
        if labels.len() >= PIECE_BYTES {
            sink.send_blocking(std::mem::take(&mut labels)).map_err(QueryError::Other)?;
            has_sent = true;
        }
    }
    sink.send_blocking(labels).map_err(QueryError::Other)
}

pub(crate) fn abbreviated_list(mut names: impl Iterator<Item = String>) -> String {
    let named = Vec::from_iter(names.by_ref().take(MAX_LISTED)).join(", ");
    match names.count() {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}
