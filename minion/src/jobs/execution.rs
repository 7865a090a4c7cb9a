//! Runs one part of a job, and queues an answer for each of its targets.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::Result;
use brine_runtime::daemon::blocking;
use brine_runtime::function::Return;
use brine_runtime::keyed_semaphore::KeyedSemaphore;
use brine_runtime::secrets;
use brine_wire::minion::jobs::{
    PIECE_BYTES, Part, PartId, RETURN_BYTES, ReturnBatch, ReturnContent, TargetReturn,
};
use brine_wire::minion::reactions::SenderId;
use brine_wire::value::{Value, text};
use brine_wire::{ResourceType, StoreId};
use roaring::RoaringBitmap;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::reaction_store::ReactionStatus;
use super::reactions::ReactionGuard;
use super::{Job, Jobs};
use crate::exec::restrictions::check_allowed;
use crate::exec::{self, CallContext};
use crate::resources::resource::Unsupported;
use crate::states::resources::{Targets, dispatch};

/// Answers are batched for this long, or up to this size.
const LINGER: Duration = Duration::from_millis(20);
const BATCH_BYTES: usize = 256 << 10;

/// Limits how many reactions to one sender's events are passed to a driver or ssh at once. Those
/// process parts in arrival order, so this keeps one sender from delaying the others.
static RESOURCE_REACTIONS: LazyLock<KeyedSemaphore<(SenderId, ResourceType)>> =
    LazyLock::new(|| KeyedSemaphore::new(64));

const INTERRUPTED: &str =
    "the minion was restarted while this job or reaction ran, or could not store its result";
const RETURN_EVICTED: &str =
    "the function has run for an earlier request, and its return is no longer stored";
const KEY_EXPIRED: &str = "it is older than the minion's record of jobs, so the minion cannot tell \
                           whether it has run, and does not run it";
const TOO_OLD: &str = "ERROR: the reaction was not run: its event is older than the minion's record \
                       of reactions, so it may have run before, or was not meant for this host";

pub(super) struct Execution {
    pub(super) jobs: Jobs,
    pub(super) ctx: CallContext,
    pub(super) job: Arc<Job>,
    pub(super) origin: StoreId,
    pub(super) number: u32,
}

impl Execution {
    pub(super) async fn run(self, part: Part) {
        let mut unanswered = RoaringBitmap::new();
        unanswered.insert_range(..part.ids.lines().count() as u32);
        let Some(dedup) = self.job.meta.dedup else {
            return self.run_on(part, unanswered, None).await;
        };
        let mut guard = self.jobs.reactions.lock(dedup.key, &part).await;
        let (new, unknown) = self.replay_stored(&guard, unanswered).await;
        if !new.is_empty() {
            self.run_on(part, new, Some(&mut guard)).await;
        }
        if let Some(why) = unknown {
            self.queue(ReturnContent::Lost(why.into())).await;
        }
        guard.end().await;
    }

    /// Queues the stored returns of targets where the reaction has already run. Returns the targets
    /// where it still has to run, and why the outcome is unknown on any others.
    async fn replay_stored(
        &self,
        guard: &ReactionGuard,
        targets: RoaringBitmap,
    ) -> (RoaringBitmap, Option<&'static str>) {
        let (mut new, mut unknown) = (RoaringBitmap::new(), None);
        let is_reaction = self.job.meta.reaction().is_some();
        let statuses = match is_reaction {
            true => guard.begin().await,
            false => Ok(guard.begin_despite_disk().await),
        };
        let statuses = match statuses {
            Ok(statuses) => statuses,
            Err(why) => {
                let why = format!("ERROR: the reaction was not run: {why:#}");
                self.fail(&targets, why, None).await;
                return (new, None);
            }
        };
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for (index, status) in (0..).zip(statuses) {
            let (retcode, json) = match status {
                // A run would take the text for the function's return.
                ReactionStatus::Returned(_, None) if !is_reaction => {
                    unknown = Some(RETURN_EVICTED);
                    continue;
                }
                ReactionStatus::Returned(retcode, json) => {
                    (retcode, json.unwrap_or(json_of(&RETURN_EVICTED.into())))
                }
                ReactionStatus::TooOld if is_reaction => (1, json_of(&TOO_OLD.into())),
                ReactionStatus::TooOld => {
                    unknown = Some(KEY_EXPIRED);
                    continue;
                }
                ReactionStatus::New => {
                    new.insert(index);
                    continue;
                }
                ReactionStatus::Interrupted => {
                    unknown = Some(INTERRUPTED);
                    continue;
                }
            };
            self.add_to_batch(
                self.split_return(index, retcode, json).await,
                (&mut batch, &mut bytes),
            )
            .await;
        }
        self.queue_answers(batch).await;
        (new, unknown)
    }

    async fn run_on(
        &self,
        part: Part,
        mut unanswered: RoaringBitmap,
        mut guard: Option<&mut ReactionGuard>,
    ) {
        let (targets, is_for_resources) = (unanswered.clone(), !part.rtype.is_minion());
        let (answers, returns) = mpsc::channel(256);
        let work = async {
            tokio::select! {
                biased;
                why = self.job.killed() => Ok(why),
                outcome = self.execute(part, &targets, answers) => outcome,
            }
        };
        let collecting = self.collect_returns(
            (returns, is_for_resources),
            &mut unanswered,
            guard.as_deref_mut(),
        );
        match tokio::join!(work, collecting).0 {
            Err(Unsupported) => {
                if let Some(guard) = guard {
                    unanswered.iter().for_each(|index| guard.record_unsupported(index));
                }
                self.queue(ReturnContent::Unsupported).await
            }
            Ok(why) => self.fail(&unanswered, why, guard).await,
        }
    }

    async fn fail(
        &self,
        targets: &RoaringBitmap,
        why: String,
        mut guard: Option<&mut ReactionGuard>,
    ) {
        let (failure, mut batch) = (Return::failure(why), Vec::new());
        for index in targets {
            batch.push(self.encode(index, &failure, guard.as_deref_mut()).await);
        }
        self.queue_answers(batch).await;
    }

    /// Runs the function. Returns the error message for any targets that are left without an
    /// answer.
    async fn execute(
        &self,
        part: Part,
        targets: &RoaringBitmap,
        answers: mpsc::Sender<(u32, Return)>,
    ) -> Result<String, Unsupported> {
        let call = self.job.call.clone();
        let ctx = self.ctx.clone().in_job(self.job.jid, &self.job.meta);
        let ctx = ctx.in_reaction(self.job.meta.reaction());
        if part.rtype.is_minion() {
            let _ = answers.send((0, exec::run((*call).clone(), ctx).await)).await;
            return Ok(String::new());
        }
        if let Some(name) = ctx.job_variables.keys().next() {
            return Ok(format!(
                "ERROR: a resource's commands cannot be given the variable ${name}"
            ));
        }
        if let Err(error) = check_allowed(&call, &self.ctx).await {
            return Ok(format!("ERROR: {error:#}"));
        }
        let (rtype, inventories) = (part.rtype.clone(), self.jobs.inventories.clone());
        let _permit = match self.job.meta.reaction().map(|dedup| dedup.sender) {
            Some(sender) => Some(RESOURCE_REACTIONS.acquire((sender, rtype.clone())).await),
            None => None,
        };
        let named = if part.is_named { targets.clone() } else { RoaringBitmap::new() };
        let needs_grains = self.jobs.backends.needs_grains(&rtype, &call);
        let found = match (!needs_grains).then(|| inventories.find_without_grains(&part)).flatten()
        {
            Some(resources) => Ok(resources),
            None => blocking(move || inventories.find(&part)).await,
        };
        match found {
            Ok(mut resources) => {
                resources.retain(|resource| targets.contains(resource.index));
                let targets = Targets { rtype: rtype.clone(), resources, named };
                dispatch(ctx, &self.jobs.backends, call, targets, answers).await?
            }
            Err(error) => return Ok(format!("ERROR: {error:#}")),
        }
        Ok(format!("ERROR: minion {} no longer lists this {rtype}", self.ctx.settings.id))
    }

    /// Batches and queues the returns. Only resources' returns are masked here: the minion's own is
    /// already masked, or was meant to show its secrets.
    async fn collect_returns(
        &self,
        (mut returns, is_for_resources): (mpsc::Receiver<(u32, Return)>, bool),
        unanswered: &mut RoaringBitmap,
        mut guard: Option<&mut ReactionGuard>,
    ) {
        let mut received = Vec::new();
        while returns.recv_many(&mut received, usize::MAX).await > 0 {
            let (mut batch, mut bytes, deadline) = (Vec::new(), 0, Instant::now() + LINGER);
            loop {
                for (index, mut outcome) in received.drain(..) {
                    if is_for_resources {
                        secrets::mask(&mut outcome.value);
                    }
                    unanswered.remove(index);
                    let answer = self.encode(index, &outcome, guard.as_deref_mut()).await;
                    self.add_to_batch(answer, (&mut batch, &mut bytes)).await;
                }
                let more = timeout_at(deadline, returns.recv_many(&mut received, usize::MAX));
                if Instant::now() >= deadline || !matches!(more.await, Ok(1..)) {
                    break;
                }
            }
            self.queue_answers(batch).await;
        }
    }

    /// Adds an answer to the batch, and queues the batch if it is full.
    async fn add_to_batch(
        &self,
        answer: TargetReturn,
        (batch, bytes): (&mut Vec<TargetReturn>, &mut usize),
    ) {
        *bytes += answer.json.len();
        batch.push(answer);
        if *bytes >= BATCH_BYTES {
            *bytes = 0;
            self.queue_answers(std::mem::take(batch)).await;
        }
    }

    async fn encode(
        &self,
        index: u32,
        outcome: &Return,
        guard: Option<&mut ReactionGuard>,
    ) -> TargetReturn {
        let json = json_of(&outcome.value);
        if let Some(guard) = guard {
            guard.record_return(index, outcome.retcode, &json);
        }
        self.split_return(index, outcome.retcode, json).await
    }

    /// Builds the answer for a return. A large return is split, and all but its last piece are
    /// queued immediately.
    async fn split_return(&self, index: u32, retcode: i32, json: Vec<u8>) -> TargetReturn {
        let rejection = match json.len() {
            bytes if bytes > RETURN_BYTES => {
                Some(format!("its return has {bytes} bytes, and the limit is 64 MiB"))
            }
            bytes => self.jobs.returns.rejection_reason(self.origin, bytes),
        };
        if let Some(why) = rejection {
            let json = json_of(&format!("ERROR: the function ran, but {why}").into());
            return TargetReturn { index, retcode: 1, pieces: 0, json };
        }
        let (leading, last) = json.split_at((json.len() - 1) / PIECE_BYTES * PIECE_BYTES);
        for (number, piece) in (0..).zip(leading.chunks(PIECE_BYTES)) {
            self.queue(ReturnContent::Piece { index, number, json: piece.to_vec() }).await;
        }
        TargetReturn {
            index,
            retcode,
            pieces: (leading.len() / PIECE_BYTES) as u8,
            json: last.to_vec(),
        }
    }

    async fn queue_answers(&self, answers: Vec<TargetReturn>) {
        if !answers.is_empty() {
            self.queue(ReturnContent::Returns(answers)).await;
        }
    }

    async fn queue(&self, content: ReturnContent) {
        self.jobs
            .returns
            .push(
                self.origin,
                self.jobs.routes.cluster(self.origin),
                ReturnBatch { part: PartId(self.job.jid, self.number), content },
            )
            .await;
    }
}

fn json_of(value: &Value) -> Vec<u8> {
    text::encode(value).into_bytes()
}
