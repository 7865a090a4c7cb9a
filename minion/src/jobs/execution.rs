//! Runs one part of a job, and queues an answer for each of its targets.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use brine_common::service::blocking;
use brine_common::transport::Sender;
use brine_wire::jobs::{Answer, Content, PIECE_BYTES, Parcel, Part, PartId, RETURN_BYTES};
use brine_wire::reactions::SenderId;
use brine_wire::value::{Value, text};
use brine_wire::{ResourceType, StoreId, ToMaster};
use roaring::RoaringBitmap;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::Job;
use super::key_book::Standing;
use super::once::Turn;
use crate::functions::{self, Host, Origin, Return};
use crate::keyed_semaphore::KeyedSemaphore;
use crate::resources::Lacking;
use crate::secrets;
use crate::service::Minion;

/// Answers gather for this long, or up to this size, before they go as one parcel.
const LINGER: Duration = Duration::from_millis(20);
const PARCEL_BYTES: usize = 256 << 10;

/// A driver or ssh serves parts in the order in which they come. Only so many of the reactions to one
/// minion's events are given to it at a time, so that another's wait behind few.
static RESOURCE_REACTIONS: LazyLock<KeyedSemaphore<(SenderId, ResourceType)>> =
    LazyLock::new(|| KeyedSemaphore::new(64));

const CUT_OFF: &str =
    "the minion was restarted while this reaction ran, or could not store its end";
const NOT_KEPT: &str = "the reaction has run for an earlier job, and its return is no longer kept";
const TOO_OLD: &str = "ERROR: the reaction was not run: its event is older than the minion's record \
                       of reactions, so it may have run before, or was not meant for this host";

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
        let Some(once) = self.job.about.once else {
            return self.run_on(part, unanswered, None).await;
        };
        let mut turn = self.minion.jobs.reactions.turn(once.key, &part).await;
        let (new, is_cut_off) = self.recall(&turn, unanswered).await;
        if !new.is_empty() {
            self.run_on(part, new, Some(&mut turn)).await;
        }
        if is_cut_off {
            self.queue(Content::Lost(CUT_OFF.into())).await;
        }
        turn.end().await;
    }

    /// Answers for the targets on which a reaction has run. Returns those on which it is to run now,
    /// and whether it was cut off on any.
    async fn recall(&self, turn: &Turn, targets: RoaringBitmap) -> (RoaringBitmap, bool) {
        let (mut new, mut is_cut_off) = (RoaringBitmap::new(), false);
        let standings = match turn.begin().await {
            Ok(standings) => standings,
            Err(why) => {
                let why = format!("ERROR: the reaction was not run: {why:#}");
                self.fail(&targets, why, None).await;
                return (new, false);
            }
        };
        let (mut parcel, mut bytes) = (Vec::new(), 0);
        for (index, standing) in (0..).zip(standings) {
            let (retcode, json) = match standing {
                Standing::Returned(retcode, json) => {
                    (retcode, json.unwrap_or(json_of(&NOT_KEPT.into())))
                }
                Standing::TooOld => (1, json_of(&TOO_OLD.into())),
                Standing::New => {
                    new.insert(index);
                    continue;
                }
                Standing::CutOff => {
                    is_cut_off = true;
                    continue;
                }
            };
            self.add(self.cut(index, retcode, json).await, (&mut parcel, &mut bytes)).await;
        }
        self.queue_answers(parcel).await;
        (new, is_cut_off)
    }

    async fn run_on(&self, part: Part, mut unanswered: RoaringBitmap, mut turn: Option<&mut Turn>) {
        let (targets, is_of_resources) = (unanswered.clone(), !part.rtype.is_minion());
        let (answers, returns) = mpsc::channel(256);
        let work = async {
            tokio::select! {
                biased;
                why = self.job.killed() => Ok(why),
                outcome = self.work(part, &targets, answers) => outcome,
            }
        };
        let gathering =
            self.gather((returns, is_of_resources), &mut unanswered, turn.as_deref_mut());
        match tokio::join!(work, gathering).0 {
            Err(Lacking) => {
                if let Some(turn) = turn {
                    unanswered.iter().for_each(|index| turn.note_lacking(index));
                }
                self.queue(Content::Lacking).await
            }
            Ok(why) => self.fail(&unanswered, why, turn).await,
        }
    }

    async fn fail(&self, targets: &RoaringBitmap, why: String, mut turn: Option<&mut Turn>) {
        let (failure, mut parcel) = (Return::failure(why), Vec::new());
        for index in targets {
            parcel.push(self.encode(index, &failure, turn.as_deref_mut()).await);
        }
        self.queue_answers(parcel).await;
    }

    /// Returns what to say for the targets that it leaves unanswered.
    async fn work(
        &self,
        part: Part,
        targets: &RoaringBitmap,
        answers: mpsc::Sender<(u32, Return)>,
    ) -> Result<String, Lacking> {
        let (mut minion, call) = (self.minion.clone(), self.job.call.clone());
        minion.outbox = minion.outbox.within_reaction(self.job.about.once.map(|once| once.depth));
        let caused_by = self.job.about.once.map(|once| once.sender);
        if part.rtype.is_minion() {
            let mut host =
                Host::service(minion, Origin::Job(self.sender.clone())).in_job(self.job.jid);
            host.caused_by = caused_by;
            let _ = answers.send((0, functions::run((*call).clone(), host).await)).await;
            return Ok(String::new());
        }
        let host = Host::service(minion.clone(), Origin::Job(self.sender.clone()));
        if let Err(error) = functions::check_allowed(&call, &host).await {
            return Ok(format!("ERROR: {error:#}"));
        }
        let (rtype, inventories) = (part.rtype.clone(), minion.inventories.clone());
        let _permit = match caused_by {
            Some(sender) => Some(RESOURCE_REACTIONS.acquire((sender, rtype.clone())).await),
            None => None,
        };
        match blocking(move || inventories.find(&part)).await {
            Ok(mut resources) => {
                resources.retain(|resource| targets.contains(resource.index));
                minion.resources.run(&rtype, call, resources, answers).await?
            }
            Err(error) => return Ok(format!("ERROR: {error:#}")),
        }
        Ok(format!("ERROR: minion {} no longer lists this {rtype}", minion.config.id))
    }

    /// The minion's own return has been masked, or is meant to show its secrets.
    async fn gather(
        &self,
        (mut returns, is_of_resources): (mpsc::Receiver<(u32, Return)>, bool),
        unanswered: &mut RoaringBitmap,
        mut turn: Option<&mut Turn>,
    ) {
        let mut taken = Vec::new();
        while returns.recv_many(&mut taken, usize::MAX).await > 0 {
            let (mut parcel, mut bytes, due) = (Vec::new(), 0, Instant::now() + LINGER);
            loop {
                for (index, mut outcome) in taken.drain(..) {
                    if is_of_resources {
                        secrets::mask(&mut outcome.value);
                    }
                    unanswered.remove(index);
                    let answer = self.encode(index, &outcome, turn.as_deref_mut()).await;
                    self.add(answer, (&mut parcel, &mut bytes)).await;
                }
                let more = timeout_at(due, returns.recv_many(&mut taken, usize::MAX));
                if Instant::now() >= due || !matches!(more.await, Ok(1..)) {
                    break;
                }
            }
            self.queue_answers(parcel).await;
        }
    }

    /// Queues the parcel if this answer fills it.
    async fn add(&self, answer: Answer, (parcel, bytes): (&mut Vec<Answer>, &mut usize)) {
        *bytes += answer.json.len();
        parcel.push(answer);
        if *bytes >= PARCEL_BYTES {
            *bytes = 0;
            self.queue_answers(std::mem::take(parcel)).await;
        }
    }

    async fn encode(&self, index: u32, outcome: &Return, turn: Option<&mut Turn>) -> Answer {
        let json = json_of(&outcome.value);
        if let Some(turn) = turn {
            turn.note(index, outcome.retcode, &json);
        }
        self.cut(index, outcome.retcode, json).await
    }

    /// Queues all but the last piece of a large return at once.
    async fn cut(&self, index: u32, retcode: i32, json: Vec<u8>) -> Answer {
        let refusal = match json.len() {
            bytes if bytes > RETURN_BYTES => {
                Some(format!("its return has {bytes} bytes, and the limit is 64 MiB"))
            }
            bytes => self.minion.jobs.returns.refusal(self.master, bytes),
        };
        if let Some(why) = refusal {
            let json = json_of(&format!("ERROR: the function ran, but {why}").into());
            return Answer { index, retcode: 1, pieces: 0, json };
        }
        let (leading, last) = json.split_at((json.len() - 1) / PIECE_BYTES * PIECE_BYTES);
        for (number, piece) in (0..).zip(leading.chunks(PIECE_BYTES)) {
            self.queue(Content::Piece { index, number, json: piece.to_vec() }).await;
        }
        Answer { index, retcode, pieces: (leading.len() / PIECE_BYTES) as u8, json: last.to_vec() }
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

fn json_of(value: &Value) -> Vec<u8> {
    text::encode(value).into_bytes()
}
