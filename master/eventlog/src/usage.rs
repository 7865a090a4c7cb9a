//! Tracks each owner's events and their total size.
//!
//! An owner's events form a linked list, of which only the head is ever removed. Links are keyed by
//! `seq`, so a commit for a thousand owners still writes few pages.

use std::borrow::Cow;
use std::collections::HashMap;

use anyhow::Result;
use redb::{ReadableTable, Table, TableDefinition, WriteTransaction};
use serde::Deserialize;

/// For each owner that has events: their total size, and the first and last `seq`.
const USAGE: TableDefinition<&str, (u64, u64, u64)> = TableDefinition::new("usage");

/// Maps an event's `seq` to that of its owner's next event. Omitted if the two are consecutive.
const LINKS: TableDefinition<u64, u64> = TableDefinition::new("links");

/// The owner that an event is charged to: the minion that sent or caused it, the sender of a
/// webhook, or else its kind. The last two start with a newline, which no minion id contains.
///
/// The stored lists depend on this function, so changing it requires a new format version.
pub(super) fn owner<'a>(tag: &'a str, json: &str, sender: Option<&'a str>) -> Cow<'a, str> {
    #[derive(Default, Deserialize)]
    struct Fields {
        id: Option<String>,
        act: Option<String>,
        reaction_key: Option<String>,
    }
    #[derive(Default, Deserialize)]
    struct Hook {
        sender: String,
    }
    let fields = || serde_json::from_str::<Fields>(json).unwrap_or_default();
    let kind = |name: &str| Cow::Owned(format!("\n{name}"));
    let mut parts = tag.splitn(5, '/');
    let parts: [_; 5] = std::array::from_fn(|_| parts.next().unwrap_or_default());
    let minion = match (parts, sender) {
        (["salt", "job", _, "ret", minion] | ["brine", "job", _, "resources", minion], _) => {
            return minion.into();
        }
        (["salt", "job", ..], _) if fields().reaction_key.is_some() => return kind("reactions"),
        (["salt", "job", ..], _) => None,
        (["salt", "netapi", "hook", ..], _) => {
            let Hook { sender } = serde_json::from_str(json).unwrap_or_default();
            return kind(&format!("hook/{sender}"));
        }
        (_, Some(sender)) => return sender.into(),
        // An unauthenticated client can sign on under any number of ids.
        (["salt", "auth", ..], _) => {
            let Fields { id, act, .. } = fields();
            id.filter(|_| act.as_deref() == Some("accept"))
        }
        (["brine", "resource" | "minion", ..], _) => fields().id,
        _ => None,
    };
    minion.map_or_else(|| kind(&parts[..2].join("/")), Cow::Owned)
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct OwnerUsage {
    /// 0 for an owner without events.
    pub(super) bytes: u64,
    pub(super) first: u64,
    last: u64,
}

pub(super) struct Usage<'t> {
    table: Table<'t, &'static str, (u64, u64, u64)>,
    links: Table<'t, u64, u64>,
    /// Changes that are not yet written to `table`.
    changed: HashMap<String, OwnerUsage>,
}

impl<'t> Usage<'t> {
    pub(super) fn open(transaction: &'t WriteTransaction) -> Result<Self> {
        let (table, links) = (transaction.open_table(USAGE)?, transaction.open_table(LINKS)?);
        Ok(Self { table, links, changed: HashMap::new() })
    }

    /// Records a new event. `seq` must be greater than every earlier one.
    pub(super) fn add(&mut self, owner: &str, seq: u64, bytes: u64) -> Result<()> {
        let mut usage = self.get(owner)?;
        if usage.bytes == 0 {
            usage.first = seq;
        } else if usage.last + 1 != seq {
            self.links.insert(usage.last, seq)?;
        }
        self.set(owner, OwnerUsage { bytes: usage.bytes + bytes, last: seq, ..usage });
        Ok(())
    }

    /// Unlinks the owner's oldest event, whose size is `bytes`.
    pub(super) fn remove_first(&mut self, owner: &str, bytes: u64) -> Result<()> {
        let usage = self.get(owner)?;
        let first = self.links.remove(usage.first)?.map_or(usage.first + 1, |next| next.value());
        self.set(owner, OwnerUsage { bytes: usage.bytes.saturating_sub(bytes), first, ..usage });
        Ok(())
    }

    pub(super) fn get(&self, owner: &str) -> Result<OwnerUsage> {
        if let Some(usage) = self.changed.get(owner) {
            return Ok(*usage);
        }
        let (bytes, first, last) = self.table.get(owner)?.map_or((0, 0, 0), |row| row.value());
        Ok(OwnerUsage { bytes, first, last })
    }

    /// The (bytes, owner) of every owner that has events.
    pub(super) fn all(&mut self) -> Result<Vec<(u64, String)>> {
        self.save()?;
        let rows = self.table.iter()?;
        rows.map(|row| Ok(row.map(|(owner, usage)| (usage.value().0, owner.value().to_owned()))?))
            .collect()
    }

    pub(super) fn save(&mut self) -> Result<()> {
        for (owner, OwnerUsage { bytes, first, last }) in self.changed.drain() {
            match bytes {
                0 => self.table.remove(owner.as_str())?,
                _ => self.table.insert(owner.as_str(), (bytes, first, last))?,
            };
        }
        Ok(())
    }

    fn set(&mut self, owner: &str, usage: OwnerUsage) {
        match self.changed.get_mut(owner) {
            Some(known) => *known = usage,
            None => _ = self.changed.insert(owner.to_owned(), usage),
        }
    }
}
