//! Counters of queued bytes, which bound every queue of the transport.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The fixed cost per item, so that a flood of empty items is bounded too.
const OVERHEAD: usize = 128;

pub(super) fn cost(bytes: usize) -> usize {
    bytes + OVERHEAD
}

/// The bytes in one queue. They also count towards its parent's, if it has one.
#[derive(Debug, Default)]
pub(super) struct Gauge {
    bytes: AtomicUsize,
    parent: Option<Arc<Gauge>>,
}

impl Gauge {
    pub(super) fn within(parent: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self { bytes: AtomicUsize::new(0), parent: Some(parent.clone()) })
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    pub(super) fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        let cost = cost(bytes);
        for gauge in self.with_parent() {
            gauge.bytes.fetch_add(cost, Ordering::Relaxed);
        }
        Charge { gauge: self.clone(), cost }
    }

    fn with_parent(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.parent.as_deref())
    }
}

/// A guard that counts bytes in a gauge until it is dropped.
#[derive(Debug)]
pub(super) struct Charge {
    gauge: Arc<Gauge>,
    cost: usize,
}

impl Drop for Charge {
    fn drop(&mut self) {
        for gauge in self.gauge.with_parent() {
            gauge.bytes.fetch_sub(self.cost, Ordering::Relaxed);
        }
    }
}
