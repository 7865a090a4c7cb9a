//! What a minion can ask about a plan. It gets counts, and never another unit's name.

use serde::{Deserialize, Serialize};

use crate::cluster::FoundingId;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PlanQuery {
    /// It may be left out by a unit of only one plan.
    pub name: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlanReply {
    /// Or why the master has no answer.
    pub standing: Result<UnitStanding, String>,
    /// The master's cluster, if it has one, and how many masters it has.
    pub cluster: Option<(FoundingId, u32)>,
}

/// A plan as one of its units sees it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnitStanding {
    pub planned: u32,
    pub joined: u32,
    pub quorum: bool,
    pub is_leader: bool,
}
