//! A circuit breaker that suspends a rule for a source that triggers it too often.

use std::collections::HashMap;
use std::time::Duration;

/// The window over which reactions are counted. It uses event timestamps, so reading a backlog
/// quickly is not a storm.
pub(super) const WINDOW: Duration = Duration::from_secs(600);

/// The limit on minions that are counted separately. Events also carry the ids of unauthenticated
/// clients.
const MAX_MINIONS: usize = 100_000;

/// The counter that an event is charged to: its minion's, so that one minion's storm does not
/// affect others, or the shared one for `None`.
pub(super) type Source<'a> = Option<&'a str>;

#[derive(Default)]
pub(super) struct Breaker {
    minions: HashMap<String, Window>,
    shared: Window,
    last_sweep: Duration,
}

#[derive(Default)]
struct Window {
    start: Duration,
    count: usize,
}

impl Breaker {
    pub(super) fn is_tripped(&mut self, source: Source, time: Duration, limit: usize) -> bool {
        self.window(source, time).count > limit
    }

    /// Counts reactions, and returns whether they are within the limit.
    pub(super) fn admit(
        &mut self,
        source: Source,
        time: Duration,
        reactions: usize,
        limit: usize,
    ) -> bool {
        let window = self.window(source, time);
        window.count += reactions;
        window.count <= limit
    }

    fn window(&mut self, source: Source, time: Duration) -> &mut Window {
        if self.minions.len() >= MAX_MINIONS && time >= self.last_sweep + WINDOW {
            self.minions.retain(|_, window| time < window.start + WINDOW);
            self.last_sweep = time;
        }
        let has_room =
            |id: &&str| self.minions.len() < MAX_MINIONS || self.minions.contains_key(*id);
        let window = match source.filter(has_room) {
            Some(id) => self.minions.entry(id.to_owned()).or_default(),
            None => &mut self.shared,
        };
        if time >= window.start + WINDOW {
            *window = Window { start: time, count: 0 };
        }
        window
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_is_cut_off_alone_until_its_window_ends_and_cannot_go_back_in_time() {
        let (mut breaker, start) = (Breaker::default(), 10 * WINDOW);
        assert!(breaker.admit(Some("a"), start, 3, 3));
        assert!(!breaker.is_tripped(Some("a"), start, 3));
        assert!(!breaker.admit(Some("a"), start + WINDOW / 2, 1, 3));
        assert!(breaker.is_tripped(Some("a"), WINDOW, 3));
        assert!(breaker.admit(Some("b"), start, 3, 3) && breaker.admit(None, start, 3, 3));
        assert!(breaker.admit(Some("a"), start + WINDOW, 3, 3));
    }
}
