//! Keeps the stored cluster state and the set of peer links in line with the view, and logs
//! readiness changes.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::WarnOnce;
use brine_transport::Address;
use brine_wire::MemberId;
use brine_wire::peer::cluster::{Bootstrap, MemberList};
use tokio::task::{AbortHandle, JoinSet};

use super::view::{ClusterState, DialState, View};
use super::{bootstrap, dial, keyring, members, rejoin, rotation};
use crate::server::Master;

/// The reason for not being ready is logged once the view has been unchanged for this long.
const QUIET_PERIOD: Duration = Duration::from_secs(1);

/// Runs the reconciler forever.
pub(crate) async fn run_reconciler(master: Master) {
    let cluster = &master.cluster;
    let mut views = cluster.0.view.subscribe();
    let (mut tasks, mut dialled) = (JoinSet::new(), BTreeMap::<Address, AbortHandle>::new());
    let (mut save_warning, mut readiness_warning) = (WarnOnce::default(), WarnOnce::default());
    let mut logged = LoggedReadiness::default();
    let listener = cluster.clone();
    tasks.spawn(async move {
        tokio::time::sleep(dial::DISCOVERY_WAIT).await;
        listener.0.view.send_if_modified(|view| std::mem::take(&mut view.is_discovering));
    });
    let rotating = master.clone();
    tasks.spawn(async move { match rotation::run(rotating).await {} });
    loop {
        views.mark_unchanged();
        match update_state(&master).await {
            Ok(()) => save_warning.clear(),
            Err(error) => save_warning.warn(format!("{error:#}")),
        }

        let wanted = cluster.with_view(View::addresses);
        for (address, task) in dialled.extract_if(.., |address, _| !wanted.contains(address)) {
            task.abort();
            cluster.0.view.send_modify(|view| drop(view.links.remove(&address)));
            cluster.links().remove(&address);
        }
        for address in wanted {
            dialled.entry(address).or_insert_with_key(|address| {
                cluster.0.view.send_modify(|view| {
                    drop(view.links.insert(address.clone(), DialState::Dialling))
                });
                tasks.spawn(dial::maintain_link(address.clone(), master.clone()))
            });
        }
        while tasks.try_join_next().is_some() {}

        if cluster.with_view(|view| logged.update(view)) {
            readiness_warning.clear();
        }
        if tokio::time::timeout(QUIET_PERIOD, views.changed()).await.is_err()
            && let Err(why) = cluster.with_view(members::readiness)
        {
            readiness_warning.warn(format!("not ready: {why}"));
        }
    }
}

async fn update_state(master: &Master) -> Result<()> {
    let cluster = &master.cluster;
    let (mut has_checked, mut is_removed) = (false, false);
    let updated = cluster.update_state(|view| {
        let state = advance(view, master);
        has_checked = view.has_dialled_all() || view.check_quorum().is_ok();
        is_removed =
            state.member_list.as_ref().is_some_and(|member_list| !member_list.seats(view.store));
        Ok(state)
    });
    let updated = updated.await;
    // A failed save, as on a full disk, keeps minions out only if it was to record this master's
    // removal.
    if has_checked && (updated.is_ok() || !is_removed) {
        cluster
            .0
            .view
            .send_if_modified(|view| !std::mem::replace(&mut view.has_checked_removal, true));
    }
    updated?;
    match cluster.with_view(rejoin::rejoin_needed) {
        Some((rejoining, why)) => rejoin::begin(rejoining, &why, master).await,
        None => Ok(()),
    }
}

fn advance(view: &View, master: &Master) -> ClusterState {
    let mut state = bootstrap::advance(view, |member_list| new_bootstrap(member_list, master));
    if view.is_discovering && state.created == 0 {
        state.created = Timestamp::now().0;
    }
    state.has_served_alone |= state.created > 0 && view.is_standalone();
    keyring::advance(view, &mut state, &master.cluster.0.own_key);
    state
}

/// Starts a new era with the reachable members.
pub(crate) async fn recover(master: &Master) -> Result<()> {
    master
        .cluster
        .update_state(|view| {
            bootstrap::recover(view, |member_list| new_bootstrap(member_list, master))
        })
        .await?;
    tracing::warn!("the cluster is recovered from this master, with the reachable members");
    Ok(())
}

pub(super) fn new_bootstrap(founders: MemberList, master: &Master) -> Bootstrap {
    let mut bootstrap =
        Bootstrap::new(founders, &master.cluster.original_key(), master.raft.encoded_plans());
    let founded =
        master.cluster.with_view(|view| view.state.bootstrap.as_ref().map(|it| it.founded));
    bootstrap.founded = founded.unwrap_or(Timestamp::now().0);
    bootstrap
}

/// The members and leader that were last logged, while the cluster is ready.
#[derive(Default)]
struct LoggedReadiness(Option<(Vec<MemberId>, MemberId)>);

impl LoggedReadiness {
    /// Logs any change. Returns whether the master is ready.
    fn update(&mut self, view: &View) -> bool {
        let now =
            members::readiness(view).ok().zip(view.member_list()).map(|(leader, member_list)| {
                (Vec::from_iter(member_list.members().into_keys().cloned()), leader)
            });
        if let Some((members, leader)) = now.as_ref().filter(|_| now != self.0) {
            let members = Vec::from_iter(members.iter().map(MemberId::as_str)).join(", ");
            tracing::info!(
                "the cluster is ready: its members are {members}, and its leader is {leader}"
            );
        }
        self.0 = now;
        self.0.is_some()
    }
}
