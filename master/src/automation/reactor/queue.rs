//! A fair queue: round-robin between senders, and FIFO within each sender.

use std::collections::{BTreeMap, HashMap, VecDeque};

use brine_runtime::clock::Timestamp;

pub(super) struct FairQueue<T> {
    /// The non-empty queues. The one with the lowest key is served next.
    queues: BTreeMap<u64, Queue<T>>,
    /// Each sender's key in `queues`.
    turns: HashMap<String, u64>,
    last_turn: u64,
    len: usize,
}

struct Queue<T> {
    sender: String,
    items: VecDeque<(T, Timestamp)>,
}

/// The first item of one sender.
pub(super) struct Head<'a, T> {
    pub(super) sender: &'a str,
    pub(super) item: &'a T,
    pub(super) queued: Timestamp,
    /// How many items the sender has.
    pub(super) len: usize,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self { queues: BTreeMap::new(), turns: HashMap::new(), last_turn: 0, len: 0 }
    }
}

impl<T> FairQueue<T> {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn push(&mut self, sender: &str, item: T) {
        let item = (item, Timestamp::now());
        match self.turns.get(sender).and_then(|turn| self.queues.get_mut(turn)) {
            Some(queue) => queue.items.push_back(item),
            None => self.put_last(Queue { sender: sender.to_owned(), items: [item].into() }),
        }
        self.len += 1;
    }

    /// Pops the first item of the next eligible sender.
    pub(super) fn pop(&mut self, is_eligible: impl Fn(&str) -> bool) -> Option<T> {
        let (&turn, _) = self.queues.iter().find(|(_, queue)| is_eligible(&queue.sender))?;
        self.pop_at(turn)
    }

    pub(super) fn pop_from(&mut self, sender: &str) -> Option<T> {
        self.pop_at(*self.turns.get(sender)?)
    }

    /// Drops the older half of the longest queue, and returns the number of items dropped.
    pub(super) fn halve_longest(&mut self) -> usize {
        let longest = self.queues.values_mut().map(|it| &mut it.items).max_by_key(|it| it.len());
        let dropped = longest.map_or(0, |items| items.drain(..items.len() / 2).count());
        self.len -= dropped;
        dropped
    }

    pub(super) fn heads(&self) -> impl Iterator<Item = Head<'_, T>> {
        self.queues.values().filter_map(|Queue { sender, items }| {
            let (item, queued) = items.front()?;
            Some(Head { sender, item, queued: *queued, len: items.len() })
        })
    }

    /// The item at `index` in each sender's queue, if it has one, in round-robin order.
    pub(super) fn nth_of_each(&self, index: usize) -> impl Iterator<Item = (&str, &T)> {
        self.queues.values().filter_map(move |it| Some((&*it.sender, &it.items.get(index)?.0)))
    }

    fn pop_at(&mut self, turn: u64) -> Option<T> {
        let mut queue = self.queues.remove(&turn)?;
        let (item, _) = queue.items.pop_front()?;
        self.len -= 1;
        match queue.items.is_empty() {
            true => _ = self.turns.remove(&queue.sender),
            false => self.put_last(queue),
        }
        Some(item)
    }

    fn put_last(&mut self, queue: Queue<T>) {
        self.last_turn += 1;
        self.turns.insert(queue.sender.clone(), self.last_turn);
        self.queues.insert(self.last_turn, queue);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn senders_take_turns_and_a_skipped_one_keeps_its_items_in_order() {
        let mut queue = FairQueue::default();
        for item in ["a1", "a2", "a3", "a4", "b1", "b2", "c1"] {
            queue.push(&item[..1], item);
        }
        assert_eq!(queue.halve_longest(), 2);
        assert_eq!(queue.pop(|sender| sender != "a"), Some("b1"));
        let rest = Vec::from_iter(std::iter::from_fn(|| queue.pop(|_| true)));
        assert_eq!((rest, queue.len()), (vec!["a3", "c1", "b2", "a4"], 0));
    }
}
