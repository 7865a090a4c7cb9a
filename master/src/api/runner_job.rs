//! Runs a runner as a job: with a jid, an entry in the audit log, and a place in the job cache.

use anyhow::{Result, bail};
use brine_access::{Principal, Rights, Via};
use brine_runtime::cli::UsageError;
use brine_runtime::ipc::{Piece, ReplySink, ReplyStream};
use brine_wire::minion::jobs::Jid;
use brine_wire::value::{Map, Value};
use brine_wire::{Call, codec};
use serde::{Deserialize, Serialize};

use super::Master;
use super::runners::{self, RUNNERS, ReplyItem};
use super::slots::Slots;
use crate::audit::{Entry, Kind, masked};
use crate::automation::runs::{Started, starts_run};
use crate::jobs::has_secret_answer;

/// How much of an answer the job cache keeps, if its caller has had it and if not.
const MAX_STORED_BYTES: usize = 64 << 10;
const MAX_ASYNC_BYTES: usize = 16 << 20;

static ASYNC_RUNNERS: Slots = Slots::new(64, "asynchronous runners");

/// What a runner leaves behind. One that is not listed in [`Class::of`] is an action.
#[derive(Clone, Copy, PartialEq)]
enum Class {
    /// It reads a log or the status. It is not a job, so that watching changes nothing.
    Monitor,
    /// It reads the inventory or the like, and has no events.
    Query,
    /// Any other that changes nothing.
    Read,
    Action,
}

impl Class {
    fn of(function: &str) -> Self {
        match function.split_once('.').unwrap_or((function, "")) {
            ("jobs", "active" | "exit_success" | "last_run" | "print_job" | "lookup_jid")
            | ("jobs", "list_job" | "list_jobs" | "list_jobs_filter")
            | ("audit", "list")
            | ("cluster", "members" | "status")
            | ("doc", "runner" | "wheel")
            | (
                "state",
                "event" | "orchestrate_list" | "orchestrate_status" | "orchestrate_watch",
            )
            | ("status", "") => Self::Monitor,
            ("resource", "changes" | "conflicts" | "count" | "list" | "list_grains")
            | ("resource", "query" | "schema" | "show_grains" | "status")
            | ("auth", "check")
            | ("fileserver" | "git_pillar", "status")
            | ("plan", "list" | "show")
            | ("reactor" | "token", "list") => Self::Query,
            ("cache", "grains")
            | ("fileserver", "envs" | "file_list")
            | ("manage", "down" | "status" | "up" | "versions")
            | ("mine", "get") => Self::Read,
            _ => Self::Action,
        }
    }
}

/// salt-api's answer to `runner_async`.
#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub(crate) struct StartedRunner {
    pub(crate) tag: String,
    pub(crate) jid: String,
}

impl StartedRunner {
    fn of(jid: Jid) -> Self {
        Self { tag: format!("salt/run/{jid}"), jid: jid.to_string() }
    }
}

/// A call that has been allowed.
pub(super) struct RunnerCall {
    pub(super) call: Call,
    pub(super) master: Master,
    pub(super) principal: Principal,
    pub(super) rights: Rights,
}

impl RunnerCall {
    /// Sends the answer to `sink`.
    pub(super) async fn run(
        self,
        jid: Option<Jid>,
        wants_json: bool,
        sink: ReplySink,
    ) -> Result<()> {
        let (jobs, class) = (self.master.jobs.clone(), Class::of(&self.call.function));
        let jid = jid.unwrap_or_else(|| jobs.new_jid());
        // Pillar code runs again for every minion and every compile.
        let is_job = class != Class::Monitor && self.principal.via != Via::Pillar;
        self.record(class, is_job.then_some(jid)).await?;
        // A run puts itself in the job cache.
        if !is_job || starts_run(&self.call.function) {
            return self.execute(jid, wants_json, sink).await;
        }
        // The reactor publishes a reaction's event, with the depth by which it detects loops.
        let has_events =
            class != Class::Query && !matches!(self.principal.via, Via::Reactor | Via::Hook);
        let job = jobs.runner_job(jid, &self.call, &self.principal, has_events)?;
        drop(job.start(class == Class::Action));
        let answer = Answer::new((!has_secret_answer(&self.call)).then_some(MAX_STORED_BYTES));
        let reply = ReplySink::stream(|sink| self.execute(jid, wants_json, sink));
        let (value, outcome) = answer.read(reply, Some(&sink)).await;
        let stored = job.finish(masked(&value), outcome.is_ok());
        if class == Class::Action {
            // The runner has run, even if the job cache cannot say so.
            let _ = stored.await;
        }
        outcome
    }

    /// Returns once the job is in the cache, where the answer will be.
    pub(super) async fn start(self) -> Result<StartedRunner> {
        let function = &self.call.function;
        if has_secret_answer(&self.call)
            || function == "state.event"
            || function == "state.orchestrate_watch"
        {
            bail!(UsageError(format!(
                "{function} cannot run asynchronously, since its answer is never stored"
            )));
        }
        if !self.master.python.has_runners {
            RUNNERS.find(function).map_err(|error| UsageError(format!("{error:#}")))?;
        }
        if starts_run(function) {
            return self.start_run().await;
        }
        let slot = ASYNC_RUNNERS.take(self.principal.who.account())?;
        let jid = self.master.jobs.new_jid();
        self.record(Class::of(function), Some(jid)).await?;
        let job = self.master.jobs.runner_job(jid, &self.call, &self.principal, true)?;
        job.start(true).await?;
        let reply = ReplySink::stream(|sink| self.execute(jid, false, sink));
        tokio::spawn(async move {
            let (value, outcome) = Answer::new(Some(MAX_ASYNC_BYTES)).read(reply, None).await;
            if let Err(error) = job.finish(value, outcome.is_ok()).await {
                tracing::warn!("the return of the runner's job {jid} is lost: {error:#}");
            }
            drop(slot);
        });
        Ok(StartedRunner::of(jid))
    }

    async fn start_run(self) -> Result<StartedRunner> {
        let jid = self.master.jobs.new_jid();
        self.record(Class::Action, Some(jid)).await?;
        match self.master.runs.start(jid, self.call, self.principal).await? {
            Started::Running { .. } => Ok(StartedRunner::of(jid)),
            Started::NotCompiled { errors, .. } => {
                bail!(UsageError(format!("nothing has started: {}", errors.join("\n"))))
            }
        }
    }

    async fn record(&self, class: Class, jid: Option<Jid>) -> Result<()> {
        let mut entry = Entry::of_call((&self.principal).into(), Kind::Runner, &self.call);
        if let Some(jid) = jid {
            entry = entry.jid(jid);
        }
        if class != Class::Action {
            entry = entry.read_only();
        }
        Ok(self.master.audit.record(entry).await?)
    }

    async fn execute(self, jid: Jid, wants_json: bool, sink: ReplySink) -> Result<()> {
        let Self { call, master, principal, rights } = self;
        runners::run((&call, jid), wants_json, master, (principal, rights), sink).await
    }
}

/// Collects a runner's reply as one value.
pub(super) struct Answer {
    pub(super) value: Value,
    /// `None` once the reply is too large.
    room: Option<usize>,
}

impl Answer {
    /// A reply of more than `max_bytes`, or any reply if that is `None`, becomes `VALUE_TRIMMED`.
    pub(super) fn new(max_bytes: Option<usize>) -> Self {
        Self { value: Value::Null, room: max_bytes }
    }

    pub(super) fn add(&mut self, item: ReplyItem) {
        self.room = self.room.and_then(|room| room.checked_sub(codec::encode(&item).len()));
        match (item, &mut self.value) {
            (_, value) if self.room.is_none() => *value = "VALUE_TRIMMED".into(),
            (ReplyItem::ReturnsOf(_), _) => {}
            (ReplyItem::Value(whole), value) => *value = whole.0,
            (ReplyItem::Entries(entries), value) => {
                if value.is_null() {
                    *value = Map::new().into();
                }
                entries.into_iter().for_each(|(key, it)| value[&*key] = it.0)
            }
            (ReplyItem::Text(more), Value::String(text)) => text.push_str(&more),
            (ReplyItem::Text(text), value) => *value = text.into(),
        }
    }

    /// Reads the whole reply, and passes it on to `sink`. The value of a runner that fails without
    /// an answer is its error.
    pub(super) async fn read(
        mut self,
        mut reply: ReplyStream,
        sink: Option<&ReplySink>,
    ) -> (Value, Result<()>) {
        let read = async {
            while let Some(piece) = reply.next_piece::<ReplyItem>().await? {
                match (piece, sink) {
                    (Piece::Item(item), Some(sink)) => {
                        sink.send(&item).await?;
                        self.add(item);
                    }
                    (Piece::Item(item), None) => self.add(item),
                    (Piece::Warning(text), Some(sink)) => sink.warn(text).await?,
                    (Piece::Warning(text), None) => tracing::debug!("{text}"),
                }
            }
            anyhow::Ok(())
        };
        let outcome = read.await;
        match &outcome {
            Err(_) if self.value.is_null() && self.room.is_none() => ("ERROR".into(), outcome),
            Err(error) if self.value.is_null() => (format!("ERROR: {error:#}").into(), outcome),
            _ => (self.value, outcome),
        }
    }
}
