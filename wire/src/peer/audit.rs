//! Messages that replicate the audit log. Each member reads every peer's log in the order in which
//! the entries arrived there, including that peer's copies of other members' entries.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// A reader's position in a peer's audit log.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct AuditCursor {
    pub seq: u64,
    /// The random id of the commit that wrote `seq`. If the log has another there, it was restored
    /// or wiped, and reading restarts from the beginning.
    pub commit: u64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct ReadAudit {
    pub after: Option<AuditCursor>,
    /// Long-poll at the end of the log.
    pub follow: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AuditBatch {
    /// As they are stored, so that a member keeps the fields that its release does not know.
    pub entries: Vec<ByteBuf>,
    pub until: Option<AuditCursor>,
    /// Further entries did not fit.
    pub more: bool,
}
