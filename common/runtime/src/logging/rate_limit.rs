//! Rate-limits log lines per call site, and summarises the suppressed ones. The caller supplies the
//! time.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::line::Line;

/// In its first window a call site may write this many lines, and this many identical ones in a
/// row.
const LINES: u32 = 20;
const REPEATS: u32 = 5;
const FIRST_WINDOW: Duration = Duration::from_secs(10);

/// A continuing flood gets one summary per window of this length.
const LATER_WINDOW: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct RateLimiter {
    origins: HashMap<String, Window>,
    is_polled: bool,
}

struct Window {
    began: Instant,
    length: Duration,
    last: Line,
    written: u32,
    repeats: u32,
    suppressed: u64,
}

impl RateLimiter {
    /// Whether the line should be written.
    pub(super) fn admit(&mut self, line: &Line, now: Instant) -> bool {
        let fresh = || Window::new(line.clone(), now);
        let window = self.origins.entry(line.origin.clone()).or_insert_with(fresh);
        if window.suppressed == 0 && window.is_over(now) {
            *window = fresh();
        }
        let repeats = if window.last.message == line.message { window.repeats + 1 } else { 1 };
        let is_admitted = window.written < LINES && repeats <= REPEATS;
        if is_admitted {
            (window.written, window.repeats) = (window.written + 1, repeats);
        } else {
            window.suppressed += 1;
        }
        window.last = line.clone();
        is_admitted
    }

    /// True if nobody is polling yet. The caller must then call [`poll`](Self::poll) until it
    /// returns false.
    pub(super) fn needs_polling(&mut self) -> bool {
        !std::mem::replace(&mut self.is_polled, true)
    }

    /// Returns the summaries of the windows that have ended, and whether polling must continue.
    pub(super) fn poll(&mut self, now: Instant) -> (Vec<Line>, bool) {
        let mut summaries = Vec::new();
        for window in self.origins.values_mut().filter(|window| window.is_over(now)) {
            if let Some(summary) = window.summary(now) {
                summaries.push(summary);
                (window.began, window.length, window.suppressed) = (now, LATER_WINDOW, 0);
            }
        }
        self.is_polled = self.origins.values().any(|window| window.suppressed > 0);
        (summaries, self.is_polled)
    }

    pub(super) fn close(self, now: Instant) -> Vec<Line> {
        self.origins.values().filter_map(|window| window.summary(now)).collect()
    }
}

impl Window {
    fn new(last: Line, began: Instant) -> Self {
        Self { began, length: FIRST_WINDOW, last, written: 0, repeats: 0, suppressed: 0 }
    }

    fn is_over(&self, now: Instant) -> bool {
        now >= self.began + self.length
    }

    fn summary(&self, now: Instant) -> Option<Line> {
        let (count, seconds) = (self.suppressed, (now - self.began).as_secs().max(1));
        let message = format!("{count} more in {seconds} s like: {}", self.last.message);
        (count > 0).then(|| Line { count: Some(count), ..Line::new(self.last.level, message) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(origin: &str, message: impl ToString) -> Line {
        Line { origin: origin.into(), ..Line::new(tracing::Level::WARN, message.to_string()) }
    }

    #[test]
    fn a_flood_is_summarised_without_suppressing_other_lines() {
        let (mut limiter, start) = (RateLimiter::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        assert_eq!((0..100).filter(|n| limiter.admit(&line("a", n), start)).count(), 20);
        assert_eq!((0..100).filter(|_| limiter.admit(&line("b", "same"), start)).count(), 5);
        assert!(limiter.admit(&line("b", "other"), start) && limiter.admit(&line("c", 1), start));
        assert!(limiter.poll(at(9)).0.is_empty());

        let (summaries, has_more) = limiter.poll(at(10));
        let mut counts = Vec::from_iter(summaries.iter().map(|line| line.count));
        counts.sort();
        assert_eq!((counts, has_more), (vec![Some(80), Some(95)], false));
        assert!(!limiter.admit(&line("a", "still"), at(30)));
        assert_eq!(limiter.poll(at(70)).0[0].message, "1 more in 60 s like: still");
        assert!(limiter.admit(&line("a", "later"), at(131)));
    }
}
