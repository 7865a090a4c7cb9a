//! Runs a reaction once on each target, and has its return ready for every master that asks.
//!
//! Whoever has a reaction's [`Turn`] is the only one at work on it. So a key that is on disk without
//! a return belongs to a run that was cut off.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use brine_common::clock::Timestamp;
use brine_common::locked::Locked;
use brine_common::service::{Complaint, blocking};
use brine_wire::jobs::Part;
use brine_wire::reactions::ReactionKey;
use tokio::sync::{OwnedMutexGuard, mpsc, oneshot};

use super::key_book::{BOUNDS, Ending, Entry, KeyBook, Standing};

/// How many parts share a sync at most. Others wait for a place.
const GROUP: usize = 1024;

/// The most that is kept of the returns of one part.
const PART_BYTES: usize = 16 << 20;

type Request = (Entry, oneshot::Sender<Result<Vec<Standing>>>);

#[derive(Clone)]
pub(super) struct Reactions {
    turns: Arc<Mutex<HashMap<ReactionKey, Weak<tokio::sync::Mutex<()>>>>>,
    book: mpsc::Sender<Request>,
}

/// The right to run one reaction on the targets of one type.
pub(super) struct Turn {
    reactions: Reactions,
    scope: ReactionKey,
    /// By the targets' indexes.
    keys: Vec<ReactionKey>,
    endings: Vec<(ReactionKey, Ending)>,
    bytes: usize,
    held: OwnedMutexGuard<()>,
}

impl Reactions {
    /// The file is not touched before the first reaction.
    /// `set_up` is when the minion got its key, since 1970.
    pub(super) fn start(path: PathBuf, set_up: Duration) -> Self {
        let (book, requests) = mpsc::channel(GROUP);
        tokio::spawn(keep_book(KeyBook::new(path, BOUNDS).since(set_up), requests));
        Self { turns: Arc::default(), book }
    }

    /// Waits while another master's job runs the same reaction.
    pub(super) async fn turn(&self, key: ReactionKey, part: &Part) -> Turn {
        let scope = key.and(part.rtype.as_str());
        let lock = {
            let mut turns = self.turns.locked();
            let lock = turns.get(&scope).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(scope, Arc::downgrade(&lock));
            lock
        };
        Turn {
            reactions: self.clone(),
            scope,
            held: lock.lock_owned().await,
            keys: part.ids.lines().map(|id| scope.and(id)).collect(),
            endings: Vec::new(),
            bytes: 0,
        }
    }

    async fn enter(&self, entry: Entry) -> Result<Vec<Standing>> {
        let (reply, answer) = oneshot::channel();
        let _ = self.book.send((entry, reply)).await;
        answer.await.context("the minion is stopping")?
    }
}

impl Turn {
    /// Where each target stands. The keys of those that are new are on disk when this returns.
    pub(super) async fn begin(&self) -> Result<Vec<Standing>> {
        self.reactions.enter(Entry::Begin(self.keys.clone())).await
    }

    /// Notes the return of a target that was new.
    pub(super) fn note(&mut self, index: u32, retcode: i32, json: &[u8]) {
        let json = (self.bytes + json.len() <= PART_BYTES).then(|| json.to_vec());
        self.bytes += json.as_ref().map_or(0, Vec::len);
        self.endings.push((self.keys[index as usize], Ending::Returned(retcode, json)));
    }

    /// Notes that a target that was new does not have the function.
    pub(super) fn note_lacking(&mut self, index: u32) {
        self.endings.push((self.keys[index as usize], Ending::NotRun));
    }

    /// Stores what was noted, and then lets the next job have its turn.
    pub(super) async fn end(self) {
        let Self { reactions, scope, endings, held, .. } = self;
        if !endings.is_empty() {
            // The keeper has logged a failure. Later jobs are told that the outcome is not known.
            let _ = reactions.enter(Entry::End(endings)).await;
        }
        let mut turns = reactions.turns.locked();
        drop(held);
        if turns.get(&scope).is_some_and(|lock| lock.strong_count() == 0) {
            turns.remove(&scope);
        }
    }
}

/// All that arrives during one sync shares the next.
async fn keep_book(mut book: KeyBook, mut requests: mpsc::Receiver<Request>) {
    let (mut group, mut complaint) = (Vec::new(), Complaint::default());
    while requests.recv_many(&mut group, GROUP).await > 0 {
        let (entries, replies): (Vec<_>, Vec<_>) = group.drain(..).unzip();
        let outcome;
        (outcome, book) = blocking(move || (book.enter(entries, Timestamp::now()), book)).await;
        match outcome {
            Ok(answers) => {
                complaint.clear();
                replies.into_iter().zip(answers).for_each(|(to, it)| drop(to.send(Ok(it))));
            }
            Err(error) => {
                complaint.warn(format!("no reaction can run: {error:#}"));
                replies.into_iter().for_each(|to| drop(to.send(Err(anyhow!("{error:#}")))));
            }
        }
    }
}
