//! Bounds the compilations that run at once.
//!
//! A compilation holds a core's permit until it first needs code, and from then on a Python
//! worker's instead. So code that hangs delays no pillar that has none.

use std::num::NonZero;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail};
use brine_pillar_python::Supervisor;
use brine_runtime::locked::Locked;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::content::python::{CancelOnDrop, Cancellation};

/// The longest wait for a worker. With the default `pillar_python_timeout`, the answer comes before
/// the minion gives up.
const MAX_WAIT: Duration = Duration::from_secs(80);

/// The transport's request limit bounds the number of waiters.
pub(super) struct Slots {
    cores: Arc<Semaphore>,
    workers: Arc<Semaphore>,
}

pub(super) struct Slot {
    permit: Mutex<Option<OwnedSemaphorePermit>>,
    worker: Worker,
    must_wait: AtomicBool,
    cancellation: Arc<Cancellation>,
}

/// How a slot gets its worker.
enum Worker {
    Held,
    IfFree(Arc<Semaphore>),
    WaitedInVain,
}

/// Dropping it stops the slot's code.
pub(super) struct SlotGuard {
    pub(super) slot: Arc<Slot>,
    _cancel: CancelOnDrop,
}

impl Slots {
    pub(super) fn new(workers: usize) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self { cores: Semaphore::new(cores).into(), workers: Semaphore::new(workers).into() }
    }

    pub(super) async fn acquire(&self, needs_worker: bool) -> SlotGuard {
        let core = || self.cores.clone().acquire_owned();
        let (permit, worker) = match needs_worker {
            false => (core().await, Worker::IfFree(self.workers.clone())),
            true => match timeout(MAX_WAIT, self.workers.clone().acquire_owned()).await {
                Ok(permit) => (permit, Worker::Held),
                Err(_) => (core().await, Worker::WaitedInVain),
            },
        };
        let (permit, cancel) = (Mutex::new(permit.ok()), CancelOnDrop::default());
        let slot = Slot { permit, worker, must_wait: false.into(), cancellation: cancel.0.clone() };
        SlotGuard { slot: slot.into(), _cancel: cancel }
    }
}

impl Slot {
    /// The compilation was stopped before it ran any code, because no worker was free.
    pub(super) fn must_wait(&self) -> bool {
        self.must_wait.load(Ordering::Relaxed)
    }
}

impl Supervisor for Slot {
    fn admit(&self) -> Result<()> {
        match &self.worker {
            Worker::Held => {}
            Worker::IfFree(workers) => {
                let permit = workers.clone().try_acquire_owned();
                self.must_wait.store(permit.is_err(), Ordering::Relaxed);
                *self.permit.locked() = Some(permit?);
            }
            Worker::WaitedInVain => {
                bail!("all of pillar_python_workers were busy for {} s", MAX_WAIT.as_secs())
            }
        }
        Ok(())
    }

    fn check_cancelled(&self) -> Result<()> {
        self.cancellation.check_cancelled()
    }
}
