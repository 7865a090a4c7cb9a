//! Resolves targets over inventories that are sharded across several masters.
//!
//! Each chunk's owner evaluates the target and returns ids. These are joined into one snapshot with
//! this master's unsharded inventories and with all other claims on the same names. Order, labels
//! and conflicts are then computed as on a single master.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use brine_index::{Claim, KeySearch, QueryCost, Selection, Snapshot};
use brine_matchers::{Names, Nodegroups, Target, TargetSpec, Term, Test};
use brine_wire::{MinionId, Record, ResourceType, Scope};

use super::explain::TermReport;
use super::{
    Counts, ResolveContext, Resolved, UnindexedMinions, conflicts, per_host, with_minion_ids,
};
use crate::inventory::placement::Shard;
use crate::inventory::shards::{Filter, QueryError, QueryResult, QuerySpec, ScatterGather};

/// One target, evaluated against one snapshot of a sharded fleet.
pub(crate) struct DistributedQuery<'a> {
    scatter: &'a ScatterGather,
    /// All of this master's data, including its chunks of sharded inventories.
    snapshot: &'a Snapshot,
    /// The inventories that are not sharded.
    local: Snapshot,
    context: ResolveContext<'a>,
    /// The minions whose grains are known.
    minions: Cow<'a, BTreeSet<MinionId>>,
    target: Target,
    spec: QuerySpec,
}

impl<'a> DistributedQuery<'a> {
    /// `target` must be the result of parsing `specs`, which the result of an SQL query may narrow.
    pub(crate) fn new(
        (scatter, snapshot): (&'a ScatterGather, &'a Snapshot),
        context: ResolveContext<'a>,
        (target, specs, nodegroups): (&Target, &[TargetSpec], &Nodegroups),
    ) -> Self {
        let shard_map = &scatter.shard_map;
        let local = snapshot.filter_scopes(|scope| !shard_map.covers(scope));
        let minions = if shard_map.covers_grains() {
            let sharded = shard_map.manifests.keys().filter(|scope| scope.rtype.is_minion());
            Cow::Owned(sharded.map(|scope| &scope.minion).chain(local.minions()).cloned().collect())
        } else {
            Cow::Borrowed(snapshot.minions())
        };
        let target = with_minion_ids(target, &minions, context.accepted);
        let mut spec = QuerySpec::new(specs, nodegroups, &target);
        if shard_map.covers_grains() {
            spec = spec.with_pillar_matches_of(&target);
        }
        Self { scatter, snapshot, local, context, minions, target, spec }
    }

    pub(crate) fn resolve(&self) -> QueryResult<Resolved> {
        let is_excluded = |scope: &_| {
            self.context.per_host.is_some_and(|it| per_host::is_excluded(&self.target, it, scope))
        };
        self.resolve_among(self.target_and_filter(), |scope| !is_excluded(scope))
    }

    /// Resolves only the types that several minions have, which is enough to find all conflicts.
    pub(crate) fn resolve_shared_types(&self) -> QueryResult<Resolved> {
        let shared_types = self.shared_types();
        self.resolve_among(self.target_and_filter(), |scope| shared_types.contains(&scope.rtype))
    }

    /// Counts the selection. Types that only one minion has are counted by their owners, without
    /// transferring ids.
    pub(crate) fn count(&self) -> QueryResult<Counts> {
        // Per-host resources cannot all be recognized without their ids, and owners do not
        // know an SQL query's result.
        if self.context.per_host.is_some() || self.names().is_some() {
            return self.resolve().map(Resolved::counts);
        }
        let (mut counts, shared_types) =
            (self.resolve_shared_types()?.counts(), self.shared_types());
        let shards = self.shards(&self.target, |scope| !shared_types.contains(&scope.rtype));
        self.scatter.count(&shards, &Filter::Target(self.spec.clone()), |scope, count| {
            if count > 0 {
                *counts.by_type.entry(scope.rtype.clone()).or_default() += count;
            }
        })?;
        Ok(counts)
    }

    pub(crate) fn explain(&self) -> QueryResult<Vec<TermReport>> {
        let reports = self.target.terms().into_iter().enumerate().map(|(index, term)| {
            let (single_term, start) = (Target::Term(term.clone()), Instant::now());
            let (mut count, mut cost) = self.count_term(index, term, |_| true)?;
            let unindexed =
                UnindexedMinions::evaluate(&self.minions, self.context.accepted, &single_term)?;
            count +=
                self.local.select(&single_term, &mut cost)?.len() + unindexed.selected.len() as u64;
            if !self.context.collector_status.is_empty() {
                let (filter, types) = (Filter::Term(self.spec.clone(), index), self.shared_types());
                let resolved =
                    self.resolve_among((single_term, filter), |it| types.contains(&it.rtype))?;
                count = count.saturating_sub(resolved.resolution.standby);
            }
            Ok(TermReport { text: term.text.clone(), count, cost, time: start.elapsed() })
        });
        reports.collect()
    }

    /// Counts the records that match the term at `index`, in the sharded inventories that `among`
    /// accepts.
    pub(super) fn count_term(
        &self,
        index: usize,
        term: &Term,
        among: impl Fn(&Scope) -> bool,
    ) -> QueryResult<(u64, QueryCost)> {
        let shards = self.shards(&Target::Term(term.clone()), among);
        let (filter, mut count) = (Filter::Term(self.spec.clone(), index), 0);
        let cost = self.scatter.count(&shards, &filter, |_, n| count += n)?;
        Ok((count, cost))
    }

    /// Like [`Snapshot::search_keys`], over the sharded inventories that `among` accepts.
    pub(super) fn search_keys(
        &self,
        keys: &[String],
        among: impl Fn(&Scope) -> bool,
    ) -> QueryResult<KeySearch> {
        self.scatter.search_keys(&self.scatter.shard_map.shards(among), keys)
    }

    /// This master's chunks of the current inventories. Excludes replaced chunks that linger in its
    /// index.
    pub(crate) fn local_snapshot(&self) -> Snapshot {
        let shards = self.scatter.shard_map.shards(|_| true);
        let listed: HashSet<_> = shards.iter().map(|shard| shard.chunk).collect();
        self.snapshot.filter_chunks(|chunk| {
            listed.contains(&chunk.name()) || !self.is_sharded(chunk.scope())
        })
    }

    pub(super) fn is_sharded(&self, scope: &Scope) -> bool {
        self.scatter.shard_map.covers(scope)
    }

    /// The sharded scopes of which nothing is hidden.
    pub(super) fn whole_scopes(&self) -> impl Iterator<Item = &Scope> {
        self.scopes().filter(|scope| self.scatter.shows_all_of(scope))
    }

    /// The sharded scopes.
    fn scopes(&self) -> impl Iterator<Item = &Scope> {
        self.scatter.shard_map.manifests.keys()
    }

    /// The whole target, as evaluated locally and as sent to the owners. For an SQL query, the
    /// owners select a superset: the ids in any type, or every record if the ids are too many.
    fn target_and_filter(&self) -> (Target, Filter) {
        let mut filter = Filter::Target(self.spec.clone());
        if let Some(names) = self.names().filter(|names| names.count() <= Filter::MAX_IDS) {
            let ids = names.iter().map(|(_, id)| id.to_owned()).collect();
            filter = Filter::And(vec![Filter::Ids(ids), filter]);
        }
        (self.target.clone(), filter)
    }

    /// The result of the target's SQL query, if it has one.
    fn names(&self) -> Option<&Names> {
        self.target.terms().into_iter().find_map(|term| match &term.test {
            Test::Names(names) => Some(&**names),
            _ => None,
        })
    }

    /// Resolves the target, searching only the sharded inventories that `among` accepts, plus all
    /// unsharded ones.
    fn resolve_among(
        &self,
        (target, filter): (Target, Filter),
        among: impl Fn(&Scope) -> bool,
    ) -> QueryResult<Resolved> {
        let (local, ResolveContext { accepted, collector_status, per_host }) =
            (&self.local, self.context);
        let found = self.scatter.ids(&self.shards(&target, among), &filter)?;
        let mut found_selection = found.select_all();
        if let Some(names) = self.names() {
            found_selection =
                found.filter(&found_selection, |scope, id| Ok(names.contains(&scope.rtype, id)))?;
        }
        let local_selection = local.select(&target, &mut QueryCost::default())?;
        let (selected, mut selection) =
            Snapshot::concat((local, local_selection), (&found, found_selection));
        if let Some(per_host_flag) = per_host {
            per_host::exclude(&selected, &target, per_host_flag, &mut selection)?;
        }
        let competing_claims = self.competing_claims((&selected, &selection), filter)?;
        let (snapshot, mut selection) = Snapshot::concat(
            (&selected, selection),
            (&competing_claims, competing_claims.select_none()),
        );
        let resolution =
            conflicts::resolve_claims(&snapshot, &target, collector_status, &mut selection)?;
        let unindexed = UnindexedMinions::evaluate(&self.minions, accepted, &target)?;
        let (snapshot, scatter) = (Arc::new(snapshot), Some(self.scatter.clone()));
        Ok(Resolved { snapshot, target, selection, resolution, unindexed, scatter })
    }

    /// Returns a superset of the claims on the selected names that `filter` did not select.
    fn competing_claims(
        &self,
        (snapshot, selection): (&Snapshot, &Selection),
        filter: Filter,
    ) -> QueryResult<Snapshot> {
        let (selected, mut types) = (snapshot.count_by_type(selection), self.shared_types());
        types.retain(|rtype| selected.contains_key(*rtype));
        let shards = self.scatter.shard_map.shards(|scope| types.contains(&scope.rtype));
        let shared_docs = selection & &snapshot.of_types(|rtype| types.contains(rtype));
        let mut named = None;
        if shared_docs.len() <= Filter::MAX_IDS as u64 {
            let ids = snapshot.ids_by_chunk(&shared_docs)?.into_values().flatten();
            named = Some(Filter::Ids(ids.collect()));
        }
        let parts = named.into_iter().chain([Filter::Not(filter.into())]);
        self.scatter.ids(&shards, &Filter::And(parts.collect()))
    }

    /// The resource types that several minions have.
    fn shared_types(&self) -> HashSet<&ResourceType> {
        let scopes = self.scopes().chain(self.local.scopes());
        brine_index::shared_types(scopes)
    }

    /// The chunks in which the target could match. The owners of other chunks are not queried.
    fn shards(&self, target: &Target, among: impl Fn(&Scope) -> bool) -> Vec<Shard<'a>> {
        self.scatter
            .shard_map
            .shards(|scope| among(scope) && target.matches_scope(scope) != Some(false))
    }
}

/// Like [`Snapshot::find`], across all masters.
pub(crate) fn find(
    (scatter, snapshot): (&ScatterGather, &Snapshot),
    rtype: &ResourceType,
    id: &str,
) -> QueryResult<Vec<Claim>> {
    let shard_map = &scatter.shard_map;
    let could_claim = |scope: &Scope| {
        scope.rtype == *rtype && (!rtype.is_minion() || scope.minion.as_str() == id)
    };
    let local = snapshot.filter_scopes(|scope| could_claim(scope) && !shard_map.covers(scope));
    let mut claims = local.find(rtype, id)?;
    let found = scatter.ids(&shard_map.shards(could_claim), &Filter::Ids(vec![id.to_owned()]))?;
    read_remote(scatter, (&found, &found.select_all()), |scope, record| {
        claims.push((scope.clone(), record.grains(rtype)));
        Ok(())
    })?;
    claims.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(claims)
}

/// Visits the selected records that are on other masters.
pub(super) fn read_remote(
    scatter: &ScatterGather,
    (snapshot, selection): (&Snapshot, &Selection),
    mut visit: impl FnMut(&Scope, Record<'_>) -> anyhow::Result<()>,
) -> QueryResult<()> {
    let runs = snapshot.runs(selection).filter(|run| run.is_remote());
    let runs: HashMap<_, _> = runs.map(|run| (run.chunk(), run)).collect();
    let mut shards = scatter.shard_map.shards(|_| true);
    shards.retain(|shard| runs.contains_key(&shard.chunk.hash));
    scatter.chunks(&shards, |scope, chunk| {
        let mut ids = runs[&chunk.name().hash].ids()?.into_iter().peekable();
        let mut picked = chunk.records().filter(|record| ids.next_if_eq(record.id).is_some());
        picked.try_for_each(|record| visit(scope, record)).map_err(QueryError::Other)
    })
}
