//! Assembles the snapshot that a statement reads, with the rows that `resource.list` would show.
//!
//! Chunks that are in this master's index are read there. Those of other masters, or of the past,
//! are copied to temporary segments, and only for the tables that the statement names.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use anyhow::Result;
use brine_index::{ScratchBuilder, Snapshot};
use brine_matchers::{Target, Term, Test};
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::blocking;
use brine_sql::{Error, Tables};
use brine_wire::types::packed;
use brine_wire::value::Map;
use brine_wire::{ChunkHash, ChunkRef, MinionId, Record, ResourceType, Scope};

use super::Budget;
use crate::inventory::history::{History, Version};
use crate::inventory::shards::{QueryError, QueryResult, ScatterGather};
use crate::query::fleet::warnings::conflict_names;
use crate::query::fleet::{Resolver, abbreviated_list};
use crate::query::targeting::{self, ResolveContext};

pub(super) struct TableSource {
    is_wanted: Arc<dyn Fn(&str) -> bool + Send + Sync>,
    /// The inventories to read instead of the current ones.
    past: Option<Vec<Version>>,
    /// Whether a connected collector takes precedence over one that is declared earlier.
    pub(super) prefers_connected: bool,
    resolver: Resolver,
}

impl TableSource {
    pub(super) fn new(
        is_wanted: impl Fn(&str) -> bool + Send + Sync + 'static,
        resolver: &Resolver,
    ) -> Self {
        let (is_wanted, resolver) = (Arc::new(is_wanted), resolver.clone());
        Self { is_wanted, past: None, prefers_connected: true, resolver }
    }

    pub(super) async fn for_statement(statement: &str, resolver: &Resolver) -> Result<Self> {
        let statement = statement.to_owned();
        let mentions = blocking(move || brine_sql::mentions(&statement)).await;
        let mentions = mentions.map_err(|error| resolver.sql.describe(error))?;
        resolver.hosts().await?;
        Ok(Self::new(move |table| mentions.table(table), resolver))
    }

    pub(super) async fn go_back(&mut self, history: &History, time: Timestamp) -> Result<()> {
        let (is_wanted, reach) = (self.is_wanted.clone(), self.resolver.hosts().await?);
        let versions = history.at(time, move |scope: &Scope| {
            is_wanted(scope.rtype.as_str()) && reach.may_have_any_of(scope)
        });
        self.past = Some(versions.await?);
        Ok(())
    }

    pub(super) fn wants(&self, table: &str) -> bool {
        (self.is_wanted)(table)
    }

    /// Returns the tables, and warnings about what they lack. Blocks on the disk and on peers.
    pub(super) fn read(&self, budget: &Budget) -> Result<(Tables, Vec<String>), Error> {
        self.try_read(budget).map_err(|error| {
            match (budget.check(), self.resolver.conceal(error)) {
                (Err(stopped), _) => stopped,
                (_, QueryError::Index(error)) => Error::Index(error),
                (_, error) => Error::Other(error.into()),
            }
        })
    }

    fn try_read(&self, budget: &Budget) -> QueryResult<(Tables, Vec<String>)> {
        let resolver = &self.resolver;
        let mut types = resolver.sync_digest.types();
        types.insert(ResourceType::minion());
        types.extend(self.past.iter().flatten().map(|version| version.scope.rtype.clone()));
        let wanted = BTreeSet::from_iter(types.iter().filter(|it| self.wants(it.as_str())));
        let (snapshot, accepted) = match &self.past {
            Some(versions) => (self.read_past(versions, budget)?.into(), Arc::default()),
            None => {
                let sharded = resolver
                    .read_shards(|inventories| self.read_sharded(inventories, &wanted, budget))?;
                (
                    sharded.map_or_else(|| resolver.registry.snapshot(), Arc::new),
                    resolver.accepted()?,
                )
            }
        };
        let snapshot = resolver.restrict(snapshot)?;
        let term = |&rtype: &&ResourceType| {
            Target::Term(Term { text: String::new(), test: Test::Type(rtype.clone(), None) })
        };
        let context = ResolveContext {
            accepted: &accepted,
            collector_status: &self.resolver.collector_status(self.prefers_connected),
            per_host: None,
        };
        let target = Target::Or(wanted.iter().map(term).collect());
        let resolved = targeting::resolve(snapshot.clone(), context, &target)?;
        let (mut tables, mut hidden) = (Tables::new(snapshot), resolved.duplicates().clone());
        let mut warnings = Vec::new();
        let conflicts = conflict_names(&resolved)?;
        if !conflicts.is_empty() {
            let why = "claimed by several minions, so only the first minion's row is used";
            warnings.push(format!("{why}: {conflicts}"));
        }
        let without_grains = resolved.without_grains();
        if !without_grains.is_empty() {
            let minions = abbreviated_list(without_grains.iter().map(MinionId::to_string));
            warnings
                .push(format!("these minions' grains are not yet known, so are NULL: {minions}"));
            let empty = self.empty_records(without_grains).map_err(QueryError::Other)?;
            let joined =
                Snapshot::concat((&tables.snapshot, hidden), (&empty, empty.select_none()));
            (tables.snapshot, hidden) = (joined.0.into(), joined.1);
        }
        tables.hidden = Some(hidden).filter(|hidden| !hidden.is_empty());
        // A type of which the user sees rows has its table anyway.
        if let Some(reach) = resolver.limit()? {
            types.retain(|rtype| reach.names_type(rtype));
        }
        tables.types = types.into_iter().filter(|rtype| !rtype.is_minion()).collect();
        Ok((tables, warnings))
    }

    fn read_sharded(
        &self,
        (scatter, snapshot): (&ScatterGather, &Snapshot),
        wanted: &BTreeSet<&ResourceType>,
        budget: &Budget,
    ) -> QueryResult<Snapshot> {
        let shard_map = &scatter.shard_map;
        let unsharded = snapshot.filter_scopes(|scope| !shard_map.covers(scope));
        // Joining snapshots forgets which scopes are lost, so fail for them here.
        for rtype in wanted {
            unsharded.of_type(rtype)?;
        }
        let mut shards = shard_map.shards(|scope| wanted.contains(&scope.rtype));
        let mut missing = HashSet::from_iter(shards.iter().map(|shard| shard.chunk));
        let indexed = take_indexed(snapshot, &mut missing);
        shards.retain(|shard| missing.contains(&shard.chunk));
        let mut fetched = ScratchBuilder::new(self.resolver.registry.scratch());
        scatter.chunks(&shards, |scope, chunk| {
            check(budget)?;
            fetched.add(scope, chunk.name().hash, chunk.records()).map_err(QueryError::Other)
        })?;
        let fetched = fetched.finish().map_err(QueryError::Other)?;
        Ok(join(&join(&unsharded, &indexed), &fetched))
    }

    fn read_past(&self, versions: &[Version], budget: &Budget) -> QueryResult<Snapshot> {
        let registry = &self.resolver.registry;
        let listed = versions.iter().flat_map(|version| version.manifest.0.iter().copied());
        let mut missing = HashSet::from_iter(listed);
        let indexed = take_indexed(&registry.snapshot(), &mut missing);
        let mut copied = ScratchBuilder::new(registry.scratch());
        for version in versions {
            for &name in version.manifest.0.iter().filter(|name| missing.contains(*name)) {
                check(budget)?;
                let chunk = version.read(name).map_err(QueryError::Other)?;
                copied
                    .add(&version.scope, name.hash, chunk.records())
                    .map_err(QueryError::Other)?;
            }
        }
        Ok(join(&indexed, &copied.finish().map_err(QueryError::Other)?))
    }

    fn empty_records(&self, minions: BTreeSet<MinionId>) -> Result<Snapshot> {
        let mut builder = ScratchBuilder::new(self.resolver.registry.scratch());
        let packed = &packed::pack(&Map::new());
        for minion in minions {
            let scope = Scope { minion, rtype: ResourceType::minion() };
            let record = Record { id: scope.minion.as_str(), packed };
            builder.add(&scope, ChunkHash([0; 32]), std::iter::once(record))?;
        }
        builder.finish()
    }
}

fn check(budget: &Budget) -> QueryResult<()> {
    budget.check().map(drop).map_err(|why| QueryError::Other(anyhow::anyhow!("{why}")))
}

/// Returns the part of `snapshot` that has some of the `missing` chunks, and removes those.
fn take_indexed(snapshot: &Snapshot, missing: &mut HashSet<ChunkRef>) -> Snapshot {
    snapshot.filter_chunks(|chunk| !chunk.is_damaged() && missing.remove(&chunk.name()))
}

fn join(first: &Snapshot, second: &Snapshot) -> Snapshot {
    Snapshot::concat((first, first.select_none()), (second, second.select_none())).0
}
