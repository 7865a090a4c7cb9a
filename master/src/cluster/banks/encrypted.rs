//! Opens a bank whose values are encrypted at rest, with a key stored elsewhere.
//!
//! Peers exchange decrypted rows and stamps as for any bank, so each master has its own key. The
//! file records its key's id. If that does not match, the file is discarded and the bank starts
//! empty.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result};
use brine_runtime::clock::Timestamp;
use brine_runtime::storage;
use brine_wire::peer::banks::{Row, RowBatch};
use brine_wire::types::seal::SealKey;
use redb::{ReadableTable, TableDefinition};

use super::pages::name;
use super::store::{ExpiryCutoff, Store};

const KEY_ID: TableDefinition<(), [u8; 32]> = TableDefinition::new("seal");

/// Roughly how many bytes are encrypted per commit.
const COPY_BATCH_BYTES: usize = 16 << 20;

pub(super) fn open(path: &Path, key: SealKey) -> Result<Store> {
    let store = Store::open(path.into()).or_else(|error| {
        tracing::warn!("{error:#}; it starts empty");
        storage::remove(path)?;
        Store::open(path.into())
    })?;
    let id = store.database.write(|transaction| {
        let id = transaction.open_table(KEY_ID)?.get(())?.map(|id| id.value());
        Ok(id)
    })?;
    if id == Some(key.id()) {
        return Ok(store.encrypted_with(key));
    }
    if id.is_some() {
        tracing::warn!("{} was encrypted with another key, so it starts empty", path.display());
    }
    let plaintext = id.is_none().then_some(store);
    replace(path, plaintext, &key).with_context(|| format!("cannot encrypt {}", path.display()))?;
    Ok(Store::open(path.into())?.encrypted_with(key))
}

/// Replaces the file with an encrypted one that holds the rows of `plaintext`. Encrypting in place
/// would leave the old values in free pages. A crash leaves either the old file or the new one.
fn replace(path: &Path, plaintext: Option<Store>, key: &SealKey) -> Result<()> {
    let temp_path = path.with_extension("sealed.draft");
    if temp_path.try_exists()? {
        fs::remove_file(&temp_path)?;
    }
    let encrypted = Store::open(temp_path.as_path().into())?.encrypted_with(key.clone());
    encrypted.database.write(|transaction| {
        transaction.open_table(KEY_ID)?.insert((), key.id())?;
        Ok(())
    })?;
    plaintext.map_or(Ok(()), |plaintext| copy(&plaintext, &encrypted))?;
    drop(encrypted);
    let mut old = File::options().write(true).open(path)?;
    fs::rename(&temp_path, path)?;
    storage::sync_dir(path.parent().unwrap_or(path))?;
    // Overwrite the old file, whose blocks would otherwise stay on disk. A failure here must not
    // prevent startup.
    let mut zeros = io::repeat(0).take(old.metadata()?.len());
    let _ = io::copy(&mut zeros, &mut old).and_then(|_| old.sync_all());
    Ok(())
}

fn copy(from: &Store, to: &Store) -> Result<()> {
    let keep_all = ExpiryCutoff { touched: Timestamp(0), now: Timestamp(0) };
    from.read(|snapshot| {
        let (mut row_batches, mut bytes) = (Vec::new(), 0);
        snapshot.heads(&[], |group, head| {
            let mut rows = Vec::new();
            snapshot.rows(group, &[], |key, stamp, value| {
                rows.push(Row { key: name(key), stamp, value: name(value) });
                bytes += value.len();
                Ok(true)
            })?;
            row_batches.push(RowBatch { group: name(group), head, rows });
            if bytes >= COPY_BATCH_BYTES {
                to.merge(&std::mem::take(&mut row_batches), keep_all)?;
                bytes = 0;
            }
            Ok(true)
        })?;
        to.merge(&row_batches, keep_all)?;
        to.set_covered(&snapshot.covered()?)
    })
}
