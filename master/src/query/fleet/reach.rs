//! Limits a [`Resolver`] to a user's reach: the hosts and resources on which they may run any
//! function.
//!
//! The limit applies where a query gets its records, so counts, hints, conflicts and SQL are
//! computed as if nothing else existed.

use std::collections::{BTreeSet, HashMap};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_access::{Hosts, Rights};
use brine_index::{IndexError, Snapshot};
use brine_matchers::{Nodegroups, Target, TargetKind, TargetSpec, Term, Test};
use brine_runtime::ipc::{ReplySink, Unavailable};
use brine_runtime::locked::Locked;
use brine_wire::MinionId;
use tokio::runtime::Handle;
use tokio::sync::OnceCell;

use super::admitted::{Admitted, RuleTarget};
use super::{Resolver, TargetQuery};
use crate::cluster::membership::Revision;
use crate::inventory::shards::{self, QueryError, QueryResult, ScatterGather};

/// How long an evaluated target is reused at most. A change of pillar is noticed only then.
const MAX_AGE: Duration = Duration::from_secs(1);

pub(super) const NO_REACH: &str =
    "you see no host or resource, because no rule lets you run a function on any";

const UNREADABLE: &str = "the answer would be incomplete: part of the inventory cannot be read now; \
    the master's log says which";

/// What one resolver may show. The default is everything.
#[derive(Clone, Default)]
pub(crate) struct Reach {
    limit: Option<Arc<Limit>>,
    /// Shared by all of a master's resolvers, since many users and streams have the same rules.
    cache: Arc<Mutex<Option<RuleCache>>>,
}

struct Limit {
    hosts: Hosts,
    /// The hosts whose pillar a target may test.
    pillar: Hosts,
    admitted: OnceCell<Admitted>,
}

/// `None` if the inventory could not be read.
type Evaluated = Option<Arc<RuleTarget>>;

struct RuleCache {
    began: Instant,
    revision: Revision,
    nodegroups: Arc<Nodegroups>,
    targets: HashMap<Arc<str>, Arc<OnceCell<Evaluated>>>,
}

impl Resolver {
    /// Replaces any earlier limit. The rules' targets are evaluated once, at the first query.
    pub(crate) fn limited_to(&self, rights: &Rights) -> Self {
        match rights.is_full() {
            true => self.unlimited(),
            false => {
                self.limited_to_hosts(rights.reach(), rights.hosts_for_function("pillar.items"))
            }
        }
    }

    pub(crate) fn limited_to_hosts(&self, hosts: Hosts, pillar: Hosts) -> Self {
        let mut resolver = self.clone();
        resolver.reach.limit = Some(Arc::new(Limit { hosts, pillar, admitted: OnceCell::new() }));
        resolver
    }

    pub(super) fn unlimited(&self) -> Self {
        let mut resolver = self.clone();
        resolver.reach.limit = None;
        resolver
    }

    /// What this resolver shows.
    pub(crate) async fn hosts(&self) -> Result<Admitted> {
        match &self.reach.limit {
            Some(limit) => {
                limit.admitted.get_or_try_init(|| self.hosts_among(&limit.hosts)).await.cloned()
            }
            None => self.hosts_among(&Hosts::all()).await,
        }
    }

    /// The hosts whose pillar this resolver may read.
    pub(crate) async fn pillar_hosts(&self) -> Result<Admitted> {
        match &self.reach.limit {
            Some(limit) => self.hosts_among(&limit.pillar).await,
            None => self.hosts().await,
        }
    }

    /// Evaluates the targets of any rules, whatever this resolver's limit.
    pub(crate) async fn hosts_among(&self, hosts: &Hosts) -> Result<Admitted> {
        let mut clauses = Vec::new();
        for texts in hosts.clauses() {
            let mut clause = Vec::new();
            for text in texts {
                let evaluated = self.cached_rule(text.clone()).await;
                clause.push(evaluated.ok_or_else(|| Unavailable(UNREADABLE.into()))?);
            }
            clauses.push(clause);
        }
        let (nodegroups, sync_digest) = (self.nodegroups.get(), self.sync_digest.clone());
        Ok(Admitted { clauses: clauses.into(), nodegroups, sync_digest })
    }

    /// Says why the answer is empty, if the user's rules admit no function on any host.
    pub(crate) async fn warn_if_no_reach(&self, sink: &ReplySink) -> Result<()> {
        if self.has_no_reach() { sink.warn(NO_REACH.into()).await } else { Ok(()) }
    }

    pub(super) fn has_no_reach(&self) -> bool {
        self.reach.limit.as_ref().is_some_and(|limit| limit.hosts.is_none())
    }

    pub(super) fn hides_any(&self) -> bool {
        self.reach.limit.as_ref().is_some_and(|limit| !limit.hosts.is_all())
    }

    /// The reach, unless it is everything. Blocks, unless [`hosts`](Self::hosts) has been called.
    pub(super) fn limit(&self) -> QueryResult<Option<Admitted>> {
        let Some(limit) = self.reach.limit.as_ref().filter(|_| self.hides_any()) else {
            return Ok(None);
        };
        match limit.admitted.get() {
            Some(admitted) => Ok(Some(admitted.clone())),
            None => Handle::current().block_on(self.hosts()).map(Some).map_err(QueryError::Other),
        }
    }

    /// The accepted minions within the reach.
    pub(super) fn accepted(&self) -> QueryResult<Arc<BTreeSet<MinionId>>> {
        let accepted = self.keys.accepted();
        Ok(match self.limit()? {
            Some(reach) => {
                Arc::new(accepted.iter().filter(|it| reach.contains(it)).cloned().collect())
            }
            None => accepted,
        })
    }

    pub(super) fn restrict(&self, snapshot: Arc<Snapshot>) -> QueryResult<Arc<Snapshot>> {
        match self.limit()? {
            Some(reach) => reach.restrict(&snapshot).map(Arc::new),
            None => Ok(snapshot),
        }
    }

    /// Like [`shards::read`], within the reach.
    pub(super) fn read_shards<T>(
        &self,
        query: impl Fn((&ScatterGather, &Snapshot)) -> QueryResult<T>,
    ) -> QueryResult<Option<T>> {
        let limit = self.limit()?;
        shards::read(&self.registry, &self.cluster, |(scatter, snapshot)| match &limit {
            Some(reach) => {
                query((&scatter.limited_by(Arc::new(reach.clone())), &reach.restrict(snapshot)?))
            }
            None => query((scatter, snapshot)),
        })
    }

    /// Replaces an error that could name a hidden minion.
    pub(super) fn conceal(&self, error: QueryError) -> QueryError {
        match error {
            QueryError::Unavailable(_) | QueryError::Index(IndexError::Other(_))
                if self.hides_any() =>
            {
                tracing::warn!("a user's query failed: {error}");
                QueryError::Other(Unavailable(UNREADABLE.into()).into())
            }
            other => other,
        }
    }

    /// Boxed, because evaluating a target is itself a query.
    fn cached_rule(&self, text: Arc<str>) -> Pin<Box<dyn Future<Output = Evaluated> + Send>> {
        let (revision, nodegroups) = (self.sync_digest.revision(), self.nodegroups.get());
        let mut cache = self.reach.cache.locked();
        cache.take_if(|it| {
            it.revision != revision
                || !Arc::ptr_eq(&it.nodegroups, &nodegroups)
                || it.began.elapsed() > MAX_AGE
        });
        let cache = cache.get_or_insert_with(|| RuleCache {
            began: Instant::now(),
            revision,
            nodegroups,
            targets: HashMap::new(),
        });
        let cell = cache.targets.entry(text.clone()).or_default().clone();
        if let Some(evaluated) = cell.get() {
            return Box::pin(std::future::ready(evaluated.clone()));
        }
        // A task of its own, since a request whose client has stalled is no longer polled.
        let resolver = self.unlimited();
        let task =
            tokio::spawn(
                async move { cell.get_or_init(|| resolver.evaluate_rule(text)).await.clone() },
            );
        Box::pin(async move { task.await.ok().flatten() })
    }

    async fn evaluate_rule(&self, text: Arc<str>) -> Evaluated {
        let spec = TargetSpec::new(TargetKind::Compound, &*text);
        let mut rule =
            RuleTarget { spec, target: Target::Or(Vec::new()), minions: BTreeSet::new() };
        // A token's rule may name a nodegroup that has since been removed.
        let Ok(query) = TargetQuery::new(&rule.spec, self) else { return Some(rule.into()) };
        rule.target = query.target.clone();
        let accepted = self.keys.accepted();
        rule.target.reserve_minion_ids(&|id| accepted.contains(id));
        if rule.target.terms().into_iter().all(needs_only_ids) {
            return Some(rule.into());
        }
        match query.and("T@minion").ok()?.execute(TargetQuery::select).await {
            Ok((_, resolved)) => rule.minions.extend(resolved.minions()),
            Err(error) => {
                tracing::warn!("cannot evaluate the target {text:?} of a rule: {error:#}");
                if matches!(error.downcast_ref(), Some(QueryError::Unavailable(_))) {
                    return None;
                }
            }
        }
        Some(rule.into())
    }
}

fn needs_only_ids(term: &Term) -> bool {
    matches!(term.test, Test::Ids(_) | Test::Id(_) | Test::Type(..) | Test::Manager(_))
}
