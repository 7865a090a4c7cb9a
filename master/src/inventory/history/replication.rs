//! Copies the history from the other members.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use brine_history::needs_rest;
use brine_transport::CallError;
use brine_wire::peer::history::{Entry, HistoryBatch, ReadHistory};
use brine_wire::{ChunkRef, SealedChunk};
use tokio::time::{sleep, timeout};

use super::History;
use crate::cluster::membership::{CatchingUp, Peer, Retry, SyncDigest};

/// The longest that a batch waits for the inventories that it names.
const INVENTORY_TIMEOUT: Duration = Duration::from_secs(10);

/// The bounds of the delay before missing chunks are looked for again.
const MIN_DELAY: Duration = Duration::from_millis(250);
const MAX_DELAY: Duration = Duration::from_secs(10);

/// Fetched chunks are stored together until they take this much.
const MAX_UNSTORED_BYTES: usize = 4 << 20;

impl History {
    /// Answers a peer.
    pub(crate) async fn serve(
        &self,
        ReadHistory { after, wait }: ReadHistory,
    ) -> Result<HistoryBatch> {
        if wait {
            let mut end = self.registry.history_end();
            end.wait_for(|end| !after.covers_all(end)).await.map(drop)?;
        }
        self.registry.history_batch(after).await
    }

    /// Copies a peer's entries, which include its copies of other members', until the link fails.
    pub(crate) async fn replicate_from(
        &self,
        peer: &Peer,
        sync_digest: &SyncDigest,
        mut catching_up: CatchingUp,
    ) -> Result<Infallible> {
        let mut copying = Some(self.registry.start_copying_history().await);
        let mut retry = Retry::default();
        loop {
            let copied = match self.read_from(peer, copying.is_none()).await {
                Ok(batch) => {
                    if copying.is_none() {
                        copying = Some(self.registry.start_copying_history().await);
                    }
                    self.merge(batch, sync_digest).await
                }
                Err(CallError::Unsupported) => break,
                Err(error @ CallError::Link(_)) => return Err(error.into()),
                Err(error) => Err(error.into()),
            };
            match copied {
                Ok(has_more) => {
                    retry.reset();
                    if !has_more {
                        copying = None;
                        catching_up.done();
                    }
                }
                Err(error) => retry.back_off("the history", peer, &error).await,
            }
        }
        drop((copying, catching_up));
        std::future::pending().await
    }

    /// Fetches the chunks of versions that this member skipped or now owns, forever.
    pub(crate) async fn fetch_missing(self) {
        let (mut end, mut delay) = (self.registry.history_end(), MIN_DELAY);
        loop {
            self.cluster.wait_for(|view| (!view.others().is_empty()).then_some(())).await;
            end.mark_unchanged();
            let Some(missing) = self.registry.missing_history().await else {
                delay = MIN_DELAY;
                let _ = timeout(MAX_DELAY, end.changed()).await;
                continue;
            };
            match self.fetch_listed(missing).await {
                Ok(true) => delay = MIN_DELAY,
                // A failed write is reported by the store.
                Ok(false) | Err(_) => {
                    sleep(delay).await;
                    delay = MAX_DELAY.min(delay * 2);
                }
            }
        }
    }

    async fn read_from(&self, peer: &Peer, wait: bool) -> Result<HistoryBatch, CallError> {
        let end = self.end();
        let mut batch = peer.sender.call(ReadHistory { after: end.clone(), wait }).await?;
        while needs_rest(&batch, &end) {
            let mut after = end.clone();
            batch.entries.iter().for_each(|(entry, _)| after.advance(entry.id));
            let next = peer.sender.call(ReadHistory { after, wait: false }).await?;
            batch.entries.extend(next.entries);
            (batch.extent, batch.more) = (next.extent, next.more);
        }
        Ok(batch)
    }

    /// Returns whether the peer has more. The inventories come first, so that a reader finds what
    /// the feed shows, and a peer that fails now leaves no entry whose chunks only it has.
    async fn merge(&self, batch: HistoryBatch, sync_digest: &SyncDigest) -> Result<bool> {
        let versions = batch.entries.iter().map(|(entry, _)| (entry.scope.clone(), entry.version));
        let (versions, has_more) = (Vec::from_iter(versions), batch.more);
        let _ = timeout(INVENTORY_TIMEOUT, sync_digest.wait_for_versions(&versions)).await;
        self.registry.merge_history(batch).await.map(|()| has_more)
    }

    /// Returns whether any chunk was found. Entries share chunks, so each is asked for once.
    async fn fetch_listed(&self, missing: Vec<(Entry, Vec<ChunkRef>)>) -> Result<bool> {
        let (mut asked, mut has_found) = (HashSet::new(), false);
        let (mut unstored, mut bytes) = (Vec::new(), 0);
        for (entry, names) in missing {
            for name in names {
                if !asked.insert(name) {
                    continue;
                }
                let Ok((_, body)) = self.fetch_chunk(&entry.scope, name).await else { continue };
                (bytes, has_found) = (bytes + body.len(), true);
                unstored.push((entry.id, SealedChunk { name, body }));
                if bytes >= MAX_UNSTORED_BYTES {
                    bytes = 0;
                    self.registry.store_history(std::mem::take(&mut unstored)).await?;
                }
            }
        }
        if !unstored.is_empty() {
            self.registry.store_history(unstored).await?;
        }
        Ok(has_found)
    }
}
