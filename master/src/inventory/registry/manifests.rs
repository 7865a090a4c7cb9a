//! Stores each scope's committed inventory, in the chunk store's database.

use std::collections::HashSet;

use anyhow::Result;
use brine_history::Update;
use brine_index::Inventory;
use brine_runtime::database::Database;
use brine_wire::minion::register::InventoryHead;
use brine_wire::peer::messages::ScopeHead;
use brine_wire::{ChunkHash, Manifest, ManifestHash, Scope, codec};
use redb::{ReadableTable, TableDefinition};
use serde::{Deserialize, Serialize};

use super::history;
use super::local_shards::ShardedState;

const MANIFESTS: TableDefinition<(&str, &str), &[u8]> = TableDefinition::new("manifests");

/// One version of a scope's inventory.
#[derive(Clone)]
pub(super) struct InventoryVersion {
    pub(super) head: ScopeHead,
    /// All of the inventory's chunks or, if it is sharded, those stored on this master.
    pub(super) chunks: Inventory,
    pub(super) sharded: Option<ShardedState>,
    pub(super) count: u64,
    /// Whether only the head remains, so that queries cannot read the inventory.
    pub(super) is_lost: bool,
}

impl InventoryVersion {
    pub(super) fn new(head: ScopeHead, chunks: Inventory) -> Self {
        let count = chunks.iter().map(|chunk| u64::from(chunk.name().records)).sum();
        Self { head, chunks, sharded: None, count, is_lost: false }
    }

    pub(super) fn sharded(head: ScopeHead, manifest: Manifest, chunks: Inventory) -> Self {
        let (count, sharded) = (manifest.count(), Some(ShardedState::new(manifest)));
        Self { head, chunks, sharded, count, is_lost: false }
    }

    /// Retains those chunks of the previous version that are also in this version's manifest.
    pub(super) fn inherit(&mut self, before: &Inventory) {
        let Some(sharded) = &self.sharded else { return };
        let local_hashes = self.local_hashes();
        let kept = before
            .iter()
            .filter(|it| sharded.lists(it.name()) && !local_hashes.contains(&it.name().hash));
        self.chunks = self.chunks.iter().chain(kept).cloned().collect();
    }

    pub(super) fn local_hashes(&self) -> HashSet<ChunkHash> {
        self.chunks.iter().map(|chunk| chunk.name().hash).collect()
    }

    /// A placeholder for an unreadable inventory, which stops an older version from replacing it.
    pub(super) fn lost(head: ScopeHead) -> Self {
        Self { is_lost: true, ..Self::new(head, Inventory::default()) }
    }

    /// Whether the inventory must be pulled again in full. Never true of a sharded one, which is
    /// repaired chunk by chunk.
    pub(super) fn is_damaged(&self) -> bool {
        self.is_lost || (self.sharded.is_none() && self.chunks.iter().any(|it| it.is_damaged()))
    }

    /// Whether the minion should resend any of the inventory.
    pub(super) fn needs_resend(&self) -> bool {
        self.is_damaged() || self.sharded.as_ref().is_some_and(ShardedState::has_losses)
    }

    pub(super) fn scope(&self) -> &Scope {
        &self.head.scope
    }

    pub(super) fn manifest(&self) -> Manifest {
        match &self.sharded {
            Some(sharded) => Manifest::clone(&sharded.manifest),
            None => Manifest(self.chunks.iter().map(|chunk| chunk.name()).collect()),
        }
    }

    /// The scope and its chunks, in the form that the index takes.
    pub(super) fn for_index(&self) -> (Scope, Inventory) {
        (self.scope().clone(), self.chunks.clone())
    }

    /// The head to report to the minion. A damaged inventory reports a zero hash, so that the
    /// minion registers a newer generation and is asked for the missing chunks.
    pub(super) fn for_minion(&self) -> InventoryHead {
        let version = self.head.version;
        InventoryHead {
            rtype: self.scope().rtype.clone(),
            generation: version.generation,
            manifest: if self.needs_resend() { ManifestHash([0; 32]) } else { version.manifest },
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct ManifestRow {
    pub(super) head: ScopeHead,
    pub(super) manifest: Manifest,
}

pub(super) fn load(database: &Database) -> Result<Vec<ManifestRow>> {
    database.write(|transaction| {
        let table = transaction.open_table(MANIFESTS)?;
        table.iter()?.map(|row| Ok(codec::decode(row?.1.value())?)).collect()
    })
}

/// Returns the chunks that any manifest lists.
pub(crate) fn listed_chunks(database: &Database) -> Result<HashSet<ChunkHash>> {
    let rows = load(database)?;
    Ok(rows.iter().flat_map(|row| row.manifest.0.iter().map(|chunk| chunk.hash)).collect())
}

/// Saves the inventories' manifests, and their history, in one durable transaction.
pub(super) fn save<'a>(
    database: &Database,
    inventories: impl Iterator<Item = &'a InventoryVersion>,
    entries: &Update,
) -> Result<()> {
    database.write(|transaction| {
        let mut table = transaction.open_table(MANIFESTS)?;
        for inventory in inventories {
            let row = ManifestRow { head: inventory.head.clone(), manifest: inventory.manifest() };
            table.insert(key(inventory.scope()), codec::encode(&row).as_slice())?;
        }
        history::store::write(transaction, entries)
    })
}

pub(super) fn delete(database: &Database, scopes: &[Scope]) -> Result<()> {
    database.write(|transaction| {
        let mut table = transaction.open_table(MANIFESTS)?;
        scopes.iter().try_for_each(|scope| Ok(table.remove(key(scope)).map(drop)?))
    })
}

fn key(scope: &Scope) -> (&str, &str) {
    (scope.minion.as_str(), scope.rtype.as_str())
}
