//! Exponential backoff for retries.

use std::time::Duration;

/// Delays that double up to 10 seconds. Each is jittered within the upper half of its range, so
/// that minions that lost their master together do not reconnect together.
#[derive(Debug)]
pub struct Backoff(Duration);

impl Backoff {
    const FIRST: Duration = Duration::from_millis(50);
    const MAX: Duration = Duration::from_secs(10);

    pub fn next_wait(&mut self) -> Duration {
        let wait = self.0.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.0 = (self.0 * 2).min(Self::MAX);
        wait
    }
}

impl Default for Backoff {
    fn default() -> Self {
        Self(Self::FIRST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_grow_to_ten_seconds_and_no_further_and_differ() {
        let mut backoff = Backoff::default();
        let waits: Vec<_> = (0..100).map(|_| backoff.next_wait()).collect();
        assert!(waits[0] <= Backoff::FIRST);
        assert!(waits[10..].iter().all(|wait| (5.0..=10.0).contains(&wait.as_secs_f64())));
        assert!(waits[10..].windows(2).any(|pair| pair[0] != pair[1]));
    }
}
