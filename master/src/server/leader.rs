//! The leader's periodic work: reconciles members and keys with the Raft state, and updates the
//! plans' units.

use std::time::{Duration, Instant};

use anyhow::Result;
use brine_runtime::daemon::WarnOnce;
use tokio::sync::mpsc;

use crate::api::Master;
use crate::automation::plans;
use crate::cluster::membership::View;
use crate::cluster::raft::plans::PlanChange;
use crate::cluster::raft::{KEYS_PER_COMMAND, Proposal, RaftCommand, divergence};

const TICK: Duration = Duration::from_millis(100);

/// Plans are checked this often even if nothing seems to have changed.
const PLAN_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// Runs this master's Raft node and its background tasks forever.
pub(super) async fn run(master: Master, mut plan_changes: mpsc::UnboundedReceiver<PlanChange>) {
    let announce = async {
        while let Some(change) = plan_changes.recv().await {
            plans::publish_change(change, &master.events);
        }
    };
    tokio::join!(
        master.raft.run(),
        run_leader_tasks(&master),
        divergence::run_divergence_check(&master.raft),
        announce
    );
}

async fn run_leader_tasks(master: &Master) {
    let (mut state, mut warning) = (master.raft.subscribe(), WarnOnce::default());
    let (mut seen, mut last_checked) = (None, Instant::now());
    loop {
        tokio::time::sleep(TICK).await;
        let is_leader = |view: &View| view.leader().is_ok_and(|leader| leader == view.store);
        if !master.cluster.with_view(|view| view.is_standalone() || is_leader(view)) {
            seen = None;
            continue;
        }
        let (now, has_changed) =
            (master.sync_digest.revision(), state.has_changed().unwrap_or(false));
        state.mark_unchanged();
        if now.keys > 0 || state.borrow().plans.iter().next().is_some() {
            master.cluster.mark_has_fleet();
        }
        let before = seen.replace(now);
        let round = async {
            if master.raft.reconcile_members().await
                && (has_changed || before.is_none_or(|before| before.keys != now.keys))
            {
                reconcile_keys(master).await?;
            }
            let should_check =
                has_changed || before != Some(now) || last_checked.elapsed() > PLAN_CHECK_INTERVAL;
            if should_check && master.cluster.with_view(View::is_serving) {
                last_checked = Instant::now();
                master.planner.reconcile().await?;
            }
            anyhow::Ok(())
        };
        match round.await {
            Ok(()) => warning.clear(),
            Err(error) => {
                warning.warn(format!("cannot bring keys and plans up to date: {error:#}"));
                seen = None;
            }
        }
    }
}

/// Reconciles the state machine with the local key store, taking the higher record for each id. The
/// state machine misses revocations made without a quorum, and the key store misses commits whose
/// proposer died.
async fn reconcile_keys(master: &Master) -> Result<()> {
    let mut unrecorded = master.sync_digest.keys();
    let unknown: Vec<_> = master.raft.with_state(|state| {
        let unknown = state.keys.iter().filter(|&(id, record)| unrecorded.get(id) < Some(record));
        let unknown = unknown.map(|(id, record)| (id.clone(), *record)).collect();
        unrecorded.retain(|id, record| state.keys.get(id) < Some(record));
        unknown
    });
    if !unknown.is_empty() {
        master.keys.merge(unknown).await?;
    }
    for records in Vec::from_iter(unrecorded).chunks(KEYS_PER_COMMAND) {
        master.raft.propose(Proposal::Commit(RaftCommand::MergeKeys(records.to_vec()))).await?;
    }
    Ok(())
}
