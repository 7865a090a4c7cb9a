//! The messages between a minion and a master. None names its sender: the session identifies it.

use serde::{Deserialize, Serialize};

use super::events::{ConfirmReplication, EventBatch, EventReply};
use super::files::{
    FetchFile, FetchFiles, FileEntry, FileReply, ListEntries, ListFiles, ListFilesBelow, OpenFiles,
    OpenJobFiles, OpenedFiles,
};
use super::jobs::{Claim, JobDispatch, JobsAvailable, ReturnAck, Returns};
use super::mine::{MinePage, MineQuery, MineReply, MineUpdate};
use super::pillar::{CompileJobPillar, CompilePillar, PillarPiece, PillarReply, ReadPillar};
use super::plans::{PlanQuery, PlanReply};
use super::register::{
    AwaitReplication, InventoryHeads, Refresh, RegisterCall, RegisterReply, SourceFailure,
};
use super::resource_states::CompileResourcePillar;
use crate::link::packet::messages;
use crate::types::rotation::KeyChange;
use crate::{BootstrapId, ClusterId, Destination, InstanceId, MemberId, MinionId, StoreId};

/// Identifies a master. Delivery progress is tracked by identity, never by address: one master may
/// have two addresses, and one address may lead to a whole cluster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MasterIdentity {
    pub cluster: Option<ClusterId>,
    /// Set once it is a member of a cluster, and the same on all members.
    #[serde(rename = "founding")]
    pub bootstrap_id: Option<BootstrapId>,
    pub member: MemberId,
    pub store: StoreId,
}

impl MasterIdentity {
    pub fn destination(&self) -> Destination {
        let id = self.bootstrap_id.map_or(self.store.0, |bootstrap_id| bootstrap_id.0);
        Destination(std::array::from_fn(|index| id[index]))
    }
}

/// The identity that a minion claims. The master trusts it once the key is accepted under that id.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MinionClaim {
    pub id: MinionId,
    /// Set by the daemon. `None` for a one-shot call, which gets no jobs and replaces no session.
    #[serde(rename = "service")]
    pub instance: Option<InstanceId>,
}

/// The master's first message. After `Pending`, another follows once the operator has decided.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Admission {
    Accepted,
    Pending,
    Rejected,
    /// The id belongs to another key.
    Denied,
    /// Temporarily refused, for this reason.
    Refused(String),
    /// Another running daemon has this id and key. The text gives both addresses.
    Duplicate(String),
    /// Reports a duplicate to the daemon that keeps the id, after `Accepted`. The text is the same
    /// as in `Duplicate`.
    Contested(String),
}

/// Checks that a daemon is still alive when a second one signs on with its id and key.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Probe {}

messages! {
    /// Messages from an accepted minion to a master.
    ToMaster {
        Register(RegisterCall) -> RegisterReply,
        SourceFailed(SourceFailure) -> (),
        AwaitReplication as "AwaitSpread" (AwaitReplication) -> (),
        Events(EventBatch) -> EventReply,
        ConfirmReplication as "ConfirmCopies" (ConfirmReplication) -> bool,
        Claim(Claim) -> Vec<JobDispatch>,
        Returns(Returns) -> ReturnAck,
        MineUpdate(MineUpdate) -> MineReply,
        MineQuery(MineQuery) -> MinePage,
        PlanQuery(PlanQuery) -> PlanReply,
        OpenFiles(OpenFiles) -> OpenedFiles,
        FetchFile(FetchFile) -> FileReply,
        FetchFiles(FetchFiles) -> Vec<Option<FileReply>>,
        ListFiles(ListFiles) -> Vec<String>,
        ListEntries(ListEntries) -> Vec<(String, FileEntry)>,
        ListFilesBelow(ListFilesBelow) -> Vec<String>,
        CompilePillar(CompilePillar) -> PillarReply,
        ReadPillar(ReadPillar) -> PillarPiece,
        CompileResourcePillar(CompileResourcePillar) -> PillarReply,
        OpenJobFiles(OpenJobFiles) -> OpenedFiles,
        CompileJobPillar(CompileJobPillar) -> PillarReply,
    }
}

messages! {
    /// Messages from a master to a minion.
    ToMinion {
        Admission(Admission),
        Probe(Probe) -> (),
        Heads(InventoryHeads),
        Refresh(Refresh) -> (),
        JobsAvailable as "Nudge" (JobsAvailable),
        KeyChange(KeyChange) -> (),
    }
}
