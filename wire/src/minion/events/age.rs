//! A clock for the age of stored events, which does not jump when the wall clock is set.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A sample of the host's monotonic (`steady`) and wall clocks, in microseconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockReading {
    /// Identifies the run. `steady` values are comparable only within one run.
    pub run: u64,
    pub steady: u64,
    /// Since 1970.
    pub wall: u64,
}

/// Counts microseconds since its creation, and never goes back. It follows the monotonic clock
/// within a run, and the wall clock between runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgeClock {
    last: ClockReading,
    elapsed: u64,
}

impl AgeClock {
    pub fn new(now: ClockReading) -> Self {
        Self { last: now, elapsed: 0 }
    }

    /// Advances the clock. A stale reading, as from a process that was paused, is ignored.
    #[must_use]
    pub fn advanced_to(self, now: ClockReading) -> Self {
        let passed = if self.is_same_run(now) {
            let Some(passed) = now.steady.checked_sub(self.last.steady) else { return self };
            passed
        } else {
            now.wall.saturating_sub(self.last.wall)
        };
        Self { last: now, elapsed: self.elapsed.saturating_add(passed) }
    }

    pub fn is_same_run(self, now: ClockReading) -> bool {
        self.last.run == now.run
    }

    pub fn elapsed(self) -> u64 {
        self.elapsed
    }

    /// The time since [`elapsed`](Self::elapsed) returned `then`.
    pub fn since(self, then: u64) -> Duration {
        Duration::from_micros(self.elapsed.saturating_sub(then))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wall_clock_counts_only_between_runs_and_only_forward() {
        let mut clock = AgeClock::new(ClockReading { run: 1, steady: 10, wall: 500 });
        let elapsed = [(1, 15, 9000), (1, 16, 100), (1, 12, 0), (2, 0, 130), (3, 99, 7)].map(
            |(run, steady, wall)| {
                clock = clock.advanced_to(ClockReading { run, steady, wall });
                clock.elapsed()
            },
        );
        assert_eq!(elapsed, [5, 6, 6, 36, 36]);
    }
}
