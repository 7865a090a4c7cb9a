//! Messages with which the members of a cluster reach each other's minions. Each member reports
//! which minions are connected to it, and relays job notifications, claims and returns.

use serde::{Deserialize, Serialize};

use crate::minion::jobs::{Claim, Jid, ReturnBatch};
use crate::{Epoch, InstanceId, MinionId, ResourceType, Scope, ScopeVersion};

/// Asks which minions have connected or disconnected since change number `after`. Long-polls unless
/// `after` is `None`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FollowPresence {
    pub after: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PresenceDelta {
    /// Each minion with its connected daemon, if any.
    pub minions: Vec<(MinionId, Option<InstanceId>)>,
    pub last: u64,
    /// More changes did not fit.
    pub more: bool,
}

/// Pings these minions. The reply has the release of each one that answers in time.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PingMinions {
    pub minions: Vec<MinionId>,
    pub limit_ms: u64,
}

/// Reports a second daemon with the id of a minion that is connected to the peer. If the peer keeps
/// its own session, the reply gives both addresses.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CheckDuplicate {
    pub minion: MinionId,
    pub instance: InstanceId,
    pub address: String,
}

/// The sender has jobs for these minions to claim.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RelayJobsAvailable(pub Vec<MinionId>);

/// Relays a minion's claim to the origin. The reply is `None` if the first job would not fit in
/// `max_bytes`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RelayClaim {
    pub minion: MinionId,
    pub epoch: Epoch,
    pub instance: InstanceId,
    pub claim: Claim,
    /// The largest reply that the sender can accept, in bytes. `None` means no limit.
    #[serde(rename = "room")]
    pub max_bytes: Option<u32>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RelayReturns {
    pub minion: MinionId,
    pub epoch: Epoch,
    #[serde(rename = "parcels")]
    pub batches: Vec<ReturnBatch>,
    /// The version of the minion's grains on the sender. The job may have changed them.
    pub grains: Option<ScopeVersion>,
}

/// Asks a job's origin to start it on no more targets. The reply is the number of targets
/// cancelled.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CancelJob(pub Jid);

pub type Versions = Vec<(Scope, ScopeVersion)>;

/// Asks a minion connected to the peer to read its sources again. The reply has the peer's
/// resulting versions, or `None` if the minion is not connected there.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RelayRefresh {
    pub minion: MinionId,
    pub rtype: Option<ResourceType>,
}

/// Waits until the peer shows these inventory versions, or later ones.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AwaitVersions(pub Versions);

/// Lists the scopes whose last registration failed on the peer, one page at a time, in order.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListFailures {
    pub minion: Option<MinionId>,
    pub after: Option<Scope>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ScopeFailure {
    pub scope: Scope,
    pub error: String,
    /// The minion is connected to the peer, so this is its latest report.
    pub is_connected: bool,
}
