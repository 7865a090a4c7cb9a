//! Implements openraft's log and state machine traits for the store.

use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;

use brine_wire::codec;
use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, IOFlushed, RaftLogStorage, RaftStateMachine};
use openraft::type_config::alias::{
    EntryOf, LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf, VoteOf,
};
use openraft::{
    EntryPayload, LogState, RaftLogReader, RaftSnapshotBuilder, Snapshot, StoredMembership,
};
use redb::ReadableTable;
use serde_bytes::ByteBuf;

use super::Types;
use super::records::{Entry, LogId, SnapshotMeta, Vote};
use super::state_machine::StateMachine;
use super::store::{APPLIED, LOG, Store, put_meta};

const VOTE: &str = "vote";
const PURGED: &str = "purged";
const SNAPSHOT: &str = "snapshot";

/// An append request takes no more entries once it has this many bytes.
const MAX_APPEND_BYTES: usize = 1 << 20;

type LogEntry = EntryOf<Types>;
type Meta = SnapshotMetaOf<Types>;
pub(super) type RaftSnapshot = SnapshotOf<Types, Vec<u8>>;

impl Store {
    async fn entries(
        &self,
        range: impl RangeBounds<u64>,
        max_bytes: usize,
    ) -> io::Result<Vec<LogEntry>> {
        let range = (range.start_bound().cloned(), range.end_bound().cloned());
        self.run_blocking(move |store| {
            store.database().read(|transaction| {
                let (mut entries, mut bytes) = (Vec::new(), 0);
                for row in transaction.open_table(LOG)?.range(range)? {
                    let entry = row?.1;
                    entries.push(codec::decode::<Entry>(entry.value())?.try_into()?);
                    bytes += entry.value().len();
                    if bytes >= max_bytes {
                        break;
                    }
                }
                Ok(entries)
            })
        })
        .await
    }

    async fn write(
        &self,
        write: impl FnOnce(&redb::WriteTransaction) -> anyhow::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        self.run_blocking(|store| store.database().write(write)).await
    }

    async fn applied(&self) -> io::Result<Meta> {
        self.run_blocking(|store| {
            store.get_meta::<SnapshotMeta>(APPLIED)?.map_or(Ok(Meta::default()), Meta::try_from)
        })
        .await
    }

    fn snapshot(&self) -> anyhow::Result<Option<RaftSnapshot>> {
        let Some((meta, bytes)) = self.get_meta::<(SnapshotMeta, ByteBuf)>(SNAPSHOT)? else {
            return Ok(None);
        };
        Ok(Some(Snapshot { meta: meta.try_into()?, snapshot: bytes.into_vec() }))
    }
}

impl RaftLogReader<Types> for Store {
    async fn try_get_log_entries<Range: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: Range,
    ) -> io::Result<Vec<LogEntry>> {
        self.entries(range, usize::MAX).await
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<LogEntry>> {
        self.entries(start..end, MAX_APPEND_BYTES).await
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.run_blocking(|store| store.get_meta::<Vote>(VOTE)).await?.map(Into::into))
    }
}

impl RaftLogStorage<Types> for Store {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        self.run_blocking(|store| {
            let last: Option<Entry> = store.database().read(|transaction| {
                let table = transaction.open_table(LOG)?;
                Ok(table.last()?.map(|(_, entry)| codec::decode(entry.value())).transpose()?)
            })?;
            let purged = store.get_meta::<LogId>(PURGED)?.map(Into::into);
            let last_log_id = last.map(|entry| entry.log_id.into()).or(purged);
            Ok(LogState { last_purged_log_id: purged, last_log_id })
        })
        .await
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        let vote = Vote::from(*vote);
        self.write(move |transaction| put_meta(transaction, VOTE, &vote)).await
    }

    async fn append<Entries>(
        &mut self,
        entries: Entries,
        flushed: IOFlushed<Types>,
    ) -> io::Result<()>
    where
        Entries: IntoIterator<Item = LogEntry> + Send,
    {
        let rows = entries
            .into_iter()
            .map(|entry| (entry.log_id.index, codec::encode(&Entry::from(entry))));
        let rows: Vec<_> = rows.collect();
        self.write(move |transaction| {
            let mut log = transaction.open_table(LOG)?;
            rows.iter().try_for_each(|(index, entry)| Ok(log.insert(index, &**entry).map(drop)?))
        })
        .await?;
        flushed.io_completed(Ok(()));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        let first = last.map_or(0, |last| last.index + 1);
        self.write(move |transaction| {
            Ok(transaction.open_table(LOG)?.retain_in(first.., |_, _| false)?)
        })
        .await
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        self.write(move |transaction| {
            transaction.open_table(LOG)?.retain_in(..=last.index, |_, _| false)?;
            put_meta(transaction, PURGED, &LogId::from(last))
        })
        .await
    }
}

impl RaftStateMachine<Types> for Store {
    type SnapshotData = Vec<u8>;
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(
        &mut self,
    ) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        let applied = self.applied().await?;
        Ok((applied.last_log_id, applied.last_membership))
    }

    async fn apply<Entries>(&mut self, mut entries: Entries) -> io::Result<()>
    where
        Entries: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let (mut applied, mut commands, mut waiting) =
            (self.applied().await?, Vec::new(), Vec::new());
        while let Some((entry, responder)) = entries.try_next().await? {
            applied.last_log_id = Some(entry.log_id);
            waiting.push((matches!(entry.payload, EntryPayload::Normal(_)), responder));
            match entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Normal(command) => commands.push(command),
                EntryPayload::Membership(members) => {
                    applied.last_membership = StoredMembership::new(Some(entry.log_id), members);
                }
            }
        }
        let (last, applied) = (applied.last_log_id, SnapshotMeta::from(&applied));
        let commit =
            move |store: &Self| store.commit(commands, last, |it| put_meta(it, APPLIED, &applied));
        let mut key_records = self.run_blocking(commit).await?.into_iter();
        for (is_command, responder) in waiting {
            let key_records = if is_command { key_records.next() } else { None };
            if let Some(responder) = responder {
                responder.send(key_records.unwrap_or_default());
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        let applied = self.applied().await;
        SnapshotBuilder { store: self.clone(), applied, state: self.state.borrow().clone() }
    }

    async fn install_snapshot(&mut self, meta: &Meta, bytes: Vec<u8>) -> io::Result<()> {
        let (last, meta) = (meta.last_log_id, SnapshotMeta::from(meta));
        self.run_blocking(move |store| {
            store.install(codec::decode(&bytes)?, last, |transaction| {
                put_meta(transaction, APPLIED, &meta)?;
                put_meta(transaction, SNAPSHOT, &(&meta, ByteBuf::from(bytes)))
            })
        })
        .await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<RaftSnapshot>> {
        self.run_blocking(Self::snapshot).await
    }
}

/// A copy of the state machine at one log index, to build a snapshot from.
pub(super) struct SnapshotBuilder {
    store: Store,
    applied: io::Result<Meta>,
    state: StateMachine,
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = Vec<u8>;

    async fn build_snapshot(&mut self) -> io::Result<RaftSnapshot> {
        let meta = self.applied.as_ref().map_err(|why| io::Error::other(why.to_string()))?.clone();
        let state = std::mem::take(&mut self.state);
        let save = move |store: &Store| {
            let bytes = ByteBuf::from(codec::encode(&state));
            store.database().write(|transaction| {
                // A newer snapshot may have arrived from the leader meanwhile.
                if store
                    .snapshot()?
                    .is_some_and(|current| current.meta.last_log_id > meta.last_log_id)
                {
                    return Ok(());
                }
                put_meta(transaction, SNAPSHOT, &(SnapshotMeta::from(&meta), &bytes))
            })?;
            Ok(Snapshot { meta, snapshot: bytes.into_vec() })
        };
        self.store.run_blocking(save).await
    }
}

#[cfg(test)]
mod tests {
    use openraft::StorageError;
    use openraft::testing::log::{StoreBuilder, Suite};
    use tempfile::TempDir;

    use super::*;
    use crate::cluster::raft::NodeId;

    impl From<u64> for NodeId {
        fn from(number: u64) -> Self {
            Self(brine_wire::StoreId(u128::from(number).to_be_bytes()))
        }
    }

    struct TempDirBuilder;

    impl StoreBuilder<Types, Store, Store, TempDir> for TempDirBuilder {
        async fn build(&self) -> Result<(TempDir, Store, Store), StorageError<Types>> {
            let dir = tempfile::tempdir().unwrap();
            let (store, _) = Store::open(dir.path()).unwrap();
            Ok((dir, store.clone(), store))
        }
    }

    #[tokio::test]
    async fn the_store_passes_the_storage_suite_of_openraft() {
        Suite::test_all(TempDirBuilder).await.unwrap();
    }
}
