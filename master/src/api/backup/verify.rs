//! Verifies a backup: opens its key and databases as a starting master would, and reads its chunks.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use brine_index::chunks::ChunkStore;
use brine_runtime::storage::Format;
use brine_runtime::{database, key_file};
use brine_wire::{ChunkRef, Scope};
use serde::de::IgnoredAny;

use super::MASTER_KEY;
use crate::data_dir::{self, stamp};
use crate::inventory::registry;

/// Files that each hold a single record. Any of them may be absent.
const RECORD_FILES: [(&str, Format); 3] = [
    (data_dir::STORE_ID, Format::STORE_ID),
    ("cluster", Format::CLUSTER),
    ("reactor", Format::REACTOR),
];

/// Verifies the backup and marks it as a copy. Each database is marked too, in case it is restored
/// on its own.
pub(super) fn verify(copy: &Path) -> Result<()> {
    let data = copy.join("data");
    key_file::load_or_generate(&copy.join("pki").join(MASTER_KEY))?;
    for name in data_dir::databases().chain([data_dir::STORE_ID]) {
        ensure!(data.join(name).exists(), "{name} is missing");
    }
    for (name, format) in RECORD_FILES {
        format.load::<IgnoredAny>(&data.join(name))?;
    }
    let optional = [data_dir::AUDIT, data_dir::TOKENS].into_iter();
    for name in data_dir::databases().chain(optional.filter(|name| data.join(name).exists())) {
        database::verify_backup(&data.join(name)).with_context(|| format!("cannot read {name}"))?;
    }
    stamp::mark_as_copy(&data)
}

/// Returns the damaged chunks among those that manifests list. Other chunks may have been deleted
/// during the copy.
pub(super) fn damaged_chunks(copy: &Path) -> Result<Vec<(Scope, ChunkRef)>> {
    let (store, chunks) = ChunkStore::open(&copy.join("data/registry"))?;
    let listed = registry::listed_chunks(store.database())?;
    let damaged = chunks.iter().filter(|it| listed.contains(&it.name().hash) && it.body().is_err());
    Ok(Vec::from_iter(damaged.map(|chunk| (chunk.scope().clone(), chunk.name()))))
}
