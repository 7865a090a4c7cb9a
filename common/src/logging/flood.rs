//! Tells when one place in the code floods the log, and counts its lines instead. It is given the time.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::line::Line;

/// In its first span a place may write this many lines, and this many in a row that are the same.
const LINES: u32 = 20;
const REPEATS: u32 = 5;
const FIRST_SPAN: Duration = Duration::from_secs(10);

/// A flood that goes on gets one line in each of these.
const LATER_SPAN: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Floods {
    origins: HashMap<String, Span>,
    is_polled: bool,
}

struct Span {
    began: Instant,
    length: Duration,
    last: Line,
    written: u32,
    repeats: u32,
    held_back: u64,
}

impl Floods {
    /// Whether the line is to be written.
    pub(super) fn admit(&mut self, line: &Line, now: Instant) -> bool {
        let fresh = || Span::new(line.clone(), now);
        let span = self.origins.entry(line.origin.clone()).or_insert_with(fresh);
        if span.held_back == 0 && span.is_over(now) {
            *span = fresh();
        }
        let repeats = if span.last.message == line.message { span.repeats + 1 } else { 1 };
        let is_admitted = span.written < LINES && repeats <= REPEATS;
        if is_admitted {
            (span.written, span.repeats) = (span.written + 1, repeats);
        } else {
            span.held_back += 1;
        }
        span.last = line.clone();
        is_admitted
    }

    /// Whether nobody calls [`poll`](Self::poll) yet. The caller then must, until it says to stop.
    pub(super) fn needs_polling(&mut self) -> bool {
        !std::mem::replace(&mut self.is_polled, true)
    }

    /// The summaries that are due, and whether more will be.
    pub(super) fn poll(&mut self, now: Instant) -> (Vec<Line>, bool) {
        let mut due = Vec::new();
        for span in self.origins.values_mut().filter(|span| span.is_over(now)) {
            if let Some(summary) = span.summary(now) {
                due.push(summary);
                (span.began, span.length, span.held_back) = (now, LATER_SPAN, 0);
            }
        }
        self.is_polled = self.origins.values().any(|span| span.held_back > 0);
        (due, self.is_polled)
    }

    pub(super) fn close(self, now: Instant) -> Vec<Line> {
        self.origins.values().filter_map(|span| span.summary(now)).collect()
    }
}

impl Span {
    fn new(last: Line, began: Instant) -> Self {
        Self { began, length: FIRST_SPAN, last, written: 0, repeats: 0, held_back: 0 }
    }

    fn is_over(&self, now: Instant) -> bool {
        now >= self.began + self.length
    }

    fn summary(&self, now: Instant) -> Option<Line> {
        let (count, seconds) = (self.held_back, (now - self.began).as_secs().max(1));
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
    fn a_flood_is_counted_holds_up_no_other_line_and_ends() {
        let (mut floods, start) = (Floods::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        assert_eq!((0..100).filter(|n| floods.admit(&line("a", n), start)).count(), 20);
        assert_eq!((0..100).filter(|_| floods.admit(&line("b", "same"), start)).count(), 5);
        assert!(floods.admit(&line("b", "other"), start) && floods.admit(&line("c", 1), start));
        assert!(floods.poll(at(9)).0.is_empty());

        let (due, goes_on) = floods.poll(at(10));
        let mut counts = Vec::from_iter(due.iter().map(|line| line.count));
        counts.sort();
        assert_eq!((counts, goes_on), (vec![Some(80), Some(95)], false));
        assert!(!floods.admit(&line("a", "still"), at(30)));
        assert_eq!(floods.poll(at(70)).0[0].message, "1 more in 60 s like: still");
        assert!(floods.admit(&line("a", "later"), at(131)));
    }
}
