//! The thread that applies key changes, saves them, and then notifies the affected sessions and
//! components.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use brine_runtime::clock::Timestamp;
use brine_wire::minion::reactions::{MAX_EVENT_AGE, ReactionKey};
use brine_wire::peer::messages::ApplyKeyRecords;
use brine_wire::value::json;
use brine_wire::{MinionId, PublicKey, codec};
use tokio::sync::{oneshot, watch};

use super::rules::KeyEntry;
use super::{Epochs, KeyState, KeyStatus, KeyStore};
use crate::cluster::membership::SyncDigest;
use crate::events::EventLog;
use crate::inventory::registry::Registry;

/// How often the watchers of closed sessions are dropped.
pub(super) const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

/// The error says why the change was not saved.
type Outcome = Result<(), String>;

pub(super) enum Command {
    /// A read, which runs after the preceding changes are saved.
    Read(Box<dyn FnOnce(&KeyStore) + Send>),
    Change(Change, oneshot::Sender<Outcome>),
}

pub(super) enum Change {
    Present {
        id: MinionId,
        key: PublicKey,
        accept: bool,
        status: watch::Sender<KeyStatus>,
    },
    Apply(ApplyKeyRecords),
    /// Confirms that a restored master's keys include every revocation.
    Confirm,
}

pub(super) struct KeyWriter {
    store: KeyStore,
    max_pending: usize,
    /// The sessions of each minion id, admitted or waiting.
    watchers: HashMap<MinionId, Vec<(PublicKey, watch::Sender<KeyStatus>)>>,
    last_sweep: Instant,
    accepted: watch::Sender<Arc<BTreeSet<MinionId>>>,
    pub(super) epochs: Epochs,
    sync_digest: SyncDigest,
    registry: Registry,
    events: EventLog,
}

impl KeyWriter {
    pub(super) fn new(
        store: KeyStore,
        max_pending: usize,
        sync_digest: &SyncDigest,
        registry: &Registry,
        events: &EventLog,
    ) -> (Self, watch::Receiver<Arc<BTreeSet<MinionId>>>) {
        sync_digest
            .set_keys(store.all().filter_map(|(id, entry)| Some((id.clone(), entry.record?))));
        let (accepted, receiver) = watch::channel(Arc::new(store.epochs().into_keys().collect()));
        let epochs = Epochs(watch::Sender::new(store.epochs()));
        let (sync_digest, registry, events) =
            (sync_digest.clone(), registry.clone(), events.clone());
        (
            Self {
                store,
                max_pending,
                watchers: HashMap::new(),
                last_sweep: Instant::now(),
                accepted,
                epochs,
                sync_digest,
                registry,
                events,
            },
            receiver,
        )
    }

    pub(super) fn handle(&mut self, group: Vec<Command>) {
        let (mut reads, mut outcomes, mut affected) = (Vec::new(), Vec::new(), BTreeSet::new());
        for command in group {
            match command {
                Command::Read(read) => reads.push(read),
                Command::Change(change, reply) => {
                    outcomes.push((self.apply(change, &mut affected), reply))
                }
            }
        }
        let saved = self.store.save().map_err(|error| format!("{error:#}"));
        match &saved {
            Ok(before) => {
                self.publish(before);
                affected.extend(before.keys().cloned());
            }
            Err(error) => tracing::error!("no key can be changed: {error}"),
        }
        affected.iter().for_each(|id| self.notify_sessions(id));
        for (outcome, reply) in outcomes {
            let _ = reply.send(saved.as_ref().map_err(Clone::clone).and(outcome));
        }
        reads.into_iter().for_each(|read| read(&self.store));
        if self.last_sweep.elapsed() >= SWEEP_INTERVAL {
            self.last_sweep = Instant::now();
            self.watchers.retain(|_, watchers| {
                watchers.retain(|(_, watcher)| !watcher.is_closed());
                !watchers.is_empty()
            });
        }
    }

    fn apply(&mut self, change: Change, presented: &mut BTreeSet<MinionId>) -> Outcome {
        match change {
            Change::Present { id, key, accept, status } => {
                let limit = self.max_pending;
                let is_new = self.store.get(&id).status(key) == KeyStatus::Unknown;
                if is_new && !accept && self.store.pending() >= limit {
                    return Err(format!(
                        "{limit} keys are waiting for acceptance; accept or delete some, or raise max_pending_keys"
                    ));
                }
                self.store.change(&id, |entry| entry.present(key, accept));
                self.watchers.entry(id.clone()).or_default().push((key, status));
                presented.insert(id);
            }
            Change::Apply(ApplyKeyRecords { records, dismissed }) => {
                for (id, record) in records {
                    self.store.change(&id, |entry| entry.merge(record));
                }
                for (id, key) in dismissed {
                    self.store.change(&id, |entry| entry.dismiss(key));
                }
            }
            Change::Confirm => self.store.confirm().map_err(|error| format!("{error:#}"))?,
        }
        Ok(())
    }

    /// Publishes saved changes. This runs before sessions are notified, so the registry knows an
    /// epoch before it is used, and peers learn of a key before its inventories.
    fn publish(&mut self, before: &BTreeMap<MinionId, KeyEntry>) {
        let changes: Vec<_> =
            before.iter().map(|(id, before)| (id, before, self.store.get(id))).collect();
        self.sync_digest
            .set_keys(changes.iter().filter_map(|(id, _, now)| Some(((*id).clone(), now.record?))));
        let mut epochs = Vec::new();
        for (id, before, now) in changes {
            self.log_change(id, before, &now);
            if before.accepted_epoch() != now.accepted_epoch() {
                epochs.push((id.clone(), now.accepted_epoch()));
            }
        }
        self.epochs.0.send_modify(|all| {
            for (id, epoch) in &epochs {
                all.remove(id);
                all.extend(epoch.map(|epoch| (id.clone(), epoch)));
            }
        });
        self.accepted.send_modify(|accepted| {
            for (id, epoch) in &epochs {
                match epoch {
                    Some(_) => Arc::make_mut(accepted).insert(id.clone()),
                    None => Arc::make_mut(accepted).remove(id),
                };
            }
        });
        self.registry.set_epochs(epochs);
    }

    /// Logs a change to one entry, and fires Salt's `salt/key` event for an accept, reject or
    /// delete.
    fn log_change(&self, id: &MinionId, before: &KeyEntry, now: &KeyEntry) {
        let fire = |act| {
            let mut body = json!({"result": true, "act": act, "id": id});
            if let Some(record) =
                now.record.filter(|it| it.requested_at > 0 && Some(*it) != before.record)
            {
                let key = ReactionKey::first_at(Duration::from_micros(record.requested_at));
                body["reaction_key"] = key.derive(codec::encode(&record)).to_string().into();
                if Timestamp::now().since(Timestamp(record.requested_at)) > MAX_EVENT_AGE {
                    body["history"] = true.into();
                }
            }
            self.events.publish("salt/key".into(), body)
        };
        for (state, key) in now.listed().filter(|entry| !before.listed().any(|old| old == *entry)) {
            let fingerprint = key.fingerprint();
            match state {
                KeyState::Pending => {
                    tracing::info!("minion {id} waits for its key to be accepted: {fingerprint}")
                }
                KeyState::Denied => tracing::warn!(
                    "minion {id} signed on with another key, which is denied: {fingerprint}"
                ),
                KeyState::Accepted => {
                    tracing::info!("the key of minion {id} is accepted: {fingerprint}");
                    fire("accept");
                }
                KeyState::Rejected => {
                    tracing::info!("the key of minion {id} is rejected: {fingerprint}");
                    fire("reject");
                }
            }
        }
        let has_key =
            |key_entry: &KeyEntry| key_entry.listed().any(|(state, _)| state != KeyState::Denied);
        if has_key(before) && !has_key(now) {
            tracing::info!("the key of minion {id} is deleted");
            fire("delete");
        }
    }

    fn notify_sessions(&mut self, id: &MinionId) {
        let Some(watchers) = self.watchers.get_mut(id) else { return };
        let entry = self.store.get(id);
        watchers.retain(|(key, watcher)| {
            let status = entry.status(*key);
            watcher.send_if_modified(|current| std::mem::replace(current, status) != status);
            status != KeyStatus::Unknown && !watcher.is_closed()
        });
        if watchers.is_empty() {
            self.watchers.remove(id);
        }
    }
}
