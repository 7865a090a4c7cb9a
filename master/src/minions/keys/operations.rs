//! Key operations for minions and operators, applied across the cluster.
//!
//! A change that starts a new epoch goes through Raft. Other changes take effect immediately on
//! each reachable master, and replicate to the rest when they return.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use brine_access::Principal;
use brine_runtime::clock::Timestamp;
use brine_runtime::ipc::ReplySink;
use brine_wire::peer::messages::{ApplyKeyRecords, ListPendingKeys, PendingKeys};
use brine_wire::value::Value;
use brine_wire::{Argument, Call, MinionId, PublicKey};
use tokio::sync::watch;
use tokio::time::timeout;

use super::rules::{KeyChange, KeyEntry};
use super::writer::Change;
use super::{AUTOSIGN_FILE, Action, KeyState, KeyStatus, KeyStore, Keys, ListedKey};
use crate::audit::{Actor, Entry, Kind};
use crate::cluster::membership::{Cluster, Peer, View};
use crate::cluster::raft::{KEYS_PER_COMMAND, KeyCas, RaftHandle};

/// How long an operator's command waits for a linked peer that does not answer.
const PEER_TIMEOUT: Duration = Duration::from_secs(2);

impl Keys {
    /// Records that a minion signed on with this key. Returns a watch on the key's status.
    pub(crate) async fn present(
        &self,
        id: MinionId,
        (key, address): (PublicKey, &str),
        cluster: &Cluster,
        raft: &RaftHandle,
    ) -> Result<watch::Receiver<KeyStatus>> {
        self.check_confirmed().await?;
        let is_alone = cluster.with_view(View::is_standalone);
        self.import_preseeded_of(&id, raft).await;
        let accepts = self.auto_accept || self.is_autosigned(&id).await;
        if accepts && self.epochs.of(&id).is_none() {
            let setting = if self.auto_accept { "auto_accept" } else { AUTOSIGN_FILE };
            let actor = Actor::master(setting, Some(address.to_owned()));
            let pending = ListedKey { id: id.clone(), state: KeyState::Pending, key };
            if is_alone {
                let of = id.clone();
                let status = self.with_store(move |store| store.get(&of).status(key)).await;
                if matches!(status, KeyStatus::Unknown | KeyStatus::Pending) {
                    self.audit.record(entry(&actor, Action::Accept, &pending)).await?;
                }
            } else {
                self.accept(&actor, pending, raft).await?;
            }
        }
        let (status, watcher) = watch::channel(KeyStatus::Unknown);
        self.change(Change::Present { id, key, accept: accepts && is_alone, status }).await?;
        Ok(watcher)
    }

    /// Lists all keys, including those pending on other masters.
    pub(crate) async fn list(&self, cluster: &Cluster, sink: &ReplySink) -> Result<Vec<ListedKey>> {
        let (remote, absent) = cluster.broadcast(pending_on).await;
        if !absent.is_empty() {
            sink.warn(format!("keys that are pending only on {absent} are not listed: no answer"))
                .await?;
        }
        let all = |store: &KeyStore| store.all().map(|(id, entry)| (id.clone(), *entry)).collect();
        let mut entries: BTreeMap<MinionId, KeyEntry> = self.with_store(all).await;
        for PendingKeys { id, pending, denied } in remote.into_iter().flatten() {
            let entry = entries.entry(id).or_default();
            denied.into_iter().for_each(|key| entry.add_remote(KeyState::Denied, key));
            pending.into_iter().for_each(|key| entry.add_remote(KeyState::Pending, key));
        }
        let listed = entries.iter().flat_map(|(id, entry)| {
            entry.listed().map(|(state, key)| ListedKey { id: id.clone(), state, key })
        });
        Ok(listed.collect())
    }

    /// Applies the action to each key whose state has not changed since it was listed, and returns
    /// those keys.
    pub(crate) async fn apply_action(
        &self,
        principal: &Principal,
        action: Action,
        keys: Vec<ListedKey>,
        cluster: &Cluster,
        raft: &RaftHandle,
        sink: &ReplySink,
    ) -> Result<Vec<ListedKey>> {
        if cluster
            .with_view(|view| view.state.member_list.is_some() && view.member_list().is_none())
        {
            bail!(
                "this master was removed from its cluster, so a change here would reach no member"
            );
        }
        let (mut all_done, mut behind) = (Vec::new(), String::new());
        for batch in keys.chunks(KEYS_PER_COMMAND).map(<[_]>::to_vec) {
            let (done, update) = match self.commit(&principal.into(), action, batch, raft).await {
                Err(why) if !all_done.is_empty() => {
                    return Err(why.context(format!("only {} keys were changed", all_done.len())));
                }
                committed => committed?,
            };
            self.apply(update.clone()).await?;
            let send = async |peer: Peer| {
                Ok(timeout(PEER_TIMEOUT, peer.sender.call(update.clone())).await??)
            };
            let (_, absent) = cluster.broadcast(send).await;
            behind = if absent.is_empty() { behind } else { absent };
            all_done.extend(done);
        }
        if !behind.is_empty() {
            sink.warn(format!("this takes effect on {behind} only once it is reachable and can write, and a key that is pending only there stays listed")).await?;
        }
        Ok(all_done)
    }

    /// Records the changes in the audit log, and then commits them as [`commit_changes`] does.
    pub(super) async fn commit(
        &self,
        actor: &Actor,
        action: Action,
        keys: Vec<ListedKey>,
        raft: &RaftHandle,
    ) -> Result<(Vec<ListedKey>, ApplyKeyRecords)> {
        let changes = self.with_store(move |store| plan_changes(action, keys, store)).await;
        let entries = Vec::from_iter(changes.iter().map(|(key, _)| entry(actor, action, key)));
        self.audit.record_all(entries).await?;
        commit_changes(changes, raft).await
    }
}

fn entry(actor: &Actor, action: Action, ListedKey { id, key, .. }: &ListedKey) -> Entry {
    let args = vec![Argument::from(Value::from(id.as_str()))];
    let call = Call { function: action.function().into(), args, kwargs: Vec::new() };
    Entry::of_call(actor.clone(), Kind::Key, &call).target(id.as_str()).detail(key.fingerprint())
}

fn plan_changes(
    action: Action,
    keys: Vec<ListedKey>,
    store: &KeyStore,
) -> Vec<(ListedKey, KeyChange)> {
    let changes = keys.into_iter().filter_map(|listed| {
        let mut change = store.get(&listed.id).plan_change(action, listed.state, listed.key)?;
        if let KeyChange::NewEpoch { record, .. } | KeyChange::Revoke(record) = &mut change {
            record.requested_at = Timestamp::now().0;
        }
        Some((listed, change))
    });
    changes.collect()
}

/// Commits the changes that need Raft. Returns the keys whose changes won, and the update to apply
/// on each master. A change loses if another master committed one first.
async fn commit_changes(
    changes: Vec<(ListedKey, KeyChange)>,
    raft: &RaftHandle,
) -> Result<(Vec<ListedKey>, ApplyKeyRecords)> {
    let proposals = Vec::from_iter(changes.iter().filter_map(|(listed, change)| match *change {
        KeyChange::NewEpoch { expected, record } => {
            Some(KeyCas { id: listed.id.clone(), expected, record })
        }
        KeyChange::Revoke(_) | KeyChange::Dismiss => None,
    }));
    let winners =
        raft.commit_keys(proposals).await.context("no key can be accepted or rejected now")?;
    let (mut winners, mut done, mut update) =
        (winners.into_iter(), Vec::new(), ApplyKeyRecords::default());
    for (listed, change) in changes {
        let id = listed.id.clone();
        match change {
            KeyChange::NewEpoch { record, .. } => {
                let winner = winners.next().context("the leader's reply is missing a key")?;
                update.records.push((id, winner));
                if winner != record {
                    continue;
                }
            }
            KeyChange::Revoke(record) => update.records.push((id, record)),
            KeyChange::Dismiss => update.dismissed.push((id, listed.key)),
        }
        done.push(listed);
    }
    Ok((done, update))
}

async fn pending_on(peer: Peer) -> Result<Vec<PendingKeys>> {
    let mut all: Vec<PendingKeys> = Vec::new();
    loop {
        let after = all.last().map(|last| last.id.clone());
        match timeout(PEER_TIMEOUT, peer.sender.call(ListPendingKeys { after })).await?? {
            none if none.is_empty() => return Ok(all),
            batch => all.extend(batch),
        }
    }
}
