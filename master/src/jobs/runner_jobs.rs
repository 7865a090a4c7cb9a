//! Stores runners in the job cache, as jobs whose one target is the master, and publishes their
//! `salt/run` events.

use anyhow::{Result, anyhow};
use brine_access::Principal;
use brine_runtime::clock::Timestamp;
use brine_wire::minion::jobs::{Jid, JobMeta};
use brine_wire::value::{Value, json, text};
use brine_wire::{Argument, Call, Epoch, MinionId};
use tokio::sync::oneshot;

use super::Jobs;
use super::dispatcher::Command;
use super::job_events::{MAX_EVENT_BYTES, PendingEvent, TRIMMED};
use super::local_runs::{definition, only_return, single_target_header};
use super::report::{JobHeader, NoReturn, PartStatus, Report};
use super::store::{JobState, Store, Write, group};
use crate::audit::{masked, masked_call};
use crate::cluster::banks::Pin;

const TARGET_TYPE: &str = "runner";

/// The places in a runner's log of reports.
const START: u32 = 0;
const END: u32 = 1;

/// A change to a runner's job, and the event that follows it.
#[derive(Default)]
pub(super) struct Update {
    pub(super) writes: Vec<Write>,
    pub(super) pin: Option<Pin>,
    pub(super) event: Option<PendingEvent>,
}

/// A runner that has started. If it is dropped before it has finished, its job is marked as lost.
pub(crate) struct RunnerJob {
    jobs: Jobs,
    jid: Jid,
    header: JobHeader,
    target: MinionId,
    /// What its events and its return have in common.
    body: Value,
    has_events: bool,
    is_finished: bool,
    is_stored_run: bool,
}

/// Whether a runner's answer has credentials or pillar data, and so must never be stored or
/// published. The function may be an argument, as in `salt.execute`.
pub(crate) fn has_secret_answer(call: &Call) -> bool {
    let prefixes =
        ["token.code", "token.create", "console.link", "pillar.", "vault.", "sdb.", "reactor.test"];
    let is_secret = |name: &str| prefixes.iter().any(|prefix| name.starts_with(prefix));
    let arguments = call.args.iter().chain(call.kwargs.iter().map(|(_, argument)| argument));
    let mut passed_on = arguments.filter_map(|argument: &Argument| argument.value.as_str());
    is_secret(&call.function) || (call.function.starts_with("salt.") && passed_on.any(is_secret))
}

impl JobHeader {
    pub(crate) fn is_runner(&self) -> bool {
        self.meta.tgt_type == TARGET_TYPE && self.call.function.starts_with("runner.")
    }
}

impl Jobs {
    pub(crate) fn runner_job(
        &self,
        jid: Jid,
        call: &Call,
        principal: &Principal,
        has_events: bool,
    ) -> Result<RunnerJob> {
        let name = self.cluster.with_view(|view| format!("{}_master", view.member));
        let target: MinionId = name.parse().or_else(|_| "master".parse())?;
        let mut call = masked_call(call);
        call.function = format!("runner.{:.200}", call.function);
        if text::encode(&call.as_list().into()).len() > MAX_EVENT_BYTES / 4 {
            (call.args, call.kwargs) = (vec![Value::from(TRIMMED).into()], Vec::new());
        }
        let user = principal.user().into_owned();
        let mut body = json!({
            "fun": call.function, "jid": jid.to_string(), "user": user,
            "account": principal.account(), "fun_args": call.as_list(),
        });
        if let Some(depth) = principal.reaction_depth {
            body["reaction_depth"] = depth.into();
        }
        let meta =
            JobMeta { tgt: target.to_string(), tgt_type: TARGET_TYPE.into(), user, dedup: None };
        let mut header = single_target_header(call, meta);
        header.account = Some(principal.account());
        let jobs = self.clone();
        Ok(RunnerJob {
            jobs,
            jid,
            header,
            target,
            body,
            has_events,
            is_finished: false,
            is_stored_run: false,
        })
    }

    /// Returns once the runners that have ended on this master are in the job cache.
    pub(super) async fn wait_for_runners(&self) {
        // A job that cannot be written is not there to be read.
        let _ = self.update(Update::default()).await;
    }

    /// Queues the update at once. The future completes when it is durable.
    fn update(&self, update: Update) -> impl Future<Output = Result<()>> + use<> {
        let (reply, stored) = oneshot::channel();
        self.worker.send(Command::Store(update.into(), reply));
        async move { stored.await?.map_err(|why| anyhow!(why)) }
    }
}

impl RunnerJob {
    /// A stored run goes on when this is dropped, and when its master stops.
    pub(crate) fn of_stored_run(mut self) -> Self {
        self.is_stored_run = true;
        self
    }

    /// Shows the job as running on this master, even if it had ended.
    pub(crate) fn restart(&self) -> impl Future<Output = Result<()>> + use<> {
        let running = [START, END].map(|index| status(self.jid, index, NoReturn::Running));
        self.jobs.update(self.rows(running.into(), true))
    }

    /// Publishes the `new` event, and with `is_stored` puts the job in the cache as running.
    pub(crate) fn start(&self, is_stored: bool) -> impl Future<Output = Result<()>> + use<> {
        let mut update = Update::default();
        if is_stored {
            update = self.rows(vec![status(self.jid, START, NoReturn::Running)], true);
        }
        update.event = self.event("new", self.body.clone());
        self.jobs.update(update)
    }

    /// Stores the return in the form of the `ret` event, as Salt does. The event gets a masked copy.
    pub(crate) fn finish(
        mut self,
        value: Value,
        success: bool,
    ) -> impl Future<Output = Result<()>> + use<> {
        self.is_finished = true;
        let mut body = self.body.clone();
        body["return"] = value;
        body["success"] = success.into();
        body["_stamp"] = Jid(Timestamp::now().0).format("%Y-%m-%dT%H:%M:%S.%6f").into();
        let json = text::encode(&body);
        let returned = only_return((self.jid, END), i32::from(!success), json.as_bytes());
        let mut update = self.rows(returned, false);
        if self.has_events {
            let mut event = self.body.clone();
            event["return"] = match json.len() <= MAX_EVENT_BYTES {
                true => masked(&body["return"]),
                false => TRIMMED.into(),
            };
            event["success"] = success.into();
            update.event = self.event("ret", event);
        }
        self.jobs.update(update)
    }

    /// Every update has all the job's rows, since an earlier one may have failed or been evicted.
    fn rows(&self, mut writes: Vec<Write>, is_running_runner: bool) -> Update {
        writes.extend(definition(self.jid, &self.header, (&self.target, Epoch(0))));
        let job_state = JobState {
            is_running_runner,
            is_stored_run: self.is_stored_run,
            ..JobState::closed(self.jobs.store_id)
        };
        writes.push(Write::State(self.jid, job_state));
        Update { writes, pin: Some(self.jobs.store.0.pin_for_write(&group(self.jid))), event: None }
    }

    fn event(&self, name: &str, body: Value) -> Option<PendingEvent> {
        self.has_events.then(|| PendingEvent::Runner(format!("salt/run/{}/{name}", self.jid), body))
    }
}

impl Drop for RunnerJob {
    fn drop(&mut self) {
        if !self.is_finished && !self.is_stored_run {
            let lost = NoReturn::Lost("its caller stopped waiting, which ended it".into());
            drop(self.jobs.update(self.rows(vec![status(self.jid, END, lost)], false)));
        }
    }
}

/// Marks a runner that was running when its master stopped.
pub(super) fn interrupted(jid: Jid, job_state: JobState, store: &Store) -> Update {
    let lost = status(jid, END, NoReturn::Lost("its master stopped".into()));
    let writes = vec![lost, Write::State(jid, JobState::closed(job_state.origin))];
    Update { writes, pin: Some(store.0.pin_for_write(&group(jid))), event: None }
}

fn status(jid: Jid, index: u32, reason: NoReturn) -> Write {
    Write::Report(jid, index, Report::Status(0, PartStatus::Missing(reason)))
}
