//! The mine on disk: one row for each minion, which is replaced whole.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use brine_common::stored::Format;
use brine_wire::mine::MineUpdate;
use brine_wire::{Epoch, MinionId, codec};
use redb::{ReadableTable, TableDefinition};
use serde::{Deserialize, Serialize};

use crate::database::Database;

const FORMAT: Format = Format { name: "mine", version: 1 };
const ROWS: TableDefinition<&str, &[u8]> = TableDefinition::new("rows");

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Row {
    /// The row is void once the minion has another.
    pub(super) epoch: Epoch,
    pub(super) mine: MineUpdate,
}

pub(super) struct Store(Database);

impl Store {
    pub(super) fn open(data: &Path) -> Result<Self> {
        Database::open(&data.join("mine.redb"), FORMAT, |transaction| {
            Ok(transaction.open_table(ROWS).map(drop)?)
        })
        .map(Self)
    }

    pub(super) fn get(&self, minion: &MinionId) -> Result<Option<Row>> {
        self.0.read(|transaction| {
            let table = transaction.open_table(ROWS)?;
            let row = table.get(minion.as_str())?;
            Ok(row.map(|row| codec::decode(row.value())).transpose()?)
        })
    }

    /// Returns once the rows are on disk.
    pub(super) fn put(&self, rows: &BTreeMap<MinionId, Row>) -> Result<()> {
        self.0.write(|transaction| {
            let mut table = transaction.open_table(ROWS)?;
            for (minion, row) in rows {
                table.insert(minion.as_str(), codec::encode(row).as_slice())?;
            }
            Ok(())
        })
    }
}
