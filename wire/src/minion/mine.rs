//! Messages for the mine: data that minions publish on a master for other minions to read.
//!
//! A minion always sends its whole mine, so a master stores one row per minion, and that minion is
//! the row's only writer.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Generation, MinionId, codec};

/// The largest mine of one minion, in bytes once encoded.
const MINE_BYTES: usize = 4 << 20;

/// A page stops growing at this size, so that it fits in a message.
pub const PAGE_BYTES: usize = 2 << 20;

/// One minion's whole mine. It replaces any stored mine with a lower generation.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct MineUpdate {
    pub generation: Generation,
    pub entries: BTreeMap<String, MineEntry>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MineEntry {
    /// Opaque to the master.
    pub json: String,
    /// The minions that may read the entry. `None` means all.
    pub readers: Option<MineTarget>,
}

/// An unparsed target. The master parses it, since it has the nodegroups.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MineTarget {
    pub tgt: String,
    pub tgt_type: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum MineReply {
    Stored,
    /// The master has a different mine at this generation. The minion must resend with a higher
    /// one.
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
    /// Each minion's entries, as JSON by name, in order of minion id.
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
