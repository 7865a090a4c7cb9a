//! Limits how many checks run at once, so that signing in cannot take the CPU from jobs.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use brine_runtime::daemon::blocking;
use brine_runtime::keyed_semaphore::KeyedSemaphore;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::outcome::Refusal;

/// The longest that an attempt waits in one queue.
pub(crate) const MAX_WAIT: Duration = Duration::from_secs(30);

/// An IPv4 address, or an IPv6 /48, which one customer may have to themselves.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Network(pub(crate) IpAddr);

impl Network {
    pub(crate) fn of(address: IpAddr) -> Self {
        match address.to_canonical() {
            IpAddr::V6(v6) => Self(Ipv6Addr::from_bits(v6.to_bits() >> 80 << 80).into()),
            v4 => Self(v4),
        }
    }
}

pub(crate) struct Slots {
    all: Arc<Semaphore>,
    /// A network has or awaits at most half of the slots, so networks take turns.
    by_network: KeyedSemaphore<Network>,
}

impl Slots {
    pub(crate) fn new(count: usize) -> Self {
        let by_network = KeyedSemaphore::new(count.div_ceil(2));
        Self { all: Arc::new(Semaphore::new(count)), by_network }
    }

    /// Runs `work` on a thread. It keeps its slot to the end, even if the caller goes away.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        network: Network,
        work: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let acquire = async {
            (self.by_network.acquire(network).await, self.all.clone().acquire_owned().await)
        };
        let permits = timeout(MAX_WAIT, acquire).await.map_err(|_| Refusal::BUSY)?;
        let outcome = blocking(move || {
            let _permits = permits;
            work()
        })
        .await;
        if let Err(Refusal::Unavailable(why)) = &outcome {
            tracing::error!("cannot check a sign-in: {why}");
        }
        outcome
    }
}
