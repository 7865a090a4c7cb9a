//! The time by which stored events age, which does not jump when the wall clock is set.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// One look at a host's clocks, in microseconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    /// Readings of the same run have comparable `steady` values.
    pub run: u64,
    pub steady: u64,
    /// Since 1970.
    pub wall: u64,
}

/// Counts microseconds since it was made, and never goes back. Within a run it follows the steady
/// clock. Between two runs only the wall clock can say how long the pause was.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgeClock {
    last: Reading,
    elapsed: u64,
}

impl AgeClock {
    pub fn new(now: Reading) -> Self {
        Self { last: now, elapsed: 0 }
    }

    /// A reading from before the last one, by a process that was held up, changes nothing.
    #[must_use]
    pub fn at(self, now: Reading) -> Self {
        let passed = if self.is_of_run(now) {
            let Some(passed) = now.steady.checked_sub(self.last.steady) else { return self };
            passed
        } else {
            now.wall.saturating_sub(self.last.wall)
        };
        Self { last: now, elapsed: self.elapsed.saturating_add(passed) }
    }

    pub fn is_of_run(self, now: Reading) -> bool {
        self.last.run == now.run
    }

    pub fn elapsed(self) -> u64 {
        self.elapsed
    }

    /// The age of what was stored when [`elapsed`](Self::elapsed) was `then`.
    pub fn since(self, then: u64) -> Duration {
        Duration::from_micros(self.elapsed.saturating_sub(then))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wall_clock_counts_only_between_runs_and_only_forward() {
        let mut clock = AgeClock::new(Reading { run: 1, steady: 10, wall: 500 });
        let elapsed = [(1, 15, 9000), (1, 16, 100), (1, 12, 0), (2, 0, 130), (3, 99, 7)].map(
            |(run, steady, wall)| {
                clock = clock.at(Reading { run, steady, wall });
                clock.elapsed()
            },
        );
        assert_eq!(elapsed, [5, 6, 6, 36, 36]);
    }
}
