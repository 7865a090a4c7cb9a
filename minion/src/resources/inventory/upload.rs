//! The state machine for the minion's side of one registration. It decides which call to make next.

use std::collections::VecDeque;

use brine_wire::minion::register::{Refusal, RegisterReply};

use super::file::ChunkEntry;

const MAX_IN_FLIGHT_CALLS: usize = 128;

/// No further chunk body is sent while this many body bytes are in flight.
const MAX_IN_FLIGHT_BYTES: u64 = 2 << 20;

/// One call to make.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    Offer(usize),
    Body(usize),
    Final,
}

#[derive(Debug, Default)]
pub(super) struct Upload {
    offered: usize,
    /// The chunks whose bodies the master has asked for.
    wanted: VecDeque<usize>,
    /// The calls that await replies, oldest first, each with the size of its body.
    in_flight: VecDeque<(Step, u64)>,
    committed: bool,
}

impl Upload {
    /// Returns the next call to make, if any. `chunks` are those read so far, and `is_complete`
    /// means that no more will follow.
    pub(super) fn poll_step(&mut self, chunks: &[ChunkEntry], is_complete: bool) -> Option<Step> {
        let body_bytes: u64 = self.in_flight.iter().map(|(_, bytes)| bytes).sum();
        let (step, bytes) = match self.wanted.front() {
            _ if self.in_flight.len() >= MAX_IN_FLIGHT_CALLS || self.committed => return None,
            Some(_) if body_bytes >= MAX_IN_FLIGHT_BYTES => return None,
            Some(&index) => {
                self.wanted.pop_front();
                (Step::Body(index), chunks[index].len.into())
            }
            None if self.offered < chunks.len() => {
                self.offered += 1;
                (Step::Offer(self.offered - 1), 0)
            }
            None if is_complete && self.in_flight.is_empty() => (Step::Final, 0),
            None => return None,
        };
        self.in_flight.push_back((step, bytes));
        Some(step)
    }

    /// Repeats the last offer, to show the master that a slow source is still making progress.
    pub(super) fn poll_keepalive(&mut self) -> Option<Step> {
        let step = Step::Offer(self.offered.checked_sub(1).filter(|_| self.in_flight.is_empty())?);
        self.in_flight.push_back((step, 0));
        Some(step)
    }

    /// Handles the reply to the oldest call in flight. A refusal ends the upload.
    pub(super) fn handle_reply(&mut self, reply: RegisterReply) -> Result<(), Refusal> {
        match (self.in_flight.pop_front().map(|(step, _)| step), reply) {
            (_, RegisterReply::Refused(refusal)) => return Err(refusal),
            (Some(Step::Offer(index)), RegisterReply::SendBody) => self.wanted.push_back(index),
            (Some(Step::Offer(_) | Step::Body(_)), RegisterReply::Stored) => {}
            (Some(Step::Final), RegisterReply::Committed) => self.committed = true,
            // The master has lost chunks that it had. A new upload offers them all again to find
            // out which.
            _ => return Err(Refusal::Gap { expected: 0 }),
        }
        Ok(())
    }

    pub(super) fn is_committed(&self) -> bool {
        self.committed
    }
}

#[cfg(test)]
mod tests {
    use brine_wire::{ChunkHash, ChunkRef};

    use super::*;

    fn chunks(count: usize, len: u32) -> Vec<ChunkEntry> {
        vec![
            ChunkEntry {
                name: ChunkRef { hash: ChunkHash([0; 32]), records: 1 },
                len,
                offset: 0,
                checksum: 0
            };
            count
        ]
    }

    fn steps(upload: &mut Upload, chunks: &[ChunkEntry], is_complete: bool) -> Vec<Step> {
        std::iter::from_fn(|| upload.poll_step(chunks, is_complete)).collect()
    }

    #[test]
    fn only_missing_bodies_are_sent_and_the_final_call_waits_for_all() {
        let (mut upload, chunks) = (Upload::default(), chunks(2, 100));
        assert_eq!(steps(&mut upload, &chunks[..1], false), [Step::Offer(0)]);
        assert_eq!(steps(&mut upload, &chunks, true), [Step::Offer(1)]);
        upload.handle_reply(RegisterReply::SendBody).unwrap();
        upload.handle_reply(RegisterReply::Stored).unwrap();
        assert_eq!(steps(&mut upload, &chunks, true), [Step::Body(0)]);
        upload.handle_reply(RegisterReply::Stored).unwrap();
        assert_eq!(steps(&mut upload, &chunks, false), []);
        assert_eq!(steps(&mut upload, &chunks, true), [Step::Final]);
        upload.handle_reply(RegisterReply::Committed).unwrap();
        assert!(upload.is_committed());
    }

    #[test]
    fn calls_are_pipelined_within_a_bound() {
        let (mut upload, chunks) = (Upload::default(), chunks(1000, 1 << 20));
        assert_eq!(steps(&mut upload, &chunks, true).len(), MAX_IN_FLIGHT_CALLS);
        (0..MAX_IN_FLIGHT_CALLS)
            .for_each(|_| upload.handle_reply(RegisterReply::SendBody).unwrap());
        assert_eq!(steps(&mut upload, &chunks, true), [Step::Body(0), Step::Body(1)]);
        upload.handle_reply(RegisterReply::Stored).unwrap();
        assert_eq!(steps(&mut upload, &chunks, true), [Step::Body(2)]);
    }
}
