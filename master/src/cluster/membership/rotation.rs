//! The cluster's side of replacing the master key that minions trust: when a new key is needed,
//! creating it, and waiting for it to replicate.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brine_wire::KeyPair;
use brine_wire::types::rotation::{KeyChange, KeyVersion};
use tokio::time::timeout;

use super::{Cluster, View};

/// How long a new key may take to replicate to a majority, or to a reachable member.
const REPLICATION_TIMEOUT: Duration = Duration::from_secs(10);

/// Waits until a removed member has the current key, and this master is the leader and can replace
/// it.
pub(crate) async fn wait_until_needed(cluster: &Cluster) {
    let is_needed = |view: &View| {
        view.is_key_exposed() && view.leader() == Ok(view.store) && check_can_rotate(view).is_ok()
    };
    cluster.wait_for(|view| is_needed(view).then_some(())).await;
}

/// Creates a new key. Returns once a majority of voters has it and this master presents it.
pub(crate) async fn create_key(cluster: &Cluster) -> Result<()> {
    let mut created = None;
    let add = |view: &View| {
        check_can_rotate(view)?;
        let mut state = view.state.clone();
        state.keyring.push(&KeyPair::generate(), state.removals.stores.clone());
        created = Some(state.keyring.latest());
        Ok(state)
    };
    cluster.update_state(add).await.context("the key cannot be replaced")?;
    let is_active = |view: &View| (Some(view.key_version()) >= created).then_some(());
    let activated = timeout(REPLICATION_TIMEOUT, cluster.wait_for(is_active)).await;
    activated.ok().context("a majority has not stored the new key; it takes effect when one has")
}

/// Waits for the rotation that follows a removal, and returns the key that is then current.
pub(crate) async fn wait_after_removal(
    cluster: &Cluster,
    before: KeyVersion,
) -> Result<KeyVersion> {
    let outcome = |view: &View| match view.member_list() {
        Some(_) if view.is_key_exposed() => check_can_rotate(view).err().map(Err),
        Some(_) => Some(view.key_version()).filter(|it| *it == view.state.keyring.latest()).map(Ok),
        // This master has removed itself, and can only see which key the others present.
        None => {
            let mut keys = view.linked().filter_map(|(_, peer)| peer.state.master_key);
            keys.find(|key| key.first == before.first && *key > before).map(Ok)
        }
    };
    let outcome = timeout(REPLICATION_TIMEOUT, cluster.wait_for(outcome)).await;
    outcome.ok().context("see brine-run status on a member").flatten()
}

/// Waits until this master has `version` or a newer key, and returns what to tell minions about it.
/// `None` if it does not arrive in time.
pub(crate) async fn wait_for_key(cluster: &Cluster, version: KeyVersion) -> Option<KeyChange> {
    let change = |view: &View| {
        let members = view
            .member_list()
            .into_iter()
            .flat_map(|member_list| member_list.members.keys().copied());
        let change = KeyChange { version: view.key_version(), members: members.collect() };
        (change.version >= version).then_some(change)
    };
    timeout(REPLICATION_TIMEOUT, cluster.wait_for(change)).await.ok()
}

/// Reports a key that should have been replaced, and members that cannot use the new one.
pub(crate) fn problems(view: &View) -> Vec<String> {
    let mut problems = Vec::new();
    let (own, old) = (view.key_version(), old_members(view));
    if view.is_key_exposed() {
        let why = check_can_rotate(view).err().map(|why| format!(": {why}")).unwrap_or_default();
        problems.push(format!("a removed member has the master key, which is not replaced{why}"));
    }
    if own.generation > 0 && !old.is_empty() {
        let old = old.join(", ");
        problems.push(format!(
            "minions refuse {old} because it does not have the new master key; upgrade it"
        ));
    }
    problems
}

fn check_can_rotate(view: &View) -> Result<()> {
    ensure!(view.is_serving(), "this master is not admitting minions; see cluster.members");
    let old = old_members(view);
    ensure!(
        old.is_empty(),
        "minions would then refuse the members that run release 0.1.0; upgrade {}",
        old.join(", ")
    );
    Ok(())
}

fn old_members(view: &View) -> Vec<String> {
    let old = view.others().into_iter().filter(|(_, store)| view.runs_v0_1(*store));
    old.map(|(member, _)| member.to_string()).collect()
}

impl View {
    pub(crate) fn key_version(&self) -> KeyVersion {
        self.state.keyring.current()
    }

    /// Whether a member has been removed since the latest key was created.
    fn is_key_exposed(&self) -> bool {
        let (keyring, removed) = (&self.state.keyring, &self.state.removals.stores);
        let latest = keyring.keys.get(&keyring.latest().current);
        self.member_list().is_some()
            && !latest.map_or(removed.is_empty(), |key| removed.is_subset(&key.excluded))
    }
}
