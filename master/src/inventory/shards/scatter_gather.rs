//! The coordinator's side of a sharded query: gets exactly one answer for each chunk, or fails.
//!
//! A chunk's owners are asked first and then the other members, because the master that received
//! the registration, or a previous owner, keeps the chunk until the owners have it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use brine_index::{KeySearch, QueryCost, RemoteIdsBuilder, Snapshot};
use brine_transport::CallError;
use brine_wire::peer::shards::{ReadShards, ShardPage, ShardRead};
use brine_wire::{Chunk, Scope, codec};
use serde_bytes::ByteBuf;
use tokio::runtime::Handle;

use super::error::{ChunksUnavailable, QueryError, QueryResult};
use super::{Filter, page};
use crate::cluster::membership::Cluster;
use crate::inventory::placement::{Placement, Shard, ShardMap};
use crate::inventory::registry::Registry;

/// How long a query is retried while the failure may be transient: this master or a reachable owner
/// is behind, or links are still coming up.
const RETRY_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_DELAY: Duration = Duration::from_millis(50);

/// The most chunks in one request.
const MAX_CHUNKS_PER_REQUEST: usize = 100_000;

/// Reads the chunks of a snapshot of the sharded inventories. Its methods block on peers, so call
/// them off the I/O threads.
#[derive(Clone)]
pub(crate) struct ScatterGather {
    pub(crate) shard_map: Arc<ShardMap>,
    registry: Registry,
    cluster: Cluster,
    runtime: Handle,
    limit: Option<Arc<dyn ShardLimit>>,
}

/// Hides some records from a [`ScatterGather`].
pub(crate) trait ShardLimit: Send + Sync {
    /// Leaves out the chunks that are wholly hidden, and groups the others by the filter that selects
    /// what is shown of them. Those that are wholly shown have none.
    fn split<'a>(&self, shards: &[Shard<'a>]) -> Vec<(Vec<Shard<'a>>, Option<Filter>)>;

    fn is_whole(&self, scope: &Scope) -> bool;
}

/// Runs `query` with a [`ScatterGather`] and an index snapshot taken after it. Returns `None` if no
/// inventory is sharded, in which case a snapshot taken afterwards has everything.
pub(crate) fn read<T>(
    registry: &Registry,
    cluster: &Cluster,
    query: impl Fn((&ScatterGather, &Snapshot)) -> QueryResult<T>,
) -> QueryResult<Option<T>> {
    let began = Instant::now();
    loop {
        let (is_serving, has_dialled) =
            cluster.with_view(|view| (view.is_serving(), view.has_dialled_all()));
        let reader = ScatterGather::new(registry, cluster);
        if reader.shard_map.is_unused() {
            return Ok(None);
        }
        let (error, is_transient) = match is_serving.then(|| query((&reader, &registry.snapshot())))
        {
            Some(Ok(answer)) => return Ok(Some(answer)),
            Some(Err(error)) => {
                let is_transient = matches!(&error, QueryError::Unavailable(it) if !it.has_no_reachable_owner || !has_dialled);
                (error, is_transient)
            }
            None => (
                QueryError::Other(anyhow!(
                    "this master does not know the whole inventory; see cluster.members"
                )),
                true,
            ),
        };
        if !is_transient || began.elapsed() > RETRY_TIMEOUT {
            return Err(error);
        }
        std::thread::sleep(RETRY_DELAY);
    }
}

impl ScatterGather {
    pub(super) fn new(registry: &Registry, cluster: &Cluster) -> Self {
        let (registry, cluster) = (registry.clone(), cluster.clone());
        let (shard_map, runtime) = (registry.shard_map(), Handle::current());
        Self { shard_map, registry, cluster, runtime, limit: None }
    }

    pub(crate) fn limited_by(&self, limit: Arc<dyn ShardLimit>) -> Self {
        Self { limit: Some(limit), ..self.clone() }
    }

    /// Whether none of the scope's records is hidden.
    pub(crate) fn shows_all_of(&self, scope: &Scope) -> bool {
        self.limit.as_ref().is_none_or(|limit| limit.is_whole(scope))
    }

    /// Returns the ids of the records that match the filter.
    pub(crate) fn ids(&self, shards: &[Shard<'_>], filter: &Filter) -> QueryResult<Snapshot> {
        let mut builder = RemoteIdsBuilder::new(self.registry.scratch());
        self.gather_matching(shards, filter, ShardRead::Ids, |shard, _, ids| {
            let ids = str::from_utf8(ids).map_err(QueryError::other)?;
            builder.add(shard.scope, shard.chunk.hash, ids).map_err(QueryError::Other)
        })?;
        builder.finish().map_err(QueryError::Other)
    }

    /// Calls `on_count` with the number of matching records in each chunk.
    pub(crate) fn count(
        &self,
        shards: &[Shard<'_>],
        filter: &Filter,
        mut on_count: impl FnMut(&Scope, u64),
    ) -> QueryResult<QueryCost> {
        self.gather_matching(shards, filter, ShardRead::Count, |shard, count, _| {
            on_count(shard.scope, count.into());
            Ok(())
        })
    }

    /// Like [`Snapshot::search_keys`], across the shards of which nothing is hidden.
    pub(crate) fn search_keys(
        &self,
        shards: &[Shard<'_>],
        keys: &[String],
    ) -> QueryResult<KeySearch> {
        let mut search = KeySearch::default();
        let whole = Vec::from_iter(shards.iter().copied().filter(|it| self.shows_all_of(it.scope)));
        self.gather(&whole, ShardRead::Keys(keys.to_vec()), |_, _, found| {
            if !found.is_empty() {
                search.merge(codec::decode(found).map_err(QueryError::other)?, keys);
            }
            Ok(())
        })?;
        Ok(search)
    }

    /// Fetches and visits whole chunks, in no particular order. Some of their records may be
    /// hidden, and the caller must leave those out.
    pub(crate) fn chunks(
        &self,
        shards: &[Shard<'_>],
        mut visit: impl FnMut(&Scope, &Chunk) -> QueryResult<()>,
    ) -> QueryResult<()> {
        let open = |Shard { scope, chunk }: Shard<'_>, _, body: &[u8]| {
            visit(scope, &Chunk::open(scope, chunk, body).map_err(QueryError::other)?)
        };
        let shown = Vec::from_iter(self.split(shards).into_iter().flat_map(|(shards, _)| shards));
        self.gather(&shown, ShardRead::Bodies, open).map(drop)
    }

    fn split<'a>(&self, shards: &[Shard<'a>]) -> Vec<(Vec<Shard<'a>>, Option<Filter>)> {
        match &self.limit {
            Some(limit) => limit.split(shards),
            None => vec![(shards.to_vec(), None)],
        }
    }

    /// Asks about the records that match the filter and are not hidden.
    fn gather_matching(
        &self,
        shards: &[Shard<'_>],
        filter: &Filter,
        want: fn(ByteBuf) -> ShardRead,
        mut take: impl FnMut(Shard<'_>, u32, &[u8]) -> QueryResult<()>,
    ) -> QueryResult<QueryCost> {
        let mut total = QueryCost::default();
        for (shards, shown) in self.split(shards) {
            let encoded = match shown {
                Some(shown) => Filter::And(vec![shown, filter.clone()]).encode(),
                None => filter.encode(),
            };
            let cost = self.gather(&shards, want(encoded), &mut take)?;
            total.ranged |= cost.ranged;
            total.scanned += cost.scanned;
            total.checked += cost.checked;
        }
        Ok(total)
    }

    /// Each round takes one page from each member. A request lists all the outstanding chunks,
    /// which keeps them on their owner even if the inventory is replaced meanwhile.
    fn gather(
        &self,
        shards: &[Shard<'_>],
        want: ShardRead,
        mut take: impl FnMut(Shard<'_>, u32, &[u8]) -> QueryResult<()>,
    ) -> QueryResult<QueryCost> {
        let placement = &self.shard_map.placement;
        let mut queues = RequestQueues::new(placement.members().len());
        for &shard in shards {
            queues.assign(ShardRequest {
                shard,
                candidates: placement.query_order(shard).into_iter(),
            });
        }
        let (mut cost, mut failures) = (QueryCost::default(), vec![None; queues.queues.len()]);
        while queues.failed.is_empty() && queues.queues.iter().any(|queue| !queue.is_empty()) {
            for (member, page) in self.scatter(&queues.requests(&want)) {
                match page {
                    Ok(ShardPage { refusal: Some(why), .. }) => {
                        return Err(QueryError::Other(anyhow!(why)));
                    }
                    Ok(page) => {
                        cost.ranged |= page.cost.ranged;
                        cost.scanned += page.cost.scanned;
                        cost.checked += page.cost.checked;
                        queues.handle_page(member, page, &mut take)?;
                    }
                    Err(why) => {
                        failures[member] = Some(why);
                        queues.skip_member(member);
                    }
                }
            }
        }
        match queues.failed[..] {
            [] => Ok(cost),
            _ => Err(QueryError::Unavailable(
                self.unavailable_error(&queues.failed, &failures).into(),
            )),
        }
    }

    /// Sends the requests to peers first, so that they work while this master runs its own.
    fn scatter(
        &self,
        requests: &[(usize, ReadShards)],
    ) -> Vec<(usize, Result<ShardPage, Failure>)> {
        let placement = &self.shard_map.placement;
        let (local, others): (Vec<_>, Vec<_>) =
            requests.iter().partition(|(member, _)| *member == Placement::LOCAL_INDEX);
        let sent = others.into_iter().map(|(member, request)| {
            let peer = self.cluster.peer(placement.members()[*member].1);
            let start = peer.map(|peer| self.runtime.block_on(peer.sender.start(request.clone())));
            (*member, start)
        });
        let sent: Vec<_> = sent.collect();
        let local = local.into_iter().map(|(member, request)| {
            let page = page::page(&self.registry.snapshot(), request);
            (*member, page.map_err(|error| Failure::Failed(format!("{error:#}"))))
        });
        let others = sent.into_iter().map(|(member, start)| {
            let page = start.map(|start| start.and_then(|reply| self.runtime.block_on(reply)));
            let page = match page {
                None | Some(Err(CallError::Link(_))) => Err(Failure::Unreachable),
                Some(page) => page.map_err(|error| Failure::Failed(error.to_string())),
            };
            (member, page)
        });
        local.chain(others).collect()
    }

    fn unavailable_error(
        &self,
        failed: &[Shard<'_>],
        failures: &[Option<Failure>],
    ) -> ChunksUnavailable {
        let placement = &self.shard_map.placement;
        let name = |member: usize| &placement.members()[member].0;
        let is_unreachable =
            |member: &usize| matches!(failures[*member], Some(Failure::Unreachable));
        let owners = Vec::from_iter(failed.iter().map(|&shard| placement.owners(shard)));
        let member_error =
            failures.iter().enumerate().find_map(|(member, failure)| match failure {
                Some(Failure::Failed(why)) => Some(format!("{} failed: {why}", name(member))),
                _ => None,
            });
        ChunksUnavailable {
            scope: failed[0].scope.clone(),
            chunks: failed.iter().map(|shard| shard.chunk.hash).collect(),
            unreachable: owners
                .iter()
                .flatten()
                .copied()
                .filter(is_unreachable)
                .map(name)
                .cloned()
                .collect(),
            has_no_reachable_owner: owners.iter().any(|owners| owners.iter().all(is_unreachable)),
            member_error,
        }
    }
}

#[derive(Clone)]
enum Failure {
    Unreachable,
    Failed(String),
}

struct ShardRequest<'a> {
    shard: Shard<'a>,
    /// The members not yet tried.
    candidates: std::vec::IntoIter<usize>,
}

/// Per-member queues of chunks to request. Each chunk is in exactly one queue until it is answered
/// or has failed.
struct RequestQueues<'a> {
    queues: Vec<Vec<ShardRequest<'a>>>,
    /// For each queue, how many of its chunks are in the request in flight.
    asked: Vec<usize>,
    is_skipped: Vec<bool>,
    failed: Vec<Shard<'a>>,
}

impl<'a> RequestQueues<'a> {
    fn new(members: usize) -> Self {
        let queues = std::iter::repeat_with(Vec::new).take(members).collect();
        let (asked, is_skipped) = (vec![0; members], vec![false; members]);
        Self { queues, asked, is_skipped, failed: Vec::new() }
    }

    fn assign(&mut self, mut entry: ShardRequest<'a>) {
        match entry.candidates.find(|&next| !self.is_skipped[next]) {
            Some(member) => self.queues[member].push(entry),
            None => self.failed.push(entry.shard),
        }
    }

    fn requests(&mut self, want: &ShardRead) -> Vec<(usize, ReadShards)> {
        self.asked =
            self.queues.iter().map(|queue| queue.len().min(MAX_CHUNKS_PER_REQUEST)).collect();
        let busy = self.queues.iter().enumerate().filter(|(_, queue)| !queue.is_empty());
        let requests = busy.map(|(member, queue)| {
            let chunks = queue
                .iter()
                .take(MAX_CHUNKS_PER_REQUEST)
                .map(|entry| entry.shard.chunk.hash)
                .collect();
            (member, ReadShards { chunks, want: want.clone() })
        });
        requests.collect()
    }

    fn handle_page(
        &mut self,
        member: usize,
        page: ShardPage,
        take: &mut impl FnMut(Shard<'_>, u32, &[u8]) -> QueryResult<()>,
    ) -> QueryResult<()> {
        let bad_reply =
            || QueryError::Other(anyhow!("a master's reply does not match the request"));
        if page.found.is_empty() && page.missing.is_empty() {
            return Err(bad_reply());
        }
        let mut asked = Vec::from_iter(self.queues[member].drain(..self.asked[member]).map(Some));
        let mut entry =
            |index: u32| asked.get_mut(index as usize).and_then(Option::take).ok_or_else(bad_reply);
        for (index, count, bytes) in page.found {
            take(entry(index)?.shard, count, &bytes)?;
        }
        for index in page.missing {
            self.assign(entry(index)?);
        }
        self.queues[member].extend(asked.into_iter().flatten());
        Ok(())
    }

    fn skip_member(&mut self, member: usize) {
        self.is_skipped[member] = true;
        for entry in std::mem::take(&mut self.queues[member]) {
            self.assign(entry);
        }
    }
}
