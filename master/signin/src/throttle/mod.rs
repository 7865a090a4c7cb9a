//! Slows the guessing of passwords. Nobody is locked out: after some failures, attempts wait their
//! turn, and each failure delays the next turn.
//!
//! An attempt passes the queue of its user on its network. Unless the user has signed in from that
//! network before, it also passes the user's queue and the network's. So guesses from elsewhere
//! never delay a user in a usual place, and nor do guesses at other names through a shared proxy.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use brine_runtime::locked::Locked;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep_until, timeout};

use crate::digest::{Digest, digest};
use crate::outcome::Refusal;
use crate::recent::Recent;
use crate::slots::{MAX_WAIT, Network};

const MAX_QUEUES: usize = 16_384;
const MAX_FAILURES: u32 = 100;
/// One failure is forgotten in this time.
const DECAY: Duration = Duration::from_secs(10);
/// How long a network counts as a usual one after a sign-in from it.
const USUAL_FOR: Duration = Duration::from_secs(30 * 24 * 60 * 60);
/// No failure is answered sooner, which hides how far the check got.
const MIN_FAILURE_TIME: Duration = Duration::from_millis(200);
const MAX_FAILURE_DELAY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
struct Pace {
    free_failures: u32,
    /// The time between turns, which ten further failures reach.
    max_interval: Duration,
}

const USER: Pace = Pace { free_failures: 5, max_interval: Duration::from_millis(500) };
const NETWORK: Pace = Pace { free_failures: 20, max_interval: Duration::from_millis(100) };

pub(crate) struct Throttle {
    queues: Mutex<HashMap<Digest, Arc<Queue>>>,
    usual: Recent<()>,
}

/// Leave to check one password. It counts as a failure unless it [succeeds](Self::succeed), so
/// hanging up early gains nothing.
pub(crate) struct Turn<'a> {
    throttle: &'a Throttle,
    key: Digest,
    pub(crate) is_usual: bool,
    began: Instant,
    /// Each queue that was passed, with the delay that this turn added to it.
    passed: Vec<(Arc<Queue>, Duration)>,
    /// One user's attempts from one network are checked one at a time.
    _head: OwnedSemaphorePermit,
}

impl Throttle {
    pub(crate) fn new() -> Self {
        Self { queues: Mutex::default(), usual: Recent::new() }
    }

    pub(crate) async fn wait_for_turn(
        &self,
        source: &str,
        user: &str,
        network: Network,
    ) -> Result<Turn<'_>, Refusal> {
        let (user, network) = (user.to_lowercase(), network.0.to_string());
        let key = digest(&[source, &user, &network]);
        let wait = async {
            let own = self.queue(key, USER);
            let (head, delay) = own.pass().await?;
            let mut passed = vec![(own, delay)];
            let is_usual = self.usual.get(&key).is_some();
            if !is_usual {
                let shared = [(digest(&[source, &user]), USER), (digest(&[&network]), NETWORK)];
                for (key, pace) in shared {
                    let queue = self.queue(key, pace);
                    let (_, delay) = queue.pass().await?;
                    passed.push((queue, delay));
                }
            }
            Ok(Turn { throttle: self, key, is_usual, began: Instant::now(), passed, _head: head })
        };
        timeout(MAX_WAIT, wait).await.unwrap_or(Err(Refusal::BUSY))
    }

    /// If the table is full, the half with the fewest failures is dropped, except queues in use. To
    /// erase a name's failures, a guesser would have to fail as often with thousands of others.
    fn queue(&self, key: Digest, pace: Pace) -> Arc<Queue> {
        let mut queues = self.queues.locked();
        if queues.len() >= MAX_QUEUES {
            let idle = queues.iter().filter(|(_, queue)| Arc::strong_count(queue) == 1);
            let mut idle = Vec::from_iter(idle.map(|(key, queue)| (queue.failures(), *key)));
            idle.sort_unstable();
            idle.iter().take(MAX_QUEUES / 2).for_each(|(_, key)| _ = queues.remove(key));
        }
        queues.entry(key).or_insert_with(|| Arc::new(Queue::new(pace))).clone()
    }
}

impl Turn<'_> {
    /// Takes back this turn's own failure. Others' stay, or a guesser could clear them with an
    /// account of their own.
    pub(crate) fn succeed(self) {
        for (queue, delay) in &self.passed {
            let mut state = queue.state.locked();
            state.failures = state.failures.saturating_sub(1);
            state.next_turn -= *delay;
        }
        self.throttle.usual.insert(self.key, (), USUAL_FOR);
    }

    /// Ends the turn, and waits until the failure may be answered. That is later when the queues
    /// are long, which keeps clients that guess in a loop out of them for most of the time.
    pub(crate) async fn fail(self) {
        let backlog = self.passed.iter().map(|(queue, _)| queue.backlog()).max();
        let delay = (4 * backlog.unwrap_or_default()).min(MAX_FAILURE_DELAY);
        let answer_at = self.began + MIN_FAILURE_TIME + delay;
        drop(self);
        sleep_until(answer_at).await;
    }
}

struct Queue {
    pace: Pace,
    head: Arc<Semaphore>,
    state: Mutex<State>,
}

struct State {
    failures: u32,
    decayed_at: Instant,
    next_turn: Instant,
}

impl Queue {
    fn new(pace: Pace) -> Self {
        let now = Instant::now();
        let state = Mutex::new(State { failures: 0, decayed_at: now, next_turn: now });
        Self { pace, head: Arc::new(Semaphore::new(1)), state }
    }

    fn failures(&self) -> u32 {
        let mut state = self.state.locked();
        let forgotten = (state.decayed_at.elapsed().as_secs() / DECAY.as_secs()) as u32;
        state.failures = state.failures.saturating_sub(forgotten);
        state.decayed_at += DECAY * forgotten;
        state.failures
    }

    fn interval(&self) -> Duration {
        let excess = self.failures().saturating_sub(self.pace.free_failures);
        self.pace.max_interval * excess.min(10) / 10
    }

    /// How long the other attempts in this queue take if they all fail.
    fn backlog(self: &Arc<Self>) -> Duration {
        // The table and the caller each hold a reference too.
        self.interval() * Arc::strong_count(self).saturating_sub(2) as u32
    }

    /// Waits for the next turn, and counts a failure. Returns the place at the head of the queue,
    /// and the delay of the turn after.
    async fn pass(self: &Arc<Self>) -> Result<(OwnedSemaphorePermit, Duration), Refusal> {
        if self.backlog() > MAX_WAIT {
            return Err(Refusal::BUSY);
        }
        let head = self.head.clone().acquire_owned().await.expect("it is never closed");
        let next_turn = self.state.locked().next_turn;
        if Instant::now() < next_turn {
            sleep_until(next_turn).await;
        }
        let delay = self.interval();
        let mut state = self.state.locked();
        state.failures = MAX_FAILURES.min(state.failures + 1);
        state.next_turn = Instant::now() + delay;
        Ok((head, delay))
    }
}

#[cfg(test)]
mod tests;
