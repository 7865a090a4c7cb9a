//! The mine: what minions leave at a master for other minions to read.
//!
//! A minion keeps its own mine and always sends the whole of it, so a master holds one row for each
//! minion, and that minion is the row's only writer.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Generation, MinionId, codec};

/// The largest mine of one minion, in bytes once encoded.
const MINE_BYTES: usize = 4 << 20;

/// A page takes no more minions once it has this much, so that it fits in a message.
pub const PAGE_BYTES: usize = 2 << 20;

/// All of one minion's mine. It replaces what the master has under a lower generation.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct MineUpdate {
    pub generation: Generation,
    pub entries: BTreeMap<String, MineEntry>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MineEntry {
    /// The master passes it on unread.
    pub json: String,
    /// Who may read it, if not every minion.
    pub readers: Option<MineTarget>,
}

/// A target as it was written. The master parses it, since it has the nodegroups.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MineTarget {
    pub tgt: String,
    pub tgt_type: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum MineReply {
    Stored,
    /// The master has another mine under this generation. The minion must send its own above it.
    Superseded(Generation),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MineQuery {
    pub target: MineTarget,
    pub names: Vec<String>,
    /// Where the page begins. `None` asks for the first.
    pub from: Option<MinionId>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct MinePage {
    /// In order of id, each minion with the JSON of its entries by name.
    pub minions: Vec<(MinionId, BTreeMap<String, String>)>,
    /// Where the next page begins, if there is one.
    pub next: Option<MinionId>,
}

#[derive(Debug, Clone, Copy, thiserror::Error)]
#[error("the mine would have {0} bytes, and the limit for one minion is 4 MiB")]
pub struct MineTooLarge(usize);

impl MineUpdate {
    pub fn check_size(&self) -> Result<(), MineTooLarge> {
        match codec::encode(&self.entries).len() {
            ..=MINE_BYTES => Ok(()),
            bytes => Err(MineTooLarge(bytes)),
        }
    }
}
