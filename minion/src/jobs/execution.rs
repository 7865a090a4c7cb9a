//! Runs one part of a job, and queues an answer for each of its targets.

use std::sync::Arc;
use std::time::Duration;

use brine_common::service::blocking;
use brine_common::transport::Sender;
use brine_wire::jobs::{Answer, Content, PIECE_BYTES, Parcel, Part, PartId, RETURN_BYTES};
use brine_wire::{StoreId, ToMaster};
use roaring::RoaringBitmap;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::Job;
use crate::functions::{self, Host, Origin, Return};
use crate::resources::Lacking;
use crate::service::Minion;

/// Answers gather for this long, or up to this size, before they go as one parcel.
const LINGER: Duration = Duration::from_millis(20);
const PARCEL_BYTES: usize = 256 << 10;

const KILLED: &str = "ERROR: the job was killed";

pub(super) struct Execution {
    pub(super) minion: Minion,
    pub(super) job: Arc<Job>,
    pub(super) master: StoreId,
    pub(super) sender: Sender<ToMaster>,
    pub(super) number: u32,
}

impl Execution {
    pub(super) async fn run(self, part: Part) {
        let mut unanswered = RoaringBitmap::new();
        unanswered.insert_range(..part.ids.lines().count() as u32);
        let (answers, returns) = mpsc::channel(256);
        let mut killed = self.job.killed.subscribe();
        let work = async {
            tokio::select! {
                biased;
                _ = killed.wait_for(|killed| *killed) => Ok(KILLED.to_owned()),
                outcome = self.work(part, answers) => outcome,
            }
        };
        let (outcome, ()) = tokio::join!(work, self.gather(returns, &mut unanswered));
        match outcome {
            Err(Lacking) => self.queue(Content::Lacking).await,
            Ok(why) => {
                let mut parcel = Vec::new();
                for index in &unanswered {
                    parcel.push(self.encode(index, &Return::failure(why.clone())).await);
                }
                self.queue_answers(parcel).await;
            }
        }
    }

    /// Returns what to say for the targets that it leaves unanswered.
    async fn work(
        &self,
        part: Part,
        answers: mpsc::Sender<(u32, Return)>,
    ) -> Result<String, Lacking> {
        let (minion, call) = (self.minion.clone(), self.job.call.clone());
        if part.rtype.is_minion() {
            let host = Host::service(minion, Origin::Job(self.sender.clone())).in_job(self.job.jid);
            let _ = answers.send((0, functions::run((*call).clone(), host).await)).await;
            return Ok(String::new());
        }
        let (rtype, inventories) = (part.rtype.clone(), minion.inventories.clone());
        match blocking(move || inventories.find(&part)).await {
            Ok(resources) => minion.resources.run(&rtype, call, resources, answers).await?,
            Err(error) => return Ok(format!("ERROR: {error:#}")),
        }
        Ok(format!("ERROR: minion {} no longer lists this {rtype}", minion.config.id))
    }

    async fn gather(
        &self,
        mut returns: mpsc::Receiver<(u32, Return)>,
        unanswered: &mut RoaringBitmap,
    ) {
        let mut taken = Vec::new();
        while returns.recv_many(&mut taken, usize::MAX).await > 0 {
            let (mut parcel, mut bytes, due) = (Vec::new(), 0, Instant::now() + LINGER);
            loop {
                for (index, outcome) in taken.drain(..) {
                    unanswered.remove(index);
                    let answer = self.encode(index, &outcome).await;
                    bytes += answer.json.len();
                    parcel.push(answer);
                    if bytes >= PARCEL_BYTES {
                        bytes = 0;
                        self.queue_answers(std::mem::take(&mut parcel)).await;
                    }
                }
                let more = timeout_at(due, returns.recv_many(&mut taken, usize::MAX));
                if Instant::now() >= due || !matches!(more.await, Ok(1..)) {
                    break;
                }
            }
            self.queue_answers(parcel).await;
        }
    }

    /// Queues all but the last piece of a large return at once.
    async fn encode(&self, index: u32, outcome: &Return) -> Answer {
        let json = serde_json::to_vec(&outcome.value).expect("a value is JSON");
        let refusal = match json.len() {
            bytes if bytes > RETURN_BYTES => {
                Some(format!("its return has {bytes} bytes, and the limit is 64 MiB"))
            }
            bytes => self.minion.jobs.returns.refusal(self.master, bytes),
        };
        if let Some(why) = refusal {
            let json = serde_json::to_vec(&format!("ERROR: the function ran, but {why}"))
                .expect("a text is JSON");
            return Answer { index, retcode: 1, pieces: 0, json };
        }
        let (leading, last) = json.split_at((json.len() - 1) / PIECE_BYTES * PIECE_BYTES);
        for (number, piece) in (0..).zip(leading.chunks(PIECE_BYTES)) {
            self.queue(Content::Piece { index, number, json: piece.to_vec() }).await;
        }
        Answer {
            index,
            retcode: outcome.retcode,
            pieces: (leading.len() / PIECE_BYTES) as u8,
            json: last.to_vec(),
        }
    }

    async fn queue_answers(&self, answers: Vec<Answer>) {
        if !answers.is_empty() {
            self.queue(Content::Answers(answers)).await;
        }
    }

    async fn queue(&self, content: Content) {
        self.minion
            .jobs
            .returns
            .push(
                self.master,
                self.minion.jobs.routes.cluster(self.master),
                Parcel { part: PartId(self.job.jid, self.number), content },
            )
            .await;
    }
}
