//! The connected minion daemons, accepted or not, that must be notified when the master key is
//! rotated.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use brine_runtime::locked::Locked;
use brine_transport::Sender;
use brine_wire::types::rotation::{KeyChange, KeyVersion};
use brine_wire::{MinionId, ToMinion};
use futures_util::future::join_all;
use tokio::time::timeout;

const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
pub(crate) struct KeyListeners(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    last_id: u64,
    listeners: HashMap<u64, Listener>,
}

struct Listener {
    id: MinionId,
    sender: Sender<ToMinion>,
    /// The newest key that the minion has. `None` if its release does not support rotation.
    known: Option<KeyVersion>,
}

/// Keeps a session registered until dropped.
pub(super) struct KeyListenerGuard(KeyListeners, u64);

impl KeyListeners {
    pub(super) fn add(
        &self,
        id: MinionId,
        sender: Sender<ToMinion>,
        known: Option<KeyVersion>,
    ) -> KeyListenerGuard {
        let mut table = self.0.locked();
        table.last_id += 1;
        let number = table.last_id;
        table.listeners.insert(number, Listener { id, sender, known });
        KeyListenerGuard(self.clone(), number)
    }

    /// Sends the new key to the minions that do not have it. Returns all that have it afterwards.
    pub(crate) async fn announce(&self, change: KeyChange) -> Vec<MinionId> {
        let version = change.version;
        let behind = self.select(|number, listener| {
            listener.known.filter(|known| *known < version)?;
            Some((number, listener.sender.clone()))
        });
        let send = async |(number, sender): (u64, Sender<ToMinion>)| {
            if let Ok(Ok(())) = timeout(REPLY_TIMEOUT, sender.call(change.clone())).await
                && let Some(listener) = self.0.locked().listeners.get_mut(&number)
            {
                listener.known = listener.known.max(Some(version));
            }
        };
        join_all(behind.into_iter().map(send)).await;
        self.select(|_, listener| (listener.known >= Some(version)).then(|| listener.id.clone()))
    }

    /// The minions whose release does not support rotation.
    pub(crate) fn without_rotation_support(&self) -> BTreeSet<MinionId> {
        BTreeSet::from_iter(self.select(|_, it| it.known.is_none().then(|| it.id.clone())))
    }

    fn select<T>(&self, pick: impl Fn(u64, &Listener) -> Option<T>) -> Vec<T> {
        self.0.locked().listeners.iter().filter_map(|(number, it)| pick(*number, it)).collect()
    }
}

impl Drop for KeyListenerGuard {
    fn drop(&mut self) {
        self.0.0.locked().listeners.remove(&self.1);
    }
}
