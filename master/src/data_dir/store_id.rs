//! The random id that identifies a master's data directory.

use std::path::Path;

use anyhow::Result;
use brine_runtime::storage::Format;
use brine_wire::StoreId;

use super::STORE_ID;

/// Reads the id, or creates one for new data.
pub(crate) fn open(data: &Path) -> Result<StoreId> {
    if let Some(id) = read(data)? {
        return Ok(id);
    }
    let id = StoreId(brine_wire::random());
    Format::STORE_ID.save(&data.join(STORE_ID), &id)?;
    Ok(id)
}

pub(crate) fn read(data: &Path) -> Result<Option<StoreId>> {
    Format::STORE_ID.load(&data.join(STORE_ID))
}

/// Replaces the id with a new random one, if there is an id.
pub(crate) fn renew(data: &Path) -> Result<()> {
    match read(data)? {
        Some(_) => Format::STORE_ID.save(&data.join(STORE_ID), &StoreId(brine_wire::random())),
        None => Ok(()),
    }
}
