//! Detects and repairs divergence between the members' Raft state machines.
//!
//! Raft keeps them equal only if no disk loses an acknowledged write. A machine that is rolled back
//! to a snapshot does lose some, and cannot tell from its own files.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_runtime::daemon::{WarnOnce, blocking};
use brine_runtime::locked::Locked;
use brine_runtime::writes;
use brine_wire::peer::banks::Checksum;
use brine_wire::peer::cluster::{GetStateDigest, StateDigest};
use brine_wire::{MemberId, StoreId, codec};
use tokio::time::{sleep, timeout};

use super::{RaftHandle, StateMachine};
use crate::cluster::membership::{self, Peer, View};

const INTERVAL: Duration = Duration::from_secs(1);

/// How long a member waits to apply the log index that the other has reached.
const APPLY_TIMEOUT: Duration = Duration::from_millis(500);

const REPLY_TIMEOUT: Duration = Duration::from_secs(3);

/// A member that is behind another and applies nothing for this long is reported.
const STUCK_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Default)]
pub(super) struct DivergenceCheck {
    /// The last digest computed of the local state machine.
    cached: Arc<Mutex<Option<StateDigest>>>,
    peers: Arc<Mutex<BTreeMap<StoreId, (MemberId, Difference)>>>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Difference {
    /// The two had different state at the same log index, or the leader's log conflicts with an
    /// applied entry.
    Diverged,
    /// One of the two has been stuck at `index` while the other was ahead.
    Behind { is_local: bool, index: u64, since: Instant },
}

impl Difference {
    fn between(
        local: StateDigest,
        remote: StateDigest,
        before: Option<Self>,
        now: Instant,
    ) -> Option<Self> {
        if local.index == remote.index {
            return (local.digest != remote.digest).then_some(Self::Diverged);
        }
        let lower = (local.index < remote.index, local.index.min(remote.index));
        match before {
            Some(Self::Diverged) => before,
            Some(Self::Behind { is_local, index, .. }) if (is_local, index) == lower => before,
            _ => Some(Self::Behind { is_local: lower.0, index: lower.1, since: now }),
        }
    }

    fn is_persistent(self) -> bool {
        match self {
            Self::Diverged => true,
            Self::Behind { since, .. } => since.elapsed() > STUCK_TIMEOUT,
        }
    }
}

impl RaftHandle {
    /// Digests the state machine, after waiting briefly for it to reach `index`. `None` until this
    /// master has applied an entry of its cluster's log.
    pub(crate) async fn state_digest(
        &self,
        GetStateDigest { index }: GetStateDigest,
    ) -> Option<StateDigest> {
        let mut state = self.store.state.subscribe();
        let is_reached =
            |state: &StateMachine| state.applied.is_some_and(|last| last.index >= index);
        let reached = async { state.wait_for(is_reached).await.is_ok() };
        let _ = timeout(APPLY_TIMEOUT, reached).await;
        let handle = self.clone();
        blocking(move || handle.with_state(|state| handle.divergence.digest(state))).await
    }

    /// Describes each member that has diverged from this master, or has stayed behind or ahead of
    /// it.
    pub(crate) fn problems(&self) -> Vec<String> {
        let peers = self.divergence.peers.locked();
        let persistent = peers.values().filter(|(_, difference)| difference.is_persistent());
        let problems = persistent.map(|(member, difference)| match difference {
            Difference::Diverged => format!(
                "master {member} and this one have diverged in their Raft state; unless one \
                 repairs itself, empty the data directory of the wrong one"
            ),
            Difference::Behind { is_local: true, .. } => {
                format!("this master is behind {member} in its Raft state, and is not catching up")
            }
            Difference::Behind { .. } => {
                format!("master {member} is behind in its Raft state, and is not catching up")
            }
        });
        problems.collect()
    }
}

impl DivergenceCheck {
    fn digest(&self, state: &StateMachine) -> Option<StateDigest> {
        let (incarnation, index) = (state.incarnation?, state.applied?.index);
        let mut cached = self.cached.locked();
        cached.take_if(|it| (it.incarnation, it.index) != (incarnation, index));
        let digest = || Checksum::of(&[&codec::encode(state)]);
        Some(*cached.get_or_insert_with(|| StateDigest { incarnation, index, digest: digest() }))
    }
}

/// Compares state with the other members forever, and repairs this master if it is outvoted.
pub(crate) async fn run_divergence_check(handle: &RaftHandle) {
    let (mut warning, mut repair_warning) = (WarnOnce::default(), WarnOnce::default());
    loop {
        handle.cluster.wait_for(|view| (!view.others().is_empty()).then_some(())).await;
        sleep(INTERVAL).await;
        let states = compare(handle).await;
        match handle.problems().first() {
            Some(problem) => warning.warn(problem.clone()),
            None => warning.clear(),
        }
        if is_outvoted(&states, handle)
            && let Err(error) = repair(handle).await
        {
            repair_warning.warn(format!("this master cannot repair itself: {error:#}"));
        }
    }
}

/// Records the differences, and returns the digests of the members that answered.
async fn compare(handle: &RaftHandle) -> BTreeMap<StoreId, StateDigest> {
    let ask = async |peer: Peer| {
        let mut local = handle.state_digest(GetStateDigest { index: 0 }).await;
        let request = GetStateDigest { index: local.map_or(0, |local| local.index) };
        let remote = timeout(REPLY_TIMEOUT, peer.sender.call(request)).await??;
        if let Some(remote) = remote.filter(|it| Some(it.index) > local.map(|local| local.index)) {
            local = handle.state_digest(GetStateDigest { index: remote.index }).await;
        }
        Ok(local
            .zip(remote)
            .filter(|(a, b)| a.incarnation == b.incarnation)
            .map(|both| (peer, both)))
    };
    let (answers, _) = handle.cluster.broadcast(ask).await;
    // Without a leader, members do not learn the commit index, so being behind is normal.
    let has_leader = handle.cluster.with_view(View::leader).is_ok();
    let has_log_conflict = handle.raft_node().is_some_and(|it| it.has_log_conflict());
    let mut peers = handle.divergence.peers.locked();
    let (before, mut states) = (std::mem::take(&mut *peers), BTreeMap::new());
    for (peer, (local, remote)) in answers.into_iter().flatten() {
        let before = before.get(&peer.store).map(|(_, difference)| *difference);
        let before = if has_log_conflict { Some(Difference::Diverged) } else { before };
        let difference = Difference::between(local, remote, before, Instant::now());
        let difference = difference.filter(|it| has_leader || *it == Difference::Diverged);
        peers.extend(difference.map(|difference| (peer.store, (peer.member, difference))));
        states.insert(peer.store, remote);
    }
    states
}

/// Whether a majority of voters shares a state that this master's differs from and cannot reach.
/// That majority does not need this master's vote.
fn is_outvoted(states: &BTreeMap<StoreId, StateDigest>, handle: &RaftHandle) -> bool {
    let (voters, local, leader) = handle.cluster.with_view(|view| {
        let nodes = view.member_list().into_iter().flat_map(|member_list| &member_list.members);
        let voters = Vec::from_iter(nodes.filter(|it| it.1.voter).map(|it| *it.0));
        (voters, view.store, view.leader().ok())
    });
    let peers = handle.divergence.peers.locked().clone();
    let disagrees = |store: &StoreId, state: &StateDigest| match peers.get(store) {
        Some((_, Difference::Diverged)) => true,
        // This master has applied entries that the leader's log does not have.
        Some((_, difference @ Difference::Behind { is_local: false, .. })) => {
            difference.is_persistent() && leader.and_then(|it| states.get(&it)) == Some(state)
        }
        _ => false,
    };
    let is_majority = |state: &StateDigest| {
        let holders = voters.iter().filter(|it| states.get(it) == Some(state));
        holders.filter(|it| disagrees(it, state)).count() * 2 > voters.len()
    };
    voters.contains(&local)
        && writes::latest_failure().is_none()
        && states.values().any(is_majority)
}

async fn repair(handle: &RaftHandle) -> Result<()> {
    for (name, plan) in handle.with_state(|state| state.plans.clone()).iter() {
        tracing::warn!(
            "before its repair, this master had the plan {name}: {}",
            plan.with_target()
        );
    }
    membership::rejoin_as_new_node(
        "a majority of the members has committed a different history",
        &handle.cluster,
    )
    .await
}
