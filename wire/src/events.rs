//! Events: how a stream travels from a minion's outbox to a master's log.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct EventBatch {}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct EventReply {}
