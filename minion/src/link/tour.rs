//! Trying masters in turn, without letting a silent one hold up the next.

use std::collections::VecDeque;
use std::time::Duration;

use brine_common::transport::Address;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::sleep;

/// The longest that a master has to itself before the next is tried beside it.
const HEAD_START: Duration = Duration::from_secs(1);

/// Dropping it ends the tries that are under way.
pub(super) struct Tour<T, Start> {
    untried: VecDeque<Address>,
    head_start: Duration,
    start: Start,
    tries: JoinSet<T>,
}

/// Lets a try that goes on say that the next need not wait for it.
pub(super) struct Turn(Option<oneshot::Sender<()>>);

impl Turn {
    pub(super) fn pass(&mut self) {
        let _ = self.0.take().map(|turn| turn.send(()));
    }
}

impl<T, Try, Start> Tour<T, Start>
where
    T: Send + 'static,
    Try: Future<Output = T> + Send + 'static,
    Start: FnMut(Address, Turn) -> Try,
{
    /// Every address is tried within `span`, unless an earlier one serves.
    pub(super) fn new(order: Vec<Address>, span: Duration, start: Start) -> Self {
        let head_start = HEAD_START.min(span / order.len().max(1) as u32);
        Self { untried: order.into(), head_start, start, tries: JoinSet::new() }
    }

    /// Starts tries until one ends. Returns `None` once all have.
    pub(super) async fn next(&mut self) -> Option<T> {
        while let Some(address) = self.untried.pop_front() {
            let (turn, passed) = oneshot::channel();
            self.tries.spawn((self.start)(address, Turn(Some(turn))));
            tokio::select! {
                biased;
                ended = self.tries.join_next() => return ended?.ok(),
                Ok(()) = passed => {}
                () = sleep(self.head_start) => {}
            }
        }
        self.tries.join_next().await?.ok()
    }
}
