//! The history's tables. They are in the registry's database, so that a version and its entry are
//! stored by one transaction.

use anyhow::{Context, Result};
use brine_history::Update;
use brine_runtime::database::Database;
use brine_wire::peer::history::{Entry, EntryId};
use brine_wire::{Manifest, codec};
use redb::{ReadableTable, TableDefinition, WriteTransaction};
use serde::Serialize;
use serde::de::DeserializeOwned;

const ENTRIES: TableDefinition<(u32, u64), &[u8]> = TableDefinition::new("history");
const MANIFESTS: TableDefinition<(u32, u64), &[u8]> = TableDefinition::new("history_manifests");
const RECORDS: TableDefinition<&str, &[u8]> = TableDefinition::new("history_records");

/// The names of the single records.
pub(super) const OWNER: &str = "owner";
pub(super) const EXTENT: &str = "extent";
pub(super) const REACTOR: &str = "reactor";

/// Creates the tables if they are missing.
pub(super) fn entries(transaction: &WriteTransaction) -> Result<Vec<Entry>> {
    transaction.open_table(MANIFESTS)?;
    transaction.open_table(RECORDS)?;
    let table = transaction.open_table(ENTRIES)?;
    table.iter()?.map(|row| Ok(codec::decode(row?.1.value())?)).collect()
}

pub(super) fn record<T: DeserializeOwned>(database: &Database, name: &str) -> Result<Option<T>> {
    database.read(|transaction| {
        let table = transaction.open_table(RECORDS)?;
        let row = table.get(name)?;
        Ok(row.map(|row| codec::decode(row.value())).transpose()?)
    })
}

pub(super) fn set_record(
    transaction: &WriteTransaction,
    name: &str,
    record: &impl Serialize,
) -> Result<()> {
    transaction.open_table(RECORDS)?.insert(name, codec::encode(record).as_slice())?;
    Ok(())
}

pub(super) fn remove_record(transaction: &WriteTransaction, name: &str) -> Result<()> {
    transaction.open_table(RECORDS)?.remove(name)?;
    Ok(())
}

pub(super) fn manifest(database: &Database, id: EntryId) -> Result<Manifest> {
    database.read(|transaction| {
        let table = transaction.open_table(MANIFESTS)?;
        let row = table.get(key(id))?;
        Ok(codec::decode(row.context("a manifest of the history is missing")?.value())?)
    })
}

pub(in super::super) fn write(transaction: &WriteTransaction, update: &Update) -> Result<()> {
    let (mut entries, mut manifests) =
        (transaction.open_table(ENTRIES)?, transaction.open_table(MANIFESTS)?);
    for (entry, manifest) in &update.added {
        manifests.insert(key(entry.id), codec::encode(manifest).as_slice())?;
    }
    for entry in update.added.iter().map(|(entry, _)| entry).chain(&update.rewritten) {
        entries.insert(key(entry.id), codec::encode(entry).as_slice())?;
    }
    for &id in &update.removed {
        entries.remove(key(id))?;
        manifests.remove(key(id))?;
    }
    set_record(transaction, EXTENT, &update.extent)
}

fn key(id: EntryId) -> (u32, u64) {
    (id.stream.0, id.tick)
}
