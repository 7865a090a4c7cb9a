//! The thread that changes keys, saves them, and then tells everyone whom a change concerns.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use brine_common::clock::Timestamp;
use brine_wire::codec;
use brine_wire::peer_link::SettleKeys;
use brine_wire::reactions::{LONGEST_DELAY, ReactionKey};
use brine_wire::value::json;
use brine_wire::{MinionId, PublicKey};
use tokio::sync::{oneshot, watch};

use super::ledger::Account;
use super::{Epochs, KeyState, KeyStore, Standing};
use crate::cluster::Catalog;
use crate::events::EventLog;
use crate::registry::Registry;

/// How often the sessions that have ended are forgotten.
pub(super) const SWEEP: Duration = Duration::from_secs(60);

/// Why nothing was saved.
type Outcome = Result<(), String>;

pub(super) enum Command {
    /// It runs once the changes before it are saved.
    Look(Box<dyn FnOnce(&KeyStore) + Send>),
    Change(Change, oneshot::Sender<Outcome>),
}

pub(super) enum Change {
    Present {
        id: MinionId,
        key: PublicKey,
        accept: bool,
        standing: watch::Sender<Standing>,
    },
    Settle(SettleKeys),
    /// The keys of a restored master lack no revocation.
    Confirm,
}

pub(super) struct Keeper {
    store: KeyStore,
    most_pending: usize,
    /// The sessions of each id, admitted or waiting.
    watchers: HashMap<MinionId, Vec<(PublicKey, watch::Sender<Standing>)>>,
    swept: Instant,
    accepted: watch::Sender<Arc<BTreeSet<MinionId>>>,
    pub(super) epochs: Epochs,
    catalog: Catalog,
    registry: Registry,
    events: EventLog,
}

impl Keeper {
    pub(super) fn new(
        store: KeyStore,
        most_pending: usize,
        catalog: &Catalog,
        registry: &Registry,
        events: &EventLog,
    ) -> (Self, watch::Receiver<Arc<BTreeSet<MinionId>>>) {
        catalog
            .set_keys(store.all().filter_map(|(id, account)| Some((id.clone(), account.decided?))));
        let (accepted, receiver) = watch::channel(Arc::new(store.epochs().into_keys().collect()));
        let epochs = Epochs(watch::Sender::new(store.epochs()));
        let (catalog, registry, events) = (catalog.clone(), registry.clone(), events.clone());
        (
            Self {
                store,
                most_pending,
                watchers: HashMap::new(),
                swept: Instant::now(),
                accepted,
                epochs,
                catalog,
                registry,
                events,
            },
            receiver,
        )
    }

    pub(super) fn handle(&mut self, group: Vec<Command>) {
        let (mut looks, mut outcomes, mut concerned) = (Vec::new(), Vec::new(), BTreeSet::new());
        for command in group {
            match command {
                Command::Look(look) => looks.push(look),
                Command::Change(change, reply) => {
                    outcomes.push((self.apply(change, &mut concerned), reply))
                }
            }
        }
        let saved = self.store.save().map_err(|error| format!("{error:#}"));
        match &saved {
            Ok(before) => {
                self.announce(before);
                concerned.extend(before.keys().cloned());
            }
            Err(error) => tracing::error!("no key can be changed: {error}"),
        }
        concerned.iter().for_each(|id| self.tell_sessions(id));
        for (outcome, reply) in outcomes {
            let _ = reply.send(saved.as_ref().map_err(Clone::clone).and(outcome));
        }
        looks.into_iter().for_each(|look| look(&self.store));
        if self.swept.elapsed() >= SWEEP {
            self.swept = Instant::now();
            self.watchers.retain(|_, watchers| {
                watchers.retain(|(_, watcher)| !watcher.is_closed());
                !watchers.is_empty()
            });
        }
    }

    fn apply(&mut self, change: Change, presented: &mut BTreeSet<MinionId>) -> Outcome {
        match change {
            Change::Present { id, key, accept, standing } => {
                let limit = self.most_pending;
                let is_new = self.store.get(&id).standing(key) == Standing::Unknown;
                if is_new && !accept && self.store.pending() >= limit {
                    return Err(format!(
                        "{limit} keys are waiting for acceptance; accept or delete some, or raise max_pending_keys"
                    ));
                }
                self.store.change(&id, |account| account.present(key, accept));
                self.watchers.entry(id.clone()).or_default().push((key, standing));
                presented.insert(id);
            }
            Change::Settle(SettleKeys { records, dismissed }) => {
                for (id, record) in records {
                    self.store.change(&id, |account| account.merge(record));
                }
                for (id, key) in dismissed {
                    self.store.change(&id, |account| account.dismiss(key));
                }
            }
            Change::Confirm => self.store.confirm().map_err(|error| format!("{error:#}"))?,
        }
        Ok(())
    }

    /// Runs before any session learns of a change, so the registry knows an epoch before it is used,
    /// and peers hear of a key before they hear of its inventories.
    fn announce(&mut self, before: &BTreeMap<MinionId, Account>) {
        let changes: Vec<_> =
            before.iter().map(|(id, before)| (id, before, self.store.get(id))).collect();
        self.catalog.set_keys(
            changes.iter().filter_map(|(id, _, now)| Some(((*id).clone(), now.decided?))),
        );
        let mut epochs = Vec::new();
        for (id, before, now) in changes {
            self.record(id, before, &now);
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

    /// Logs one account's change, and fires Salt's `salt/key` event for a decision.
    fn record(&self, id: &MinionId, before: &Account, now: &Account) {
        let fire = |act| {
            let mut body = json!({"result": true, "act": act, "id": id});
            if let Some(record) =
                now.decided.filter(|it| it.made > 0 && Some(*it) != before.decided)
            {
                let key = ReactionKey::first_at(Duration::from_micros(record.made));
                body["reaction_key"] = key.and(codec::encode(&record)).to_string().into();
                if Timestamp::now().since(Timestamp(record.made)) > LONGEST_DELAY {
                    body["history"] = true.into();
                }
            }
            self.events.publish("salt/key".into(), body)
        };
        for (state, key) in now.listed().filter(|entry| !before.listed().any(|old| old == *entry)) {
            let finger = key.fingerprint();
            match state {
                KeyState::Pending => {
                    tracing::info!("minion {id} waits for its key to be accepted: {finger}")
                }
                KeyState::Denied => tracing::warn!(
                    "minion {id} signed on with another key, which is denied: {finger}"
                ),
                KeyState::Accepted => {
                    tracing::info!("the key of minion {id} is accepted: {finger}");
                    fire("accept");
                }
                KeyState::Rejected => {
                    tracing::info!("the key of minion {id} is rejected: {finger}");
                    fire("reject");
                }
            }
        }
        let holds =
            |account: &Account| account.listed().any(|(state, _)| state != KeyState::Denied);
        if holds(before) && !holds(now) {
            tracing::info!("the key of minion {id} is deleted");
            fire("delete");
        }
    }

    fn tell_sessions(&mut self, id: &MinionId) {
        let Some(watchers) = self.watchers.get_mut(id) else { return };
        let account = self.store.get(id);
        watchers.retain(|(key, watcher)| {
            let standing = account.standing(*key);
            watcher.send_if_modified(|told| std::mem::replace(told, standing) != standing);
            standing != Standing::Unknown && !watcher.is_closed()
        });
        if watchers.is_empty() {
            self.watchers.remove(id);
        }
    }
}
