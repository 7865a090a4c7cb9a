//! The tokens' records on disk. The file is created by the first token, so a master without an API
//! has none.

use std::path::{Path, PathBuf};

use anyhow::Result;
use brine_runtime::database::Database;
use brine_runtime::storage::Format;
use brine_wire::codec;
use brine_wire::peer::tokens::{TokenHash, TokenRecord};
use redb::{ReadableTable, TableDefinition};

use crate::data_dir::TOKENS;

const RECORDS: TableDefinition<[u8; 32], &[u8]> = TableDefinition::new("records");

pub(super) struct Store {
    path: PathBuf,
    database: Option<Database>,
}

impl Store {
    pub(super) fn new(data: &Path) -> Self {
        Self { path: data.join(TOKENS), database: None }
    }

    pub(super) fn load(&mut self) -> Result<Vec<TokenRecord>> {
        if !self.path.exists() {
            return Ok(Vec::new());
        }
        self.database()?.read(|transaction| {
            let mut records = Vec::new();
            for row in transaction.open_table(RECORDS)?.iter()? {
                records.push(codec::decode(row?.1.value())?);
            }
            Ok(records)
        })
    }

    /// Stores each record, or removes it if it is `None`.
    pub(super) fn save(&mut self, changes: &[(TokenHash, Option<TokenRecord>)]) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        self.database()?.write(|transaction| {
            let mut table = transaction.open_table(RECORDS)?;
            for (hash, record) in changes {
                match record {
                    Some(record) => drop(table.insert(hash.0, codec::encode(record).as_slice())?),
                    None => drop(table.remove(hash.0)?),
                }
            }
            Ok(())
        })
    }

    fn database(&mut self) -> Result<&Database> {
        let database = match self.database.take() {
            Some(database) => database,
            None => Database::open(&self.path, Format::TOKENS, |transaction, _| {
                Ok(transaction.open_table(RECORDS).map(drop)?)
            })?,
        };
        Ok(self.database.insert(database))
    }
}

/// Carries the revocations in `data`, which a restore is about to replace, into the `restored`
/// data.
pub(crate) fn keep_revocations(data: &Path, restored: &Path) -> Result<()> {
    let mut store = Store::new(restored);
    let (backed_up, current) = (store.load()?, Store::new(data).load().unwrap_or_default());

    if current.is_empty()
        && backed_up.iter().any(|it| it.session_of.is_none() && it.grant.is_some())
    {
        tracing::warn!(
            "a token that was revoked after the backup is valid again, unless another member knows \
             better; see brine-run token.list"
        );
    }
    // A session may have been ended without a trace, and its user can sign in again.
    let sessions = backed_up.into_iter().filter(|it| it.session_of.is_some() && it.grant.is_some());
    let revoked = current.into_iter().filter(|record| record.grant.is_none());
    let changes = sessions.map(|it| (it.hash, None)).chain(revoked.map(|it| (it.hash, Some(it))));
    store.save(&Vec::from_iter(changes))
}
