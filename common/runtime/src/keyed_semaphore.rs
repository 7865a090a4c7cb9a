//! One semaphore per key, which exists only while it is held or awaited.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::locked::Locked;

pub struct KeyedSemaphore<Key> {
    permits: usize,
    semaphores: Mutex<HashMap<Key, Weak<Semaphore>>>,
}

impl<Key: Eq + Hash> KeyedSemaphore<Key> {
    pub fn new(permits: usize) -> Self {
        Self { permits, semaphores: Mutex::default() }
    }

    /// Acquires a permit. Waiters for the same key are served in FIFO order.
    pub async fn acquire(&self, key: Key) -> OwnedSemaphorePermit {
        self.semaphore(key).acquire_owned().await.expect("it is never closed")
    }

    fn semaphore(&self, key: Key) -> Arc<Semaphore> {
        let mut all = self.semaphores.locked();
        if let Some(semaphore) = all.get(&key).and_then(Weak::upgrade) {
            return semaphore;
        }
        if all.len() == all.capacity() {
            all.retain(|_, semaphore| semaphore.strong_count() > 0);
        }
        let semaphore = Arc::new(Semaphore::new(self.permits));
        all.insert(key, Arc::downgrade(&semaphore));
        semaphore
    }
}
