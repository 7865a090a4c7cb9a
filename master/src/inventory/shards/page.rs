//! The owner's side of a sharded query: builds one page of the result. No state is kept between
//! pages.

use std::collections::HashMap;

use anyhow::Result;
use brine_index::{IndexError, QueryCost, Snapshot};
use brine_matchers::Target;
use brine_transport::Responder;
use brine_wire::peer::shards::{self, ReadShards, ShardPage, ShardRead};
use brine_wire::{ChunkHash, codec};

use super::Filter;
use crate::inventory::registry::Registry;

/// The size limit of a page. Only a page with a single chunk may exceed it.
const MAX_PAGE_BYTES: usize = 2 << 20;

/// Answers on a dedicated thread. The runtime's blocking threads may all be busy with this master's
/// own queries, which are waiting for the peer that asks.
pub(crate) fn serve(request: ReadShards, responder: Responder, registry: &Registry) {
    let snapshot = registry.snapshot();
    let answer = move || responder.finish::<ReadShards>(page(&snapshot, &request));
    if let Err(error) = std::thread::Builder::new().name("shards".into()).spawn(answer) {
        tracing::warn!("cannot start a thread for a peer's query: {error}");
    }
}

pub(super) fn page(snapshot: &Snapshot, request: &ReadShards) -> Result<ShardPage> {
    let mut missing: HashMap<_, _> = request.chunks.iter().copied().zip(0..).collect();
    let mut builder = PageBuilder::default();
    let requested = snapshot.filter_chunks(|chunk| {
        let asked = (!chunk.is_damaged()).then(|| missing.remove_entry(&chunk.name().hash));
        asked.flatten().inspect(|_| chunk.touch()).map(|it| builder.indexes.extend([it])).is_some()
    });
    builder.page.missing.extend(missing.into_values());
    let filled = match &request.want {
        ShardRead::Count(filter) => builder.select(&requested, &Filter::decode(filter)?, false),
        ShardRead::Ids(filter) => builder.select(&requested, &Filter::decode(filter)?, true),
        ShardRead::Keys(keys) => builder.keys(&requested, keys),
        ShardRead::Bodies => {
            builder.bodies(&requested);
            Ok(())
        }
    };
    match filled {
        Err(IndexError::Match(error)) => {
            Ok(ShardPage { refusal: Some(error.to_string()), ..ShardPage::default() })
        }
        filled => Ok(filled.map(|()| builder.page)?),
    }
}

#[derive(Default)]
struct PageBuilder {
    /// The index in the request of each chunk that is stored here.
    indexes: HashMap<ChunkHash, u32>,
    page: ShardPage,
    bytes: usize,
}

impl PageBuilder {
    /// Works one segment at a time, so that a page costs only as much as it returns.
    fn select(
        &mut self,
        requested: &Snapshot,
        target: &Target,
        with_ids: bool,
    ) -> Result<(), IndexError> {
        let mut cost = QueryCost::default();
        for segment in requested.split() {
            let selection = segment.select(target, &mut cost)?;
            let QueryCost { ranged, scanned, checked } = cost;
            self.page.cost = shards::QueryCost { ranged, scanned, checked };
            let counts: HashMap<_, _> =
                segment.runs(&selection).map(|run| (run.chunk(), run.count())).collect();
            let ids = if with_ids { segment.ids_by_chunk(&selection)? } else { HashMap::new() };
            for hash in segment.chunks().map(|chunk| chunk.name().hash) {
                let lines = ids.get(&hash).into_iter().flatten().flat_map(|id| [id.as_str(), "\n"]);
                let count = counts.get(&hash).copied().unwrap_or(0);
                if !self.add(hash, (count, String::from_iter(lines).into_bytes())) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    fn keys(&mut self, requested: &Snapshot, keys: &[String]) -> Result<(), IndexError> {
        let mut search = codec::encode(&requested.search_keys(keys, |_| true)?);
        for chunk in requested.chunks() {
            self.add(chunk.name().hash, (0, std::mem::take(&mut search)));
        }
        Ok(())
    }

    fn bodies(&mut self, requested: &Snapshot) {
        for chunk in requested.chunks() {
            let name = chunk.name();
            match chunk.body().map(|body| self.add(name.hash, (name.records, body))) {
                Ok(true) => {}
                Ok(false) => return,
                Err(_) => self.page.missing.push(self.indexes[&name.hash]),
            }
        }
    }

    /// Returns false if the page is full.
    fn add(&mut self, hash: ChunkHash, (count, bytes): (u32, Vec<u8>)) -> bool {
        self.bytes += bytes.len();
        let fits = self.bytes <= MAX_PAGE_BYTES || self.page.found.is_empty();
        if fits {
            self.page.found.push((self.indexes[&hash], count, bytes.into()));
        }
        fits
    }
}
