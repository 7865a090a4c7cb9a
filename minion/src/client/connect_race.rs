//! Staggered connection attempts, so that an unresponsive master does not delay the next one.

use std::collections::VecDeque;
use std::time::Duration;

use brine_transport::Address;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::sleep;

/// The longest that an attempt runs before the next one starts in parallel.
const HEAD_START: Duration = Duration::from_secs(1);

/// Dropping this cancels the attempts in progress.
pub(crate) struct ConnectRace<T, Start> {
    untried: VecDeque<Address>,
    head_start: Duration,
    start: Start,
    attempts: JoinSet<T>,
}

/// Lets a running attempt signal that the next one can start now.
pub(crate) struct HeadStart(Option<oneshot::Sender<()>>);

impl HeadStart {
    pub(crate) fn give_up(&mut self) {
        let _ = self.0.take().map(|signal| signal.send(()));
    }
}

impl<T, Try, Start> ConnectRace<T, Start>
where
    T: Send + 'static,
    Try: Future<Output = T> + Send + 'static,
    Start: FnMut(Address, HeadStart) -> Try,
{
    /// Every address is attempted within `window`, unless an earlier one succeeds.
    pub(crate) fn new(order: Vec<Address>, window: Duration, start: Start) -> Self {
        let head_start = HEAD_START.min(window / order.len().max(1) as u32);
        Self { untried: order.into(), head_start, start, attempts: JoinSet::new() }
    }

    /// Starts attempts until one finishes, and returns its result. Returns `None` once all have
    /// finished.
    pub(crate) async fn next(&mut self) -> Option<T> {
        while let Some(address) = self.untried.pop_front() {
            let (signal, given_up) = oneshot::channel();
            self.attempts.spawn((self.start)(address, HeadStart(Some(signal))));
            tokio::select! {
                biased;
                ended = self.attempts.join_next() => return ended?.ok(),
                Ok(()) = given_up => {}
                () = sleep(self.head_start) => {}
            }
        }
        self.attempts.join_next().await?.ok()
    }
}
