//! The minion's side of one registration, as a state machine: which call comes next.

use std::collections::VecDeque;

use brine_wire::register::{Refusal, RegisterReply};

use super::edition::Placed;

/// The most calls that are unanswered at once.
const CALLS: usize = 128;

/// No body is sent while this many bytes of bodies are unanswered.
const BODY_BYTES: u64 = 2 << 20;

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
    /// In the order in which their replies are handled, each with the size of its body.
    unanswered: VecDeque<(Step, u64)>,
    committed: bool,
}

impl Upload {
    /// `chunks` are those that the source has given so far, and `whole` says that there are no more.
    pub(super) fn poll_step(&mut self, chunks: &[Placed], whole: bool) -> Option<Step> {
        let body_bytes: u64 = self.unanswered.iter().map(|(_, bytes)| bytes).sum();
        let (step, bytes) = match self.wanted.front() {
            _ if self.unanswered.len() >= CALLS || self.committed => return None,
            Some(_) if body_bytes >= BODY_BYTES => return None,
            Some(&index) => {
                self.wanted.pop_front();
                (Step::Body(index), chunks[index].len.into())
            }
            None if self.offered < chunks.len() => {
                self.offered += 1;
                (Step::Offer(self.offered - 1), 0)
            }
            None if whole && self.unanswered.is_empty() => (Step::Final, 0),
            None => return None,
        };
        self.unanswered.push_back((step, bytes));
        Some(step)
    }

    /// A repeat of the last offer, which shows the master that a slow source is still at work.
    pub(super) fn poll_sign_of_life(&mut self) -> Option<Step> {
        let step = Step::Offer(self.offered.checked_sub(1).filter(|_| self.unanswered.is_empty())?);
        self.unanswered.push_back((step, 0));
        Some(step)
    }

    /// Takes the reply to the oldest unanswered call. After a refusal the upload is over.
    pub(super) fn handle_reply(&mut self, reply: RegisterReply) -> Result<(), Refusal> {
        match (self.unanswered.pop_front().map(|(step, _)| step), reply) {
            (_, RegisterReply::Refused(refusal)) => return Err(refusal),
            (Some(Step::Offer(index)), RegisterReply::SendBody) => self.wanted.push_back(index),
            (Some(Step::Offer(_) | Step::Body(_)), RegisterReply::Stored) => {}
            (Some(Step::Final), RegisterReply::Committed) => self.committed = true,
            // The master has lost what it had. Offering again finds out what.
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

    fn chunks(count: usize, len: u32) -> Vec<Placed> {
        vec![
            Placed {
                name: ChunkRef { hash: ChunkHash([0; 32]), records: 1 },
                len,
                offset: 0,
                checksum: 0
            };
            count
        ]
    }

    fn steps(upload: &mut Upload, chunks: &[Placed], whole: bool) -> Vec<Step> {
        std::iter::from_fn(|| upload.poll_step(chunks, whole)).collect()
    }

    #[test]
    fn only_bodies_that_the_master_lacks_are_sent_and_the_final_call_waits_for_all() {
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
        assert_eq!(steps(&mut upload, &chunks, true).len(), CALLS);
        (0..CALLS).for_each(|_| upload.handle_reply(RegisterReply::SendBody).unwrap());
        assert_eq!(steps(&mut upload, &chunks, true), [Step::Body(0), Step::Body(1)]);
        upload.handle_reply(RegisterReply::Stored).unwrap();
        assert_eq!(steps(&mut upload, &chunks, true), [Step::Body(2)]);
    }
}
