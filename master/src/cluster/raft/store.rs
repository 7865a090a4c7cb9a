//! Stores the Raft log and state machine in one file. A standalone master stores its plans here
//! too, without a log.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use brine_runtime::daemon::blocking;
use brine_runtime::database::Database;
use brine_runtime::storage::Format;
use brine_wire::codec;
use brine_wire::minion::reactions::ReactionKey;
use brine_wire::peer::cluster::Bootstrap;
use brine_wire::peer::messages::KeyRecord;
use openraft::type_config::alias::LogIdOf;
use redb::{ReadableTable, TableDefinition, WriteTransaction};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, watch};

use super::Types;
use super::claims::Claims;
use super::plans::PlanChange;
use super::records::SnapshotMeta;
use super::state_machine::{RaftCommand, StateMachine};

const FORMAT: Format = Format::RAFT;

pub(super) const LOG: TableDefinition<u64, &[u8]> = TableDefinition::new("log");
const KEYS: TableDefinition<&str, &[u8]> = TableDefinition::new("keys");
const CLAIMED: TableDefinition<[u8; 24], ()> = TableDefinition::new("claimed");
/// Single values, by name.
const META: TableDefinition<&str, &[u8]> = TableDefinition::new("notes");

const INCARNATION: &str = "lineage";
/// The last applied log id and membership, as a [`SnapshotMeta`].
pub(super) const APPLIED: &str = "applied";
/// Set when the log and vote belong to a store id that this master no longer has.
const DISCARDED: &str = "discarded";
const PLANS: &str = "plans";
const CLAIMS: &str = "claims";

#[derive(Clone)]
pub(super) struct Store {
    database: Arc<Database>,
    pub(super) state: watch::Sender<StateMachine>,
    plan_changes: mpsc::UnboundedSender<PlanChange>,
}

impl Store {
    pub(super) fn open(data: &Path) -> Result<(Self, mpsc::UnboundedReceiver<PlanChange>)> {
        let path = data.join("consensus.redb");
        let database = Database::open(&path, FORMAT, |transaction, _| create_tables(transaction))?;
        let (plan_changes, receiver) = mpsc::unbounded_channel();
        let store = Self { database: database.into(), state: Default::default(), plan_changes };
        store.load()?;
        Ok((store, receiver))
    }

    /// Makes the next [`init_from`](Self::init_from) reset the store. The plans are kept until
    /// then, for a recovery.
    pub(super) fn discard_log(&self) -> Result<()> {
        self.database.write(|transaction| put_meta(transaction, DISCARDED, &true))?;
        self.load()
    }

    /// Resets the store to the bootstrap record, unless it already holds a valid log of that
    /// incarnation.
    pub(super) fn init_from(&self, bootstrap: &Bootstrap) -> Result<()> {
        let incarnation = bootstrap.initial_members.incarnation;
        if self.get_meta(INCARNATION)? != Some(incarnation)
            || self.get_meta(DISCARDED)? == Some(true)
        {
            self.database.write(|transaction| {
                transaction.delete_table(LOG)?;
                transaction.delete_table(KEYS)?;
                transaction.delete_table(CLAIMED)?;
                transaction.delete_table(META)?;
                create_tables(transaction)?;
                transaction.open_table(META)?.insert(PLANS, bootstrap.plans.as_slice())?;
                put_meta(transaction, INCARNATION, &incarnation)
            })?;
        }
        self.load()
    }

    /// Applies the commands and persists the result, in one transaction with whatever `also`
    /// writes. Returns each command's key records. `applied` is the last log entry, if there is a
    /// log.
    pub(super) fn commit(
        &self,
        commands: Vec<RaftCommand>,
        applied: Option<LogIdOf<Types>>,
        also: impl FnOnce(&WriteTransaction) -> Result<()>,
    ) -> Result<Vec<Vec<KeyRecord>>> {
        let has_plans = commands.iter().any(|command| matches!(command, RaftCommand::Plan(_)));
        let has_claims = commands.iter().any(|command| matches!(command, RaftCommand::Claim(_)));
        let mut results = Vec::new();
        let written = self.database.write(|transaction| {
            self.state.send_modify(|state| {
                results.extend(commands.into_iter().map(|command| state.apply(command)));
                state.applied = applied;
            });
            let mut keys = transaction.open_table(KEYS)?;
            for (id, record) in results.iter().flat_map(|result| &result.changed_keys) {
                keys.insert(id.as_str(), &*codec::encode(record))?;
            }
            if has_plans {
                put_meta(transaction, PLANS, &self.state.borrow().plans)?;
            }
            if has_claims {
                let changed = results.iter().flat_map(|result| &result.changed_claims);
                put_claims(transaction, &self.state.borrow().claims, changed)?;
            }
            also(transaction)
        });
        // After a failed write, memory is ahead of the disk, so reload it.
        written.inspect_err(|_| drop(self.load()))?;
        let key_records = results.into_iter().map(|result| {
            result.changed_plan.map(|change| self.plan_changes.send(change));
            result.key_records
        });
        Ok(key_records.collect())
    }

    /// Replaces the state machine with one from a snapshot.
    pub(super) fn install(
        &self,
        mut state: StateMachine,
        applied: Option<LogIdOf<Types>>,
        also: impl FnOnce(&WriteTransaction) -> Result<()>,
    ) -> Result<()> {
        self.database.write(|transaction| {
            transaction.delete_table(KEYS)?;
            let mut keys = transaction.open_table(KEYS)?;
            for (id, record) in &state.keys {
                keys.insert(id.as_str(), &*codec::encode(record))?;
            }
            put_meta(transaction, PLANS, &state.plans)?;
            transaction.delete_table(CLAIMED)?;
            put_claims(transaction, &state.claims, state.claims.keys.iter())?;
            also(transaction)
        })?;
        (state.incarnation, state.applied) = (self.state.borrow().incarnation, applied);
        let before = self.state.send_replace(state);
        for change in self.state.borrow().plans.changes_since(&before.plans) {
            let _ = self.plan_changes.send(change);
        }
        Ok(())
    }

    pub(super) fn get_meta<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.database.read(|transaction| {
            let table = transaction.open_table(META)?;
            let row = table.get(name)?;
            Ok(row.map(|row| codec::decode(row.value())).transpose()?)
        })
    }

    pub(super) fn database(&self) -> &Database {
        &self.database
    }

    /// Runs disk work off the I/O threads, and converts errors to the type that openraft expects.
    pub(super) async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> std::io::Result<T> {
        let store = self.clone();
        let outcome = blocking(move || work(&store)).await;
        outcome.map_err(|error| std::io::Error::other(format!("{error:#}")))
    }

    fn load(&self) -> Result<()> {
        let keys = self.database.read(|transaction| {
            let table = transaction.open_table(KEYS)?;
            let rows = table.iter()?.map(|row| {
                let (id, record) = row?;
                Ok((id.value().parse()?, codec::decode(record.value())?))
            });
            rows.collect()
        })?;
        let claimed = self.database.read(|transaction| {
            let table = transaction.open_table(CLAIMED)?;
            table.iter()?.map(|row| Ok(ReactionKey(row?.0.value()))).collect()
        })?;
        let claims = Claims { keys: claimed, head: self.get_meta(CLAIMS)?.unwrap_or_default() };
        let plans = self.get_meta(PLANS)?.unwrap_or_default();
        let meta: Option<SnapshotMeta> = self.get_meta(APPLIED)?;
        let is_discarded = self.get_meta(DISCARDED)? == Some(true);
        let applied =
            meta.and_then(|meta| meta.last_log_id.map(Into::into)).filter(|_| !is_discarded);
        let incarnation = self.get_meta(INCARNATION)?;
        self.state.send_replace(StateMachine { keys, plans, claims, incarnation, applied });
        Ok(())
    }
}

pub(super) fn put_meta(
    transaction: &WriteTransaction,
    name: &str,
    value: &impl Serialize,
) -> Result<()> {
    transaction.open_table(META)?.insert(name, &*codec::encode(value))?;
    Ok(())
}

fn put_claims<'a>(
    transaction: &WriteTransaction,
    claims: &Claims,
    changed: impl Iterator<Item = &'a ReactionKey>,
) -> Result<()> {
    let mut table = transaction.open_table(CLAIMED)?;
    for key in changed {
        match claims.keys.contains(key) {
            true => table.insert(key.0, ())?,
            false => table.remove(key.0)?,
        };
    }
    put_meta(transaction, CLAIMS, &claims.head)
}

fn create_tables(transaction: &WriteTransaction) -> Result<()> {
    transaction.open_table(LOG)?;
    transaction.open_table(KEYS)?;
    transaction.open_table(CLAIMED)?;
    transaction.open_table(META)?;
    Ok(())
}
