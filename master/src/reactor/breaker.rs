//! Cuts one rule off for a while from whatever sets it off too often.

use std::collections::HashMap;
use std::time::Duration;

/// Reactions are counted for this long, by the times of their events. So a backlog that is read in
/// one go is no storm.
pub(super) const WINDOW: Duration = Duration::from_secs(600);

/// How many minions are counted apart. Ids of strangers occur in events too.
const MINIONS: usize = 100_000;

/// Whose count an event goes to: a minion's, so that its storm silences no other, or the common one.
pub(super) type Source<'a> = Option<&'a str>;

#[derive(Default)]
pub(super) struct Breaker {
    minions: HashMap<String, Window>,
    common: Window,
    swept: Duration,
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
        if self.minions.len() >= MINIONS && time >= self.swept + WINDOW {
            self.minions.retain(|_, window| time < window.start + WINDOW);
            self.swept = time;
        }
        let has_place = |id: &&str| self.minions.len() < MINIONS || self.minions.contains_key(*id);
        let window = match source.filter(has_place) {
            Some(id) => self.minions.entry(id.to_owned()).or_default(),
            None => &mut self.common,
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
