//! A minion's query about a plan. The reply has counts, never another unit's name.

use serde::{Deserialize, Serialize};

use crate::BootstrapId;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PlanQuery {
    /// Optional if the minion is a unit of only one plan.
    pub name: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlanReply {
    /// The status, or why the master cannot give it.
    #[serde(rename = "standing")]
    pub status: Result<UnitStatus, String>,
    /// The master's cluster, if any, and its number of masters.
    pub cluster: Option<(BootstrapId, u32)>,
}

/// A plan as one of its units sees it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnitStatus {
    pub planned: u32,
    pub joined: u32,
    pub quorum: bool,
    pub is_leader: bool,
}
