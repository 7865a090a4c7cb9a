//! What readers of the history, and its replication, ask of the registry's thread.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use brine_history::{Cursor, Diff, Log, Step, TooEarly};
use brine_index::chunks::{ChunkStore, NewChunk, StoredChunk};
use brine_runtime::clock::Timestamp;
use brine_wire::peer::history::{Entry, EntryId, HistoryBatch, Position};
use brine_wire::{ChunkRef, Manifest, Scope, SealedChunk, limits};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::{PEER_GRACE, store};
use crate::inventory::registry::Registry;

/// The most entries that one call handles, and the number of their chunks at which it stops.
const MAX_ENTRIES: usize = 1024;
const MAX_CHUNKS: usize = limits::CHUNKS_PER_SCOPE / 4;

/// Selects the entries that a reader wants.
pub(crate) type Wants = Arc<dyn Fn(&Entry) -> bool + Send + Sync>;

/// Those of some chunks of one scope that this master has. They stay on disk while this exists.
pub(crate) struct LocalChunks {
    pub(crate) scope: Scope,
    stored: HashMap<ChunkRef, Arc<StoredChunk>>,
}

/// A step of the feed, with the chunks to compare.
pub(crate) struct Delta {
    pub(crate) step: Step,
    pub(crate) diff: Diff,
    pub(crate) local: LocalChunks,
}

impl LocalChunks {
    pub(in super::super) fn find(
        store: &ChunkStore,
        scope: &Scope,
        names: impl Iterator<Item = ChunkRef>,
    ) -> Self {
        let stored = names.filter_map(|name| Some((name, store.get(scope, name)?)));
        Self { scope: scope.clone(), stored: stored.collect() }
    }

    pub(crate) fn get(&self, name: ChunkRef) -> Option<&Arc<StoredChunk>> {
        self.stored.get(&name)
    }
}

impl Registry {
    /// The end of the history.
    pub(crate) fn history_end(&self) -> watch::Receiver<Position> {
        self.history_end.clone()
    }

    pub(crate) async fn with_history<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Log) -> T + Send + 'static,
    ) -> T {
        self.call(|writer| read(&writer.history.log)).await
    }

    /// Returns the next steps, and the cursor after them. A refusal is a
    /// [`CursorError`](brine_history::CursorError).
    pub(crate) async fn history_steps(
        &self,
        mut cursor: Cursor,
        wants: Wants,
        stops_at_gap: bool,
    ) -> Result<(Vec<Delta>, Cursor)> {
        self.call(move |writer| {
            let (log, mut deltas, mut chunks) = (&writer.history.log, Vec::new(), 0);
            let manifest = |id| store::manifest(writer.chunks.database(), id);
            log.check(&cursor)?;
            if stops_at_gap && let Some(step) = log.gap_ahead(&cursor, &*wants) {
                let local = LocalChunks::find(&writer.chunks, &step.entry.scope, [].into_iter());
                return Ok((vec![Delta { step, diff: Diff::default(), local }], cursor));
            }
            while deltas.len() < MAX_ENTRIES
                && chunks < MAX_CHUNKS
                && let Some(step) = log.next_step(&mut cursor, &*wants)
            {
                let mut diff = Diff::default();
                if !step.is_gap {
                    let before = step.before.map(manifest).transpose()?.unwrap_or_default();
                    chunks += before.0.len() + step.entry.chunks as usize;
                    diff = Diff::between(&before, &manifest(step.entry.id)?);
                }
                let local = LocalChunks::find(&writer.chunks, &step.entry.scope, diff.chunks());
                deltas.push(Delta { step, diff, local });
            }
            Ok((deltas, cursor))
        })
        .await
    }

    /// The inventories of the wanted scopes at `time`.
    pub(crate) async fn history_at(
        &self,
        time: u64,
        wants: Box<dyn Fn(&Scope) -> bool + Send>,
    ) -> Result<Result<Vec<(Manifest, LocalChunks)>>, TooEarly> {
        self.call(move |writer| {
            let versions = writer.history.log.at(time, &*wants)?.into_iter().map(|entry| {
                let manifest = store::manifest(writer.chunks.database(), entry.id)?;
                let names = manifest.0.iter().copied();
                let local = LocalChunks::find(&writer.chunks, &entry.scope, names);
                anyhow::Ok((manifest, local))
            });
            Ok(versions.collect())
        })
        .await
    }

    /// For a peer: the entries that `after` does not cover, as many as fit in a reply.
    pub(crate) async fn history_batch(&self, mut after: Position) -> Result<HistoryBatch> {
        self.call(move |writer| {
            let (log, mut entries, mut chunks) = (&writer.history.log, Vec::new(), 0);
            while let Some(entry) = log.first_after(&after) {
                chunks += entry.chunks as usize;
                if entries.len() == MAX_ENTRIES || (chunks > MAX_CHUNKS && !entries.is_empty()) {
                    break;
                }
                entries.push((entry.clone(), store::manifest(writer.chunks.database(), entry.id)?));
                after.advance(entry.id);
            }
            let more = log.first_after(&after).is_some();
            Ok(HistoryBatch { entries, extent: log.extent().clone(), more })
        })
        .await
    }

    /// While the result exists, this master writes no entries for inventories that it has copied,
    /// since a peer's are on their way.
    pub(crate) async fn start_copying_history(&self) -> Arc<()> {
        self.call(|writer| writer.history.copying.clone()).await
    }

    pub(crate) async fn merge_history(&self, batch: HistoryBatch) -> Result<()> {
        self.call(|writer| {
            let update = writer.history.log.merge(batch, Timestamp::now().0);
            let added = Vec::from_iter(update.added.iter().map(|(entry, _)| entry.clone()));
            writer.save_history(update)?;
            let due = Instant::now() + PEER_GRACE;
            for entry in added {
                if !writer.missing_chunks(&entry).is_ok_and(|it| it.is_some_and(|it| it.is_empty()))
                {
                    writer.history.incomplete.push_back(entry.id);
                }
                writer.history.unchecked.insert(entry.scope, due);
            }
            Ok(())
        })
        .await
    }

    /// Lists some entries with the chunks that this master should fetch for them. Successive calls
    /// go round all such entries. `None` once there are no entries to wait for.
    pub(crate) async fn missing_history(&self) -> Option<Vec<(Entry, Vec<ChunkRef>)>> {
        self.call(|writer| {
            let (mut found, mut chunks) = (Vec::new(), 0);
            for _ in 0..writer.history.incomplete.len() {
                let id = writer.history.incomplete.pop_front()?;
                let Some(entry) = writer.history.log.get(id).cloned() else { continue };
                chunks += entry.chunks as usize;
                match writer.missing_chunks(&entry) {
                    Ok(Some(missing)) if missing.is_empty() => {}
                    missing => {
                        writer.history.incomplete.push_back(id);
                        found.extend(missing.ok().flatten().map(|missing| (entry, missing)));
                    }
                }
                if chunks > MAX_CHUNKS {
                    break;
                }
            }
            (!writer.history.incomplete.is_empty()).then_some(found)
        })
        .await
    }

    /// Stores verified chunks, each for an entry that lists it.
    pub(crate) async fn store_history(&self, chunks: Vec<(EntryId, SealedChunk)>) -> Result<()> {
        self.call(move |writer| {
            let log = &writer.history.log;
            let wanted = chunks.iter().filter_map(|(id, SealedChunk { name, body })| {
                let entry = log.get(*id)?;
                Some((entry.version, NewChunk { scope: &entry.scope, name: *name, body }))
            });
            let (versions, new): (Vec<_>, Vec<_>) = wanted.unzip();
            for (stored, version) in writer.chunks.put(&new)?.iter().zip(versions) {
                writer.history.kept.keep(stored, version);
            }
            writer.history.trim_due = Some(0);
            Ok(())
        })
        .await
    }

    /// The reactor's place in the history. A restore forgets it.
    pub(crate) async fn reactor_record<T: DeserializeOwned + Send + 'static>(
        &self,
    ) -> Result<Option<T>> {
        self.call(|writer| store::record(writer.chunks.database(), store::REACTOR)).await
    }

    pub(crate) async fn set_reactor_record(
        &self,
        record: Option<impl Serialize + Send + 'static>,
    ) -> Result<()> {
        self.call(move |writer| {
            writer.chunks.database().write(|transaction| match &record {
                Some(record) => store::set_record(transaction, store::REACTOR, record),
                None => store::remove_record(transaction, store::REACTOR),
            })
        })
        .await
    }
}
