//! Keeps the stored cluster state and the set of peer links in line with the view, and logs
//! readiness changes.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::WarnOnce;
use brine_transport::Address;
use brine_wire::MemberId;
use brine_wire::peer::cluster::{Bootstrap, MemberList};
use tokio::task::{AbortHandle, JoinSet};

use super::view::{ClusterState, DialState, View};
use super::{CatchingUp, Cluster, Peer, bootstrap, dial, keyring, members, rejoin};

/// The reason for not being ready is logged once the view has been unchanged for this long.
const QUIET_PERIOD: Duration = Duration::from_secs(1);

/// What the reconciler needs from the components that are built on top of membership.
pub(crate) trait Components: Clone + Send + Sync + 'static {
    /// The plans, as a bootstrap record carries them.
    fn encoded_plans(&self) -> Vec<u8>;

    /// Backs up this master's data, which is about to be discarded.
    fn back_up(&self) -> impl Future<Output = Result<()>> + Send;

    /// Replicates from a peer for as long as the link is up. An error closes the link.
    fn replicate_from(
        &self,
        peer: &Peer,
        catching_up: CatchingUp,
    ) -> impl Future<Output = Result<Infallible>> + Send;
}

/// Runs the reconciler forever.
pub(crate) async fn run_reconciler(cluster: Cluster, components: impl Components) {
    let mut views = cluster.0.view.subscribe();
    let (mut tasks, mut dialled) = (JoinSet::new(), BTreeMap::<Address, AbortHandle>::new());
    let (mut save_warning, mut readiness_warning) = (WarnOnce::default(), WarnOnce::default());
    let mut logged = LoggedReadiness::default();
    let listener = cluster.clone();
    tasks.spawn(async move {
        tokio::time::sleep(dial::DISCOVERY_WAIT).await;
        listener.0.view.send_if_modified(|view| std::mem::take(&mut view.is_discovering));
    });

    loop {
        views.mark_unchanged();
        match update_state(&cluster, &components).await {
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
                let (address, cluster, components) =
                    (address.clone(), cluster.clone(), components.clone());
                tasks
                    .spawn(async move { dial::maintain_link(address, &cluster, &components).await })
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

async fn update_state(cluster: &Cluster, components: &impl Components) -> Result<()> {
    let (mut has_checked, mut is_removed) = (false, false);
    let updated = cluster.update_state(|view| {
        let state = advance(view, cluster, components);
        has_checked = view.has_dialled_all() || view.check_quorum().is_ok();
        is_removed =
            state.member_list.as_ref().is_some_and(|member_list| !member_list.contains(view.store));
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
    let Some((rejoining, why)) = cluster.with_view(rejoin::rejoin_needed) else { return Ok(()) };
    if !rejoining.has_data {
        let backup = components.back_up().await;
        backup.with_context(|| format!("{why}, and this master cannot join it"))?;
        tracing::warn!(
            "this master's own keys and plans were saved to a new backup, and no longer apply"
        );
    }
    rejoin::begin(rejoining, &why, cluster).await
}

fn advance(view: &View, cluster: &Cluster, components: &impl Components) -> ClusterState {
    let mut state = bootstrap::advance(view, |member_list| {
        new_bootstrap(member_list, cluster, components.encoded_plans())
    });
    if view.is_discovering && state.created == 0 {
        state.created = Timestamp::now().0;
    }
    state.has_served_alone |= state.created > 0 && view.is_standalone();
    keyring::advance(view, &mut state, &cluster.0.own_key);
    state
}

/// Starts a new era with the reachable members.
pub(crate) async fn recover(cluster: &Cluster, encoded_plans: impl Fn() -> Vec<u8>) -> Result<()> {
    cluster
        .update_state(|view| {
            bootstrap::recover(view, |member_list| {
                new_bootstrap(member_list, cluster, encoded_plans())
            })
        })
        .await?;
    tracing::warn!("the cluster is recovered from this master, with the reachable members");
    Ok(())
}

pub(super) fn new_bootstrap(
    initial_members: MemberList,
    cluster: &Cluster,
    plans: Vec<u8>,
) -> Bootstrap {
    let mut bootstrap = Bootstrap::new(initial_members, &cluster.original_key(), plans);
    let bootstrapped_at =
        cluster.with_view(|view| view.state.bootstrap.as_ref().map(|it| it.bootstrapped_at));
    bootstrap.bootstrapped_at = bootstrapped_at.unwrap_or(Timestamp::now().0);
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
                (Vec::from_iter(member_list.stores_by_member().into_keys().cloned()), leader)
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
